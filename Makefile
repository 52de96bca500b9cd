PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos protos/psrpc/v1/*.proto

.PHONY: setup demo test lint protos check-protos bench

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/psrpc demo

test: $(READY)
	$(BIN)/pytest

lint: check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

protos: $(READY)
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

check-protos: $(READY)
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh && \
	diff -rq -x __init__.py -x __pycache__ $$fresh/psrpc/v1 psrpc/v1 || \
	{ echo 'psrpc/v1 is stale: run "make protos"' >&2; exit 1; }

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)
