# Each target makes the environment that it needs. `make test PYTHON=python3.13 VENV=.venv313` picks another.
PYTHON ?= python3
VENV ?= .venv
# PyTorch's CPU build is for Python 3.11, so the peers may need an environment of their own.
PEER_VENV ?= .venv-peers
PEER_BASE_PYTHON ?= python3
PINS ?= requirements-dev.txt
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-peers lint docs bench lock

demo: $(VENV)/.base
	$(BIN)/laminax train lm_small --output-dir runs/demo
	$(BIN)/laminax generate runs/demo --prompt "The " --max-tokens 300 --temperature 0.8

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m "slow and not peers"

test-peers: $(PEER_VENV)/.peers
	$(PEER_VENV)/bin/python -m pytest -q -m peers

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench $(PEER_VENV)/.peers
	PEER_PYTHON=$(abspath $(PEER_VENV))/bin/python $(BIN)/python -m benchmarks $(ONLY)

lock:
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		--extra dev --extra docs --extra bench pyproject.toml -o requirements-dev.txt

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c $(PINS) -e ".[$*]"
	touch $@

$(PEER_VENV)/.peers: pyproject.toml
	$(PEER_BASE_PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install -q -e ".[peers]"
	touch $@
