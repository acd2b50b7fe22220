PYTHON ?= python3
BIN := .venv/bin
PACKAGES := $(patsubst %/__init__.py,-p moemix.%,$(wildcard */__init__.py))

.PHONY: demo test lint

demo: .venv/core
	$(BIN)/moemix demo

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not gpu"
	$(BIN)/pytest -m gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(PACKAGES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	mkdir -p .venv/mypy && ln -sfn ../.. .venv/mypy/moemix
	touch $@ .venv/core
