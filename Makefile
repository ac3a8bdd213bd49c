PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-quick lint dashboard

# The tests start some hundreds of processes, and each would compile all the source again.
test test-quick: export PYTHONDONTWRITEBYTECODE =

demo: $(VENV)/.run
	@$(BIN)/rhostream demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal

test-quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 tests/unit

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboard: $(VENV)/.dev
	$(BIN)/python service/deploy/grafana/build_dashboard.py > service/rhostream/dashboard.json

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	@touch $@
