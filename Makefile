# Each target installs what it needs. Only python3 (3.11 or later) has to be there.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode --constraints constraints.txt

.PHONY: demo test lint benchmark

demo: $(VENV)/.engine
	$(BIN)/vllm-kvevents demo

test: lint
	$(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(if $(TRACE),,$(error Name a trace in Mooncake's format: make benchmark TRACE=trace.jsonl))
	$(BIN)/python -m benchmarks.scheduler "$(TRACE)"
	$(BIN)/python -m benchmarks.engine_memory
	$(BIN)/python -m benchmarks.subscriber "$(TRACE)"
	$(BIN)/python -m benchmarks.relay "$(TRACE)"

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/.engine: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM and torch into $(VENV): about 9 GB and a few minutes."
	$(INSTALL) --python $(VENV) --editable '.[engine]' vllm==0.35.0
	@touch $@

$(VENV)/.dev: $(VENV)/.engine
	$(INSTALL) --python $(VENV) --group lint --group test --group server-test --group peers
	@touch $@
