PYTHON ?= python3
RECIPE ?= nano
BIN := .venv/bin
RUNTIME := .venv/.runtime
DEVELOPMENT := .venv/.installed
VLLM := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' k3/config/compute.py)
VLLM_SOURCE := .venv/vllm-$(VLLM).zip
VLLM_ON_CPU := .venv/vllm/vllm-$(VLLM).dist-info
VLLM_IMPORTS := apache-tvm-ffi|blake3|cbor2|msgspec|oss-harmony|partial-json-parser|pybase64|pyzmq|setproctitle|uvloop|xgrammar
WEED := $(or $(shell command -v weed),$(abspath .venv/seaweedfs/bin/weed))
LLAMA := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' k3/checkpoint/gguf.py)
LLAMA_SOURCE := .venv/llama_cpp_python-$(LLAMA)
PIP := $(BIN)/pip --disable-pip-version-check
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of processes, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gpu-check run test test-real lint

run: $(RUNTIME)
	$(BIN)/k3 run $(RECIPE)

test: lint $(VLLM_SOURCE)
	K3_VLLM_SOURCE=$(abspath $(VLLM_SOURCE)) $(PYTEST) -m "not real"

# These download published models from the Hugging Face Hub, and run SeaweedFS, MLflow, llama.cpp and vLLM.
test-real: $(DEVELOPMENT) $(WEED) $(LLAMA_SOURCE).installed $(VLLM_ON_CPU)
	PATH="$$PATH:$(dir $(WEED))" $(PYTEST) -m real

# It installs nothing, so that it tries the PyTorch that is there. `make test` runs its small form.
gpu-check:
	$(PYTHON) -m k3.cli.gpu_check

lint: $(DEVELOPMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pip would compile every module, on one core. Python compiles those that are used.
$(RUNTIME): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install --no-compile --constraint constraints.txt --editable .
	touch $@

$(DEVELOPMENT): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@ $(RUNTIME)

# Tests read vLLM's source. Installing it would replace PyTorch, so its wheel is only fetched.
$(VLLM_SOURCE): | $(DEVELOPMENT)
	$(PIP) download --no-deps --only-binary :all: \
		--platform manylinux_2_28_x86_64 --dest .venv vllm==$(VLLM)
	mv .venv/vllm-$(VLLM)-*.whl $@

# Its Python, and what that imports, in a folder that only tests/infer/real_vllm/run puts on the path.
$(VLLM_ON_CPU): | $(VLLM_SOURCE)
	rm -rf .venv/vllm
	$(PIP) install --no-deps --no-compile --target .venv/vllm \
		$$(grep -oE '^($(VLLM_IMPORTS))==[^ ;]+' images/serving.txt)
	$(BIN)/python -c 'import sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
		wheel.extractall(sys.argv[2], [n for n in wheel.namelist() if not n.endswith(".so")])' \
		$(VLLM_SOURCE) .venv/vllm

# An S3 store for the tests. Without micromamba, put SeaweedFS's `weed` on the path.
$(WEED): | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath .venv/seaweedfs) -c conda-forge seaweedfs=4.18

# Only the library is built, and only its kernels are optimised: the tests need no more.
$(LLAMA_SOURCE).installed: | $(DEVELOPMENT)
	$(PIP) download --no-deps --no-binary llama-cpp-python --dest .venv llama-cpp-python==$(LLAMA)
	tar -xf $(LLAMA_SOURCE).tar.gz -C .venv
	sed -i.old 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' $(LLAMA_SOURCE)/CMakeLists.txt
	echo 'target_compile_options(llama PRIVATE -O0)' >> $(LLAMA_SOURCE)/vendor/llama.cpp/src/CMakeLists.txt
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DLLAMA_ALL_WARNINGS=OFF" \
		$(PIP) install --no-compile --constraint constraints.txt $(LLAMA_SOURCE)
	rm -r $(LLAMA_SOURCE) $(LLAMA_SOURCE).tar.gz
	touch $@
