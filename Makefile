PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test slow accuracy lint docs installs benchmark

demo: $(VENV)/.base
	$(BIN)/nnjax train configs/digits.toml --out runs/demo --overwrite
	$(BIN)/nnjax predict runs/demo configs/data/digits.csv --out runs/demo/predictions.csv

test: $(VENV)/.test
	$(BIN)/pytest -n auto $(TESTS)

slow: $(VENV)/.test
	$(BIN)/pytest -n auto -m slow $(TESTS)

accuracy: $(VENV)/.test
	$(BIN)/pytest -n auto -m accuracy $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

installs: $(VENV)/.test
	$(BIN)/python -m tests.installs

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.pretrained
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.microcontrollers
	$(BIN)/python -m benchmarks.startup $(AGAINST:%=--against %)
	$(BIN)/python -m benchmarks.folders

# ggml is built for this processor, with its fastest kernels.
$(VENV)/.benchmark: export CMAKE_ARGS := -DGGML_NATIVE=ON -DGGML_LLAMAFILE=ON
$(VENV)/.benchmark: export PIP_NO_BINARY := ggml-python

$(VENV)/.test: EXTRAS := [test,lint,docs]
$(VENV)/.benchmark: EXTRAS := [benchmark]

# Each install compiles the kernels, so one with an extra stands for the plain one too.
STAMPS := $(addprefix $(VENV)/.,base test benchmark)
$(STAMPS): $(VENV)/.%: pyproject.toml setup.py $(shell find nnjax/kernels/cpu/src -type f)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	touch $@ $(VENV)/.base
