# make test TORCH=2.4.1 picks another torch; each version gets its own environment.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: demo test test-integration lint bench clean

demo: $(VENV)/installed
	$(BIN)/safecoll selftest
	$(BIN)/torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		--nproc-per-node 2 docs/train.py

test: lint
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-integration: $(VENV)/trainers
	$(BIN)/python -m pytest tests/integration $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/trainers
	$(BIN)/python -m benchmarks.host_time
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.checks_cost
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.many_ranks
	$(BIN)/python -m benchmarks.helpers

clean:
	rm -rf .venv-* .mypy_cache .pytest_cache .ruff_cache dist

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[test]"
	touch $@

$(VENV)/trainers: $(VENV)/installed
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[integration]"
	touch $@
