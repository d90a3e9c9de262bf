PYTHON ?= python3
RECIPE ?= nano
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint

run: $(INSTALLED)
	$(BIN)/k3 run $(RECIPE)

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --editable ".[dev]"
	touch $@
