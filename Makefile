# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-models lint bench

demo: .venv/has-tilework
	$(BIN)/tilework demo

test: .venv/has-dev
	$(BIN)/pytest --numprocesses auto

# Downloads seven models and PyTorch, and installs the package into fresh environments.
test-models: .venv/has-models
	$(BIN)/pytest tests/models tests/test_packaging.py

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-models
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/shapes.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-tilework: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/has-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@

# --no-deps leaves out OpenVINO's telemetry package.
.venv/has-models: .venv/has-dev
	$(INSTALL) --editable '.[models]'
	$(INSTALL) --no-deps openvino
	@touch $@
