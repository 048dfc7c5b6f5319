# Each target installs what it needs under .venvs/. The hosts' pins conflict, so each has its own.
PYTHON ?= python3
VENVS := .venvs
UV := $(VENVS)/tools/bin/uv
INSTALL := $(UV) pip install --quiet --python
BIN := $(VENVS)/vllm/bin
WHEEL := $(VENVS)/wheel
# Downloads run while the C++ compiles.
SET_UP := $(MAKE) --no-print-directory --jobs 4

# Python compiles a module at its first import. Without bytecode, every host start would repeat that.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-sglang test test-all lint vllm sglang dev servers

demo:
	@+$(SET_UP) vllm
	$(BIN)/python -m demo

demo-sglang:
	@+$(SET_UP) sglang
	$(VENVS)/sglang/bin/python -m demo --host sglang

test:
	@+$(SET_UP) dev sglang servers
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadscope --no-loadscope-reorder $(ARGS)

test-all: export K3_TEST_EXHAUSTIVE := 1
test-all: test

lint:
	@+$(SET_UP) dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

vllm: $(VENVS)/vllm/.plugin
sglang: $(VENVS)/sglang/.plugin
dev: $(VENVS)/vllm/.dev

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

# The C++ library is compiled once, for both environments. With no compiler, the wheel has none.
$(WHEEL)/.unpacked: pyproject.toml $(shell find kernels/csrc -type f) | $(UV)
	rm -rf $(@D)
	$(UV) build --quiet --wheel --python $(VENVS)/tools/bin/python --out-dir $(@D)
	$(PYTHON) -m zipfile --extract $(@D)/*.whl $(@D)
	touch $@

$(VENVS)/%/.plugin: $(VENVS)/%/.host $(WHEEL)/.unpacked
	$(INSTALL) $(@D) --reinstall-package k3-plugin --editable . \
		-C cmake.define.K3_LIBRARY="$$(find "$(abspath $(WHEEL))" -name libk3_cpu.so)"
	touch $@

$(VENVS)/vllm/.dev: $(VENVS)/vllm/.plugin
	$(INSTALL) $(@D) --group test --group lint
	$(INSTALL) $(@D) --no-deps --group oracle
	touch $@
