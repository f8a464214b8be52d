PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The environment is installed without bytecode. If none could be kept, every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test quick pytest lint ruff

# A new folder each time, so that the kernels are verified live and not read from a stored run.
run: $(VENV)/.installed
	$(BIN)/kgen-guard loop --op gdn_backward --out runs/demo-$$(date +%Y%m%d-%H%M%S)

# Lint runs beside the tests, so that no core waits for mypy.
test: $(VENV)/.installed
	$(MAKE) --no-print-directory -j2 lint pytest

# For use while editing: no mypy, and no test that is marked slow.
quick: ruff
	$(PYTEST) -m "not slow and not gpu"

pytest: $(VENV)/.installed
	$(PYTEST)

lint: ruff
	$(BIN)/mypy -p kgen_guard

ruff: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# A current pip resolves the dependencies in half the time.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@
