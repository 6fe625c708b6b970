PYTHON ?= python3
BIN := .venv/bin
QUICK := compiler config failures investigate reduce reporting search store tensors
# Without bytecode every Ray worker compiles Ray and this project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo quick test lint reference acceptance bench

install: .venv/.tool

.venv/.tool: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.tool
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: .venv/.tool
	$(BIN)/bisect start repro_sac_cp

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.tool
	$(BIN)/python tests/cli/reference.py

quick: lint
	$(BIN)/pytest -q -n 2 -m 'not long' $(addprefix tests/,$(QUICK))

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not long'

acceptance: .venv/.dev
	$(BIN)/pytest -v -m long
	$(BIN)/pytest -v tests/acceptance

bench: .venv/.dev .venv/.bench
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/diverge.py
	$(BIN)/python benchmarks/reduce.py
	$(BIN)/python benchmarks/overlay.py
	$(BIN)/python benchmarks/triage.py
	PYTHONPATH=benchmarks:tests $(BIN)/python -m speed
