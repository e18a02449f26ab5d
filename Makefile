PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint speed

demo: $(VENV)/.library
	$(BIN)/pyro-cl compare --hidden 100 100 --seeds 2 --workers 2

test: $(VENV)/.tools
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# bayesian-torch needs only torch to run, whatever else it asks for.
speed: $(VENV)/.library
	$(BIN)/pip install -q --no-deps "bayesian-torch>=0.5"
	$(BIN)/python benchmarks/speed.py

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/.library
