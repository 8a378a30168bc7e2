PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-all test-stacks compile-all

demo: $(VENV)/installed
	$(VENV)/bin/python examples/train.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12

# Every sample, dtype and compile target, and then the other stacks. Without a GPU it takes hours.
test-all: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12 --full
	$(MAKE) test-stacks

# The suite on the oldest torch and Triton that tritops supports, and on the newest. Each torch takes some gigabytes,
# and Triton 3.4 links for AMD with the ld.lld in TRITON_HIP_LLD_PATH. LLVM 19's will do.
test-stacks:
	$(MAKE) test VENV=$(VENV)/oldest TORCH="'torch==2.9.*'"
	$(VENV)/oldest/bin/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/oldest/triton 'triton==3.4.*'
	PYTHONPATH=$(abspath $(VENV)/oldest/triton) $(MAKE) test VENV=$(VENV)/oldest
	$(MAKE) test VENV=$(VENV)/newest

# Every kernel for six GPU targets, with the oldest Triton that tritops supports and with the newest.
compile-all: $(VENV)/installed
	set -e; for triton in 'triton==3.4.*' 'triton==3.6.*' triton; do \
		rm -rf $(VENV)/triton; \
		$(VENV)/bin/python -m pip install --quiet --no-deps --target $(VENV)/triton "$$triton"; \
		PYTHONPATH=$(abspath $(VENV)/triton) $(VENV)/bin/python -m pytest -n auto --full tests/engines/test_compile.py; \
	done

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
