PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
BIN := $(VENV)/bin
PARTS := actor agents api cli client core envs evaluation experiment inference launch learner nets offline replay runs
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Tests start hundreds of processes, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all pytest quick lint docs format stubs

run: $(VENV)/.run-ready
	$(BIN)/headrace train cartpole
	@echo
	@echo "Next, train Procgen's StarPilot from pixels (a few minutes on a laptop):"
	@echo "  $(BIN)/pip install -e '.[procgen]'"
	@echo "  $(BIN)/headrace train starpilot-mini"

test: $(VENV)/.test-ready
	$(MAKE) --jobs 2 lint pytest

test-all:
	$(MAKE) test TESTS=

# One more worker than cores, since many tests wait for a process.
pytest: $(VENV)/.test-ready
	$(BIN)/pytest --numprocesses 3 --dist worksteal --durations 10 -m "$(TESTS)"

quick: $(VENV)/.test-ready
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not processes and not slow"

lint: $(VENV)/.test-ready docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PYTHON=$(PYTHON) proto/generate.sh --check
	@# mypy finds a package by its folder's name, and the checkout may have any name.
	mkdir -p .cache/types && ln -sfn ../.. .cache/types/headrace
	cd .cache/types && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml $(PARTS:%=-p headrace.%)
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.test-ready
	$(BIN)/python -m mkdocs build --strict

format: $(VENV)/.test-ready
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

stubs:
	PYTHON=$(PYTHON) proto/generate.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run-ready: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) '.[train]'
	@touch $@

$(VENV)/.test-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[train,procgen,dev]' --no-compile
	@touch $@ $(VENV)/.run-ready
