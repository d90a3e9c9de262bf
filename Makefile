PYTHON ?= python3
RECIPE ?= nano
BIN := .venv/bin
INSTALLED := .venv/.installed
VLLM := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' k3/config/compute.py)
VLLM_SOURCE := .venv/vllm-$(VLLM).zip
# The tests start hundreds of processes, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint

run: $(INSTALLED)
	$(BIN)/k3 run $(RECIPE)

test: lint $(VLLM_SOURCE)
	K3_VLLM_SOURCE=$(abspath $(VLLM_SOURCE)) $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Without the pins, pip searches for many minutes among the releases of s3fs and botocore.
# It would also compile on one core. Some packages ship files for a newer Python, which fail.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --no-compile \
		--constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

# Tests read vLLM's source. Installing it would replace PyTorch, so its wheel is only fetched.
$(VLLM_SOURCE): | $(INSTALLED)
	$(BIN)/pip download --disable-pip-version-check --no-deps --only-binary :all: \
		--platform manylinux_2_28_x86_64 --dest .venv vllm==$(VLLM)
	mv .venv/vllm-$(VLLM)-*.whl $@
