PYTHON ?= python3
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue? Answer in one paragraph.
export PROMPT

BIN := .venv/bin

.PHONY: demo test test-slow lint bench

demo: .venv/installed
	$(BIN)/stbon ask --model $(MODEL) --show-branches "$$PROMPT"

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' -e .
	touch $@

.venv/installed-dev .venv/installed-bench: .venv/installed-%: .venv/installed
	$(BIN)/pip install '$(TORCH)' -e '.[$*]'
	touch $@
