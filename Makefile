PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The environment is installed without bytecode. If none could be kept, every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest lint

# A new folder each time, so that the kernels are verified live and not read from a stored run.
run: $(VENV)/.installed
	$(BIN)/kgen-guard loop --op gdn_backward --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: lint pytest

pytest: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p kgen_guard

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@
