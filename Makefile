PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Compiling every installed module takes minutes, so Python is left to compile and keep those that it imports.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python .ci/install.py

.PHONY: install demo test lint

install: $(VENV)/.installed-dev

demo: $(VENV)/.installed
	$(BIN)/draftline demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# TORCH is the release that the tests run on. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(INSTALL) '$(TORCH)' --editable .
	touch $@

# The tests compare against the `dflash` package, whose own pins would replace ours.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps dflash==0.1.0
	touch $@
