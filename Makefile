PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs speed

demo: $(VENV)/.library
	$(BIN)/pyro-cl compare --hidden 100 100 --seeds 2 --workers 2

test: $(VENV)/.tools
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.library
	$(BIN)/python docs/generate.py

# The first three peers need only torch and Pyro to run, whatever else they ask for.
speed: $(VENV)/.library
	$(BIN)/pip install -q --no-deps "bayesian-torch>=0.5" "blitz-bayesian-pytorch>=0.2.8" "tyxe>=0.0.2"
	$(BIN)/pip install -q "avalanche-lib>=0.6"
	$(BIN)/python benchmarks/speed.py

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/.library
