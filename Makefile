PYTHON ?= python3
DEMO := .venv-demo
TEST := .venv-test
PIP_INSTALL := -m pip install --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow lint bench

## Serve the demo model, from an environment that has no TorchRec. `make demo ARGS="--port 9000"` passes options.
demo: $(DEMO)/installed
	$(DEMO)/bin/serrate serve --demo $(ARGS)

## The checks and the quick tests.
test: lint
	$(TEST)/bin/python -m pytest -m "not slow"

## The other tests. Those that serve real exports do so without TorchRec.
test-slow: $(TEST)/installed $(DEMO)/installed
	SERRATE_TEST_PYTHON="$(CURDIR)/$(DEMO)/bin/python" $(TEST)/bin/python -m pytest -m slow

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/lint-imports

## Measure serrate against a plain FastAPI route. Needs wrk. `make bench ARGS=--help` lists the options.
bench: $(TEST)/installed
	$(TEST)/bin/python -m benchmarks $(ARGS)

$(DEMO)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python $(PIP_INSTALL) torch==2.13.0 --editable .
	touch $@

# TorchRec's metadata asks for the CUDA build of fbgemm, so its dependencies are named here instead.
$(TEST)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/python $(PIP_INSTALL) torch==2.13.0 --editable ".[test]"
	$(TEST)/bin/python $(PIP_INSTALL) fbgemm-gpu-cpu tensordict torchmetrics tqdm pyre-extensions
	$(TEST)/bin/python $(PIP_INSTALL) --no-deps torchrec
	touch $@
