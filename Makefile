PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint curves pins

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# For example: make train ARGS="seed=1 '~cluster'"
train: .venv/installed
	$(BIN)/roll train --config-name ppo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Measures the figures of docs/results.md again.
curves: .venv/installed-dev
	$(BIN)/python benchmarks/learning_curves.py $(ARGS)

# Pins the versions in .venv. The build label (+cpu) is dropped, so any build of torch fits.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
