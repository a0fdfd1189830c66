# make test TORCH=2.4.1 picks another torch; each version gets its own environment.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
BACKEND ?= gloo
# Most tests wait for a rank or a timer, so more of them run at once than there are cores.
JOBS ?= 6
# Without cached bytecode, every rank of every test would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
NEWEST := $(shell sed -n 's/^torch==//p' .ci/requirements.txt)
# For test-versions. Small CPU builds come from conda-forge, as TORCH-PYTHON, and the rest from pip.
CONDA ?= micromamba
FROM_CONDA ?= 2.4.1-3.10 2.5.1-3.11 2.6.0-3.12 2.7.1-3.13 2.8.0-3.10 2.9.1-3.12 2.10.0-3.14 \
	2.12.1-3.11 2.13.0-3.12 2.14.1-3.13
FROM_PIP ?= 2.11.0 2.15.0 2.16.0
HAZARDS_AND_HARM := tests/test_hazards.py tests/test_audit.py tests/test_stacks.py \
	tests/test_unknown_torch.py tests/test_signals.py \
	tests/checks/test_no_false_alarms.py tests/checks/test_robustness.py tests/checks/test_recovery.py

.PHONY: demo test test-slow test-surveys test-integration test-gpu test-gpu-double test-all \
	test-versions check-gpu test-harm lint docs bench clean

demo: $(VENV)/installed
	$(BIN)/safecoll selftest
	$(BIN)/torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		--nproc-per-node 2 docs/train.py

test: lint $(VENV)/nccl
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow" $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 -m "slow and not survey" $(ARGS)

test-surveys: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 -m survey $(ARGS)

# Before a release. Torch 2.14.1 has the older NCCL backend, and the newest torch has the other.
test-all: test test-slow test-surveys test-integration docs
	$(MAKE) test-gpu-double TORCH=2.14.1
	$(MAKE) test-gpu-double TORCH=$(NEWEST)

test-gpu: $(VENV)/installed
	$(BIN)/python -m pytest tests/gpu $(ARGS)

# The self-test, tests/gpu and the NCCL benchmarks, with a report in gpu-check.md.
check-gpu: $(VENV)/installed
	$(BIN)/python -m tests.gpu.check $(ARGS)

# The tests that need a GPU, on test doubles. TORCH must be a CUDA build.
test-gpu-double: $(VENV)/installed
	$(BIN)/python -m tests.nccl.doubles.launch $(BIN)/python -m pytest -n 3 tests/gpu $(ARGS)

test-integration: $(VENV)/trainers
	$(BIN)/python -m pytest -n 2 tests/integration $(ARGS)

test-versions: $(FROM_CONDA:%=.venv-conda-%/installed)
	set -e; for each in $(FROM_CONDA); do $(MAKE) test-harm VENV=.venv-conda-$$each; done
	set -e; for each in $(FROM_PIP); do $(MAKE) test-harm TORCH=$$each; done

test-harm: $(VENV)/installed
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow" $(HAZARDS_AND_HARM) $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv-docs/installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build --strict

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
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.slow_ranks
	$(BIN)/python -m benchmarks.helpers
	$(BIN)/python -m benchmarks.kit
endif

clean:
	rm -rf .venv-* .mypy_cache .pytest_cache .ruff_cache dist site

# MkDocs reads the docstrings from the source, so it needs no torch.
.venv-docs/installed: docs/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-conda-%/installed:
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		python=$(word 2,$(subst -, ,$*)) pytorch-cpu=$(word 1,$(subst -, ,$*)) \
		packaging pytest pytest-timeout pytest-xdist
	touch $@

.venv-$(TORCH)/installed: pyproject.toml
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
