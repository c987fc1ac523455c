PYTHON ?= python3
DEMO := .venv-demo
TEST := .venv-test
BENCH := .venv-bench
PIP_INSTALL := -m pip install --disable-pip-version-check --constraint constraints.txt
# Python compiles the modules that are used, which are a fraction of those installed, and keeps the result.
QUICK_INSTALL := $(PIP_INSTALL) --no-compile
unexport PYTHONDONTWRITEBYTECODE
# tests/conftest.py puts the longest files first.
PYTEST := -m pytest --dist loadfile --no-loadscope-reorder
# A GPU host's packages are not pinned, so their plugins stay out and their warnings are no errors.
GPU_PYTEST := -m pytest -m gpu -p xdist -n 8 -q -W default --tb=short --show-capture=stdout
BUILD := pyproject.toml constraints.txt setup.py $(wildcard service/native/*)

# With ccache, the extension is compiled once for all the environments that the tests install it in. ccache goes by
# the headers' paths, and pip would put pybind11's in a new folder for each build.
ifneq ($(wildcard /usr/lib/ccache/g++),)
test test-slow: export PATH := /usr/lib/ccache:$(PATH)
test test-slow: export CCACHE_DIR ?= $(CURDIR)/$(TEST)/ccache
test test-slow: export CPPFLAGS += -I$(CURDIR)/$(TEST)/headers/pybind11/include
endif

.PHONY: demo test test-quick test-slow test-gpu gpu-packages test-image lint bench bench-libraries bench-operations bench-engine

## Serve the demo's models, from an environment that has no TorchRec. `make demo ARGS="--port 9000"` passes options.
demo: $(DEMO)/installed
	$(DEMO)/bin/serrate serve --demo-feed $(ARGS)

# The test processes share the cores, and torch's idle threads would spin on them.
test-quick test-slow test-gpu: export OMP_NUM_THREADS := 1

## The checks and the quick tests.
test: $(TEST)/installed
	$(MAKE) --no-print-directory --jobs=2 lint test-quick

test-quick: $(TEST)/installed
	$(TEST)/bin/python $(PYTEST) -n 2 -m "not slow"

## The other tests. Those that serve real exports do so without TorchRec.
## They often wait for a server, so it takes three to keep two cores busy.
test-slow: $(TEST)/installed $(TEST)/triton/installed $(DEMO)/installed
	SERRATE_TEST_PYTHON="$(CURDIR)/$(DEMO)/bin/python" $(TEST)/bin/python $(PYTEST) -n 3 -m slow

## On a host with a GPU: the tests that need one, and the engine beside torch. It uses $(PYTHON)'s own packages and
## those in build/gpu-packages, and installs nothing. Each step has a time limit, and the benchmark gets what is left.
## GPU_TESTS has more arguments for pytest, such as --stand-in, and `ARGS=--help` lists the benchmark's options.
test-gpu: BUILD_SECONDS ?= 80
test-gpu: TEST_SECONDS ?= 220
test-gpu: ALL_SECONDS ?= 450
test-gpu: REPORT ?= build/gpu-report.md
test-gpu: SHELL := bash
test-gpu: export PYTHONPATH := $(CURDIR)/service:$(CURDIR)/build/gpu-packages$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
test-gpu: export PYTHONUNBUFFERED := 1
test-gpu:
	mkdir -p $(dir $(REPORT))
	set -o pipefail; { \
		timeout -k 5 60 $(PYTHON) -m tests.gpu.preflight $(GPU_TESTS) || exit; \
		$(PYTHON) -c 'import serrate._native' 2>/dev/null \
			|| CPPFLAGS=-g0 timeout -k 5 $(BUILD_SECONDS) $(PYTHON) setup.py -q build_ext --inplace; \
		$(PYTHON) -c 'from serrate.core.extension import NO_KERNELS; print("Extension:", NO_KERNELS or "found")'; \
		echo '```'; timeout -s INT -k 10 $(TEST_SECONDS) $(PYTHON) $(GPU_PYTEST) $(GPU_TESTS); tests=$$?; echo '```'; \
		left=$$(($(ALL_SECONDS) - SECONDS)); \
		timeout -k 5 $$((left + 10)) $(PYTHON) -m benchmarks.gpu --limit $$left $(ARGS) && exit $$tests; \
	} 2>&1 | tee $(REPORT)

## For a GPU host with no network: fetch the packages that it lacks into build/gpu-packages, to be copied there.
gpu-packages: GPU_PYTHON ?= 3.12
gpu-packages: GPU_MACHINE ?= x86_64
gpu-packages: GPU_PACKAGES ?= fastapi uvicorn httptools msgspec mmh3
gpu-packages:
	$(PYTHON) $(PIP_INSTALL) --upgrade --no-compile --target build/gpu-packages --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_$(GPU_MACHINE) --platform manylinux2014_$(GPU_MACHINE) \
		$(GPU_PACKAGES)

## Build the CPU image with buildah, and run it. Needs root and debootstrap, and takes minutes.
test-image: $(TEST)/installed
	$(TEST)/bin/python -m pytest -m image tests/docker

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports

## Measure serrate beside ONNX Runtime and faiss behind FastAPI, Mosec and Triton. Needs wrk. `make bench ARGS=--help` lists the options.
bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks peers $(ARGS)

## serrate.load beside ONNX Runtime, OpenVINO and eager torch.
bench-libraries: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks libraries $(ARGS)

## Overload, version swaps, and the memory of two workers. Needs wrk.
bench-operations: $(TEST)/installed
	$(TEST)/bin/python -m benchmarks operations $(ARGS)

## The decoder and engine, with no HTTP.
bench-engine: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks engine $(ARGS)

$(DEMO)/installed: $(BUILD)
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python $(QUICK_INSTALL) torch==2.13.0 --editable ".[arrow]"
	touch $@

# TorchRec's metadata asks for the CUDA build of fbgemm, so its dependencies are named here instead.
$(TEST)/installed: $(BUILD)
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/python $(QUICK_INSTALL) --upgrade --target $(TEST)/headers pybind11
	$(TEST)/bin/python $(QUICK_INSTALL) torch==2.13.0 --editable ".[arrow,grpc,otel,ray,storage,test]"
	$(TEST)/bin/python $(QUICK_INSTALL) fbgemm-gpu-cpu tensordict torchmetrics tqdm pyre-extensions
	$(TEST)/bin/python $(QUICK_INSTALL) --no-deps torchrec
	touch $@

# Triton has a folder of its own, so that only the kernels' tests see it. In constraints.txt its version would
# clash with the one that torch's CUDA build asks for.
$(TEST)/triton/installed: $(TEST)/installed
	$(TEST)/bin/python $(QUICK_INSTALL) --no-deps --upgrade --target $(@D) triton==3.6.0
	touch $@

# OpenVINO comes without its telemetry package. PyTriton holds the real Triton, whose Python back end needs NumPy 1.
$(BENCH)/installed: $(BUILD) benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python $(PIP_INSTALL) torch==2.13.0 --editable ".[arrow,ray]" --requirement benchmarks/requirements.txt
	$(BENCH)/bin/python $(PIP_INSTALL) --no-deps torchrec openvino==2026.5.1
	$(BENCH)/bin/python -m pip install --no-deps --upgrade --target $(BENCH)/pytriton nvidia-pytriton==0.7.0 numpy==1.26.4
	touch $@
