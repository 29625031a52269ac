BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests start hundreds of processes, which must be allowed to share their bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

.PHONY: help install run test test-fast test-tools lint lint-then-test-tools format e2e e2e-no-nodes e2e-image bench cuda cuda-bundle bench-pools differential chaos overload small-shm image kind-up crds redis

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) redis ## Install Batchyard into .venv, and Redis if it is missing

run: install ## Serve an example on this machine (ARGS='--port 8080')
	@$(BIN)/batchyard serve examples/minilm.yaml $(ARGS)

test: test-tools ## Run the tests (ARGS go to pytest)
	$(PYTEST) --numprocesses=4 $(ARGS)

test-fast: ## Run the tests that need no checkpoint, browser or running stack (after make install)
	$(PYTEST) --fast --numprocesses=3 $(ARGS)

lint: $(INSTALLED) ## Check style, types, layers, the chart and the workflows
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/lint-deploy

format: $(INSTALLED) ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

e2e: $(INSTALLED) ## Run the tests that need a cluster
	scripts/e2e $(ARGS)

e2e-no-nodes: $(INSTALLED) redis ## Run most cluster tests on a control plane alone, with pods as plain processes
	scripts/e2e --no-nodes $(ARGS)

bench: $(INSTALLED) redis ## Measure speed against its targets and other servers (ARGS='text --only bare,mosec-onnx')
	$(BIN)/pip install --quiet --constraint requirements.lock --group bench
	scripts/install-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

cuda: $(if $(wildcard vendor),,install) ## Check answers, faults and speed on a GPU (ARGS='--cpu --quick' needs none)
	@scripts/check-cuda $(ARGS)

cuda-bundle: install ## Pack the GPU check for a host that has no network
	$(BIN)/python -m benchmarks.cuda.bundle

bench-pools: $(INSTALLED) redis ## Measure many models in one pool (ARGS='noisy --quick')
	$(BIN)/python -m benchmarks.pools $(ARGS)

differential: $(INSTALLED) ## Compare random checkpoints with their libraries (ARGS='--seed 7 --count 500')
	$(BIN)/python -m benchmarks.differential $(ARGS)

chaos: $(INSTALLED) redis ## Kill, freeze and flush under load, and check every answer (ARGS='--seed 7')
	$(BIN)/python -m benchmarks.faults chaos $(ARGS)

overload: $(INSTALLED) redis ## Send ten times what a model can answer (ARGS='--case deadlines')
	$(BIN)/python -m benchmarks.faults overload $(ARGS)

small-shm: $(INSTALLED) redis ## Serve photos through a 16 MiB tmpfs, and fill it up
	$(BIN)/python -m benchmarks.faults small-shm $(ARGS)

image: ## Build the image (TORCH=cuda or cuda12 for GPUs, PLATFORM=linux/amd64 for another processor)
	scripts/image

kind-up: ## Start kind, with the image loaded and the chart installed, or update it after an edit
	scripts/kind-up

crds: $(INSTALLED) ## Generate the CRDs from the typed specs, and the task catalog's data
	$(BIN)/python -m batchyard.tasks.catalog
	$(BIN)/python -m batchyard.tasks.checkpoints.known_keys
	$(BIN)/python -m batchyard.resources.crd crds charts/batchyard/crds

test-tools: $(INSTALLED) redis
	@scripts/install-source-servers
	@scripts/install-prometheus
	@scripts/install-browser
	@scripts/install-compiler
	@scripts/install-clients
	@scripts/install-cluster-tools helm || echo "The chart's tests will be skipped." >&2
	@scripts/install-release-tools || echo "The tests of scripts/release will be skipped." >&2

# lint also installs tools, and the package managers take one caller at a time, so test-tools follows it.
lint-then-test-tools: lint
	@$(MAKE) test-tools

e2e-image:
	scripts/e2e --image

redis:
	@scripts/install-redis

$(INSTALLED): pyproject.toml requirements.lock charts/batchyard/Chart.yaml
	@scripts/install-python
	@touch $@
