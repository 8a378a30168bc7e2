PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-all compile-all

demo: $(VENV)/installed
	$(VENV)/bin/python examples/train.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12

# Every sample, dtype and compile target. Without a GPU it takes hours.
test-all: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12 --full

# Every kernel for six GPU targets, with the oldest Triton that tritops supports and with the newest.
compile-all: $(VENV)/installed
	set -e; for triton in 'triton==3.6.*' triton; do \
		rm -rf $(VENV)/triton; \
		$(VENV)/bin/python -m pip install --quiet --no-deps --target $(VENV)/triton "$$triton"; \
		PYTHONPATH=$(abspath $(VENV)/triton) $(VENV)/bin/python -m pytest -n auto --full tests/engines/test_compile.py; \
	done

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
