PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CONSTRAINTS := .ci/tested.txt
INSTALL := $(BIN)/python -m pip install -q $(addprefix -c ,$(CONSTRAINTS))

.PHONY: run test test-slow test-gpu test-oldest test-newest lint docs bench bench-gpu setup

run: setup
	$(BIN)/python recipes/ppo_imdb.py $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: setup
	$(INSTALL) -e '.[deepspeed]' reasoning-gym==0.1.23 msgspec nbclient ipykernel
	$(INSTALL) --no-deps gem-llm  # its pin of NLTK would break IFEval's checkers
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# These two use PYTHON as it is if it has the packages, and then need no network. They go on past a failure, and end
# within 8 minutes.
HAS_PACKAGES = $(PYTHON) -c 'import accelerate, bitsandbytes, datasets, peft, pytest, transformers, trl' 2>/dev/null
ON_GPU = python=$(PYTHON); $(HAS_PACKAGES) || { python=$(BIN)/python; $(MAKE) setup; } && HF_HUB_OFFLINE=1

test-gpu:
	$(ON_GPU) timeout 420 $$python -m pytest -v -m gpu tests/gpu $(ARGS)

bench-gpu:
	$(ON_GPU) $$python -m benchmarks grpo:1.5B ppo:0.5B-lora dpo:0.5B sft:0.5B memory:0.5B-lora,0.5B-full --laps 1 --seconds 90

# In an environment of its own, with the oldest versions that pyproject.toml allows.
test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=.ci/oldest.txt

# In a fresh environment, with the newest versions that it allows. If they pass, they become the tested ones.
test-newest:
	rm -rf .venv-newest
	$(MAKE) lint test VENV=.venv-newest CONSTRAINTS=
	{ echo '# The versions that `make` installs. `make test-newest` writes this file when its tests pass.'; \
		.venv-newest/bin/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > .ci/tested.txt

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site with search, in site/. A broken link or anchor fails the build.
docs: setup
	$(BIN)/python -m pip show -q mkdocs-material mkdocstrings-python 2>/dev/null || $(INSTALL) -e '.[docs]'
	$(BIN)/mkdocs build --strict

bench: setup
	$(BIN)/python -m pip show -q matplotlib 2>/dev/null || $(INSTALL) -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(VENV)/.installed

# Left to itself pip takes a CUDA build of torch, of several GB. With no GPU, look for a CPU build first:
# among the wheels that pip has locally, then in PyTorch's CPU index. If neither has one, the default will do.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@if ! nvidia-smi -L 2>/dev/null | grep -q GPU && ! $(BIN)/python -m pip show -q torch 2>/dev/null; then \
		echo "No GPU found: installing a CPU build of torch."; \
		$(INSTALL) --no-deps --no-index 'torch>=2.11' 2>/dev/null \
		|| $(INSTALL) --no-deps --retries 1 --timeout 20 \
			--index-url https://download.pytorch.org/whl/cpu 'torch>=2.11' \
		|| true; \
	fi
	@echo "Installing the dependencies. The first time, this takes a few minutes."
	$(INSTALL) -e '.[dev]'
	touch $@
