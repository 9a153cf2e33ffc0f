PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/build/tools/bin

.PHONY: setup run test test-all tools lint results bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@

run: setup
	$(BIN)/recombo run

test: setup
	tests/offline $(BIN)/pytest -m 'not slow'

# Adds the cluster, the killed drivers and the installs. See CONTRIBUTING.md.
test-all: setup
	$(INSTALL) '.[dev,cluster]'
	tests/offline $(BIN)/pytest

# The S3 server and the linters of infra/. Their tests skip without them.
tools:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/tools --channel conda-forge \
		seaweedfs docker-compose shellcheck actionlint

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The figures of docs/results.md. STUDIES="default words" picks some.
results: setup
	$(BIN)/python benchmarks/results.py $(STUDIES)

# The figures of docs/performance.md. PARTS="kernels study" picks some.
bench: setup
	$(BIN)/python benchmarks/speed.py $(PARTS)
