PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test

demo: $(VENV)/installed
	$(VENV)/bin/python examples/train.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
