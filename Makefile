PYTHON ?= python3
BIN := .venv/bin
# vLLM chooses its own torch and much else, so beside it only these keep their pins.
PINS_BESIDE_VLLM := grep -iE '^(deepspeed|gymnasium|hydra-core|peft|ray|transformers)==' constraints.txt
GPU ?= $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 '^GPU')
UV := $(shell command -v uv)
# $(call install,VENV) installs packages into that venv, with uv if there is one.
install = $(if $(UV),$(UV) pip install --python $(1)/bin/python,$(1)/bin/python -m pip install)
# An idle pytest worker takes over tests from the busy one.
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
VLLM_TESTS := tests/agentic/samplers/test_vllm.py tests/agentic/samplers/test_vllm_families.py \
	tests/agentic/chat/test_conformance.py

.PHONY: train test test-slow test-vllm test-full test-gpu lint bench curves sokoban pins

# torch always comes through pip, whose settings (which uv ignores) may choose a build for the CPU.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(if $(GPU),$(PINS_BESIDE_VLLM),cat constraints.txt) > .venv/pins.txt
	$(if $(GPU),,$(BIN)/python -m pip install --quiet -c .venv/pins.txt torch)
	$(call install,.venv) -c .venv/pins.txt -e '.$(if $(GPU),[vllm])'
	touch $@

.venv/installed-dev: .venv/installed
	$(call install,.venv) --quiet -c .venv/pins.txt -e '.[dev,gem,s3,wandb,mlflow]'
	$(BIN)/python -m pip install --quiet -c .venv/pins.txt --no-deps --ignore-requires-python gem-llm
	touch $@

# vLLM for a CPU. The script caches the kernels that it compiles.
.venv-vllm/compiled: tests/vllm_cpu/build.py
	$(PYTHON) -m venv --clear .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet -c constraints.txt torch
	$(call install,.venv-vllm) --quiet -c constraints.txt transformers unearth
	.venv-vllm/bin/python $<
	touch $@

.venv-vllm/installed: .venv-vllm/compiled pyproject.toml constraints.txt
	$(PINS_BESIDE_VLLM) > .venv-vllm/pins.txt
	$(call install,.venv-vllm) --quiet -c .venv-vllm/pins.txt -e . pytest
	touch $@

# OpenEnv and verifiers don't resolve with our pins, so each gets a venv of its own.
.venv-openenv/installed: PACKAGE := openenv==0.10.0
.venv-verifiers/installed: PACKAGE := verifiers==0.4.0
.venv-openenv/installed .venv-verifiers/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(call install,$(@D)) --quiet $(PACKAGE)
	touch $@

# For example: make train ARGS="seed=1 '~cluster'"
train: .venv/installed
	$(BIN)/roll train --config-name ppo $(ARGS)

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m 'slow and not full' $(ARGS)

test-vllm: .venv-vllm/installed
	.venv-vllm/bin/pytest -m 'vllm and not full' $(VLLM_TESTS) $(ARGS)

test-full: .venv/installed-dev $(addsuffix /installed,.venv-vllm .venv-openenv .venv-verifiers)
	$(PYTEST) -m 'not vllm and not gpu' $(ARGS)
	.venv-vllm/bin/pytest -m vllm $(VLLM_TESTS) $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/performance.md explains it. For a part: make bench ARGS="--only game"
bench: .venv/installed-dev
	@$(BIN)/python benchmarks/bench.py $(ARGS)

# Measures the learning curves of docs/results.md again.
curves: .venv/installed-dev
	$(BIN)/python benchmarks/learning_curves.py $(ARGS)

# SFT and then RL on Sokoban, with the baselines of docs/results.md. For example: ARGS="--seed 1"
sokoban: .venv/installed
	$(BIN)/python benchmarks/sokoban.py $(ARGS)

# Pins the versions in .venv. The build label (+cpu) is dropped, so any build of torch fits.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
