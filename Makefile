# Each target first sets up what it needs in .venv. That takes Python 3.11 to 3.13, and nothing else.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt
CONDA := $(BIN)/python -m headrace.launcher.conda
# Stubs refuse a runtime older than their generator, so this one sets the floors of the base install.
GENERATE := $(BIN)/uv run --quiet --isolated --no-project \
	--with grpcio-tools==1.66.2 --with mypy-protobuf==3.6.0 protos/generate

.PHONY: setup demo test lint protos docs constraints

setup: .venv/.installed

demo: setup
	$(BIN)/headrace train halfcheetah

test: lint examples/node/node_modules .venv/.oracles .venv/.motrix .venv-openenv/.installed
	PATH="$(PATH):$$(command -v node >/dev/null || $(CONDA) nodejs 22)" $(BIN)/pytest $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	"$$($(CONDA) buf 1.66.0)/buf" lint protos
	fresh=$$(mktemp -d) && $(GENERATE) "$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/headrace/v1" src/headrace/v1 && rm -r "$$fresh"

protos: setup
	$(GENERATE)

docs: setup
	$(BIN)/python docs/config.py > docs/config.md

constraints: setup
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--extra all --group dev pyproject.toml -o constraints.txt

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --editable '.[all]'
	touch $@

.venv/.developing: .venv/.installed
	$(INSTALL) --group dev
	touch $@

# The tests check the decoder against `transformers`, and our server against openpi's client, without its pin of NumPy.
# pip, unlike uv, takes a CPU build that is already at hand.
.venv/.oracles: .venv/.developing
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0
	$(INSTALL) --no-deps openpi-client==0.1.2
	touch $@

# Without its pin of absl-py, which it works without, and which the tests' other libraries refuse.
.venv/.motrix: .venv/.installed
	$(INSTALL) --no-deps motrixsim-core==0.10.1
	touch $@

# A real OpenEnv server for the tests, apart because it needs an older `mcp` than Headrace does.
.venv-openenv/.installed: | .venv/bin/uv
	$(BIN)/uv venv --quiet --clear --python .venv/bin/python .venv-openenv
	$(BIN)/uv pip install --quiet --python .venv-openenv openenv==0.10.0
	touch $@

examples/node/node_modules: examples/node/package-lock.json | setup
	PATH="$(PATH):$$(command -v npm >/dev/null || $(CONDA) nodejs 22)" && cd examples/node && \
		npm ci --silent --ignore-scripts --no-audit --no-fund
