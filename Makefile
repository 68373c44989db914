PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow test-gpu lint bench setup

run: setup
	$(BIN)/python recipes/ppo_imdb.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -q $(ARGS)

test-slow: setup
	$(BIN)/python -m pip install -q -e '.[deepspeed]'
	$(BIN)/python -m pytest -q -m slow $(ARGS)

test-gpu: setup
	$(BIN)/python -m pytest -q -m gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(VENV)/.installed

# Left to itself pip takes a CUDA build of torch, of several GB. With no GPU, look for a CPU build first:
# among the wheels that pip has locally, then in PyTorch's CPU index. If neither has one, the default will do.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@if ! nvidia-smi -L 2>/dev/null | grep -q GPU && ! $(BIN)/python -m pip show -q torch 2>/dev/null; then \
		echo "No GPU found: installing a CPU build of torch."; \
		$(BIN)/python -m pip install -q --no-deps --no-index 'torch>=2.11' 2>/dev/null \
		|| $(BIN)/python -m pip install -q --no-deps --retries 1 --timeout 20 \
			--index-url https://download.pytorch.org/whl/cpu 'torch>=2.11' \
		|| true; \
	fi
	@echo "Installing the dependencies. The first time, this takes a few minutes."
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
