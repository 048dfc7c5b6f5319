# Each target installs what it needs under .venvs/. The hosts' pins conflict, so each has its own.
PYTHON ?= python3
VENVS := .venvs
UV := $(VENVS)/tools/bin/uv
INSTALL := $(UV) pip install --quiet --python
BIN := $(VENVS)/vllm/bin
BUILD_INPUTS := pyproject.toml $(shell find kernels/csrc -type f)

# With no bytecode, every start of a host would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-sglang test test-all lint vllm sglang servers

demo: vllm
	$(BIN)/python -m demo

demo-sglang: sglang
	$(VENVS)/sglang/bin/python -m demo --host sglang

test: $(VENVS)/vllm/.dev sglang servers
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadscope $(ARGS)

test-all: export K3_TEST_EXHAUSTIVE := 1
test-all: test

lint: $(VENVS)/vllm/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

vllm: $(VENVS)/vllm/.plugin
sglang: $(VENVS)/sglang/.plugin

# Valkey and an S3 server, for the remote tier's tests. Without them those tests are skipped.
servers:
	@test -d $(VENVS)/servers || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(abspath $(VENVS)/servers) --override-channels \
			--channel conda-forge valkey-server seaweedfs

$(UV):
	$(PYTHON) -m venv $(VENVS)/tools
	$(VENVS)/tools/bin/pip install --quiet uv

$(VENVS)/vllm/.host: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENVS)/tools/bin/python $(@D)
	$(INSTALL) $(@D) vllm==0.35.0
	touch $@

$(VENVS)/sglang/.host: requirements/sglang-cpu.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENVS)/tools/bin/python $(@D)
	$(INSTALL) $(@D) -r $<
	$(INSTALL) $(@D) --no-deps sglang==1.0.1
	touch $@

$(VENVS)/%/.plugin: $(VENVS)/%/.host $(BUILD_INPUTS)
	$(INSTALL) $(@D) --reinstall-package k3-plugin --editable .
	touch $@

$(VENVS)/vllm/.dev: $(VENVS)/vllm/.plugin
	$(INSTALL) $(@D) --group test --group lint
	$(INSTALL) $(@D) --no-deps --group oracle
	touch $@
