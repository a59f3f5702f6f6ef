PYTHON ?= python3
BIN := .venv/bin
EXTRAS := transformers
PIP_INSTALL := -m pip install --quiet

.PHONY: install demo test test-slow lint bench constraints

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) 'pip>=25.1'
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[$(EXTRAS)]' --group dev
	touch $@

demo: install
	$(BIN)/python demo/demo.py

test: install
	$(BIN)/python -m pytest -m 'not slow'

test-slow: install
	$(BIN)/python -m pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds now. Local labels such as +cpu are cut, so that any build of torch fits.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude surehand --exclude pip \
		| sed 's/+.*//' > constraints.txt
