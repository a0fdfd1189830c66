# make test TORCH=2.4.1 picks another torch; each version gets its own environment.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
BACKEND ?= gloo

.PHONY: demo test test-slow test-integration test-gpu test-gpu-double lint bench clean

demo: $(VENV)/installed
	$(BIN)/safecoll selftest
	$(BIN)/torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		--nproc-per-node 2 docs/train.py

test: lint $(VENV)/nccl
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-gpu: $(VENV)/installed
	$(BIN)/python -m pytest tests/gpu $(ARGS)

# The same tests without a GPU, on test doubles. TORCH must be a CUDA build.
test-gpu-double: $(VENV)/installed
	$(BIN)/python -m tests.nccl.doubles.launch $(BIN)/python -m pytest -n 2 tests/gpu $(ARGS)

test-integration: $(VENV)/trainers
	$(BIN)/python -m pytest tests/integration $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/$(if $(filter gloo,$(BACKEND)),trainers,installed)
	$(BIN)/python -m benchmarks.steps --backend $(BACKEND)
	$(BIN)/python -m benchmarks.large --backend $(BACKEND)
	$(BIN)/python -m benchmarks.checks_cost --backend $(BACKEND)
	$(BIN)/python -m benchmarks.small_calls --backend $(BACKEND)
	$(BIN)/python -m benchmarks.compiled --backend $(BACKEND)
	$(BIN)/python -m benchmarks.replicas --backend $(BACKEND)
ifeq ($(BACKEND),gloo)
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.across_hosts
	$(BIN)/python -m benchmarks.many_ranks
	$(BIN)/python -m benchmarks.helpers
	$(BIN)/python -m benchmarks.kit
endif

clean:
	rm -rf .venv-* .mypy_cache .pytest_cache .ruff_cache dist

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[test]"
	touch $@

# tests/nccl needs NVIDIA's wheel. A CUDA build of torch brings its own, which must stay as it is.
$(VENV)/nccl: $(VENV)/installed
ifeq ($(shell uname),Linux)
	$(BIN)/python -c "import torch; exit(torch.version.cuda is None)" \
		|| $(BIN)/python -m pip install --quiet "nvidia-nccl-cu12==2.30.7"
endif
	touch $@

$(VENV)/trainers: $(VENV)/installed
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[integration]"
	touch $@
