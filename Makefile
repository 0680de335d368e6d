PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/burnish train examples/demo.toml

test: .venv/.installed
	$(BIN)/python -m compileall -q src  # once, and not in every process that the tests start
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --dist worksteal  # spinning threads would starve each other

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Burnish needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable '.[dev]'
	touch $@
