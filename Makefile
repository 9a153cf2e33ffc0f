PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# tests/conftest.py deals the tests to the workers.
PYTEST := OMP_NUM_THREADS=1 tests/offline $(BIN)/pytest \
	--numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/build/tools/bin

.PHONY: setup run test test-all floors timm tools encoders lint docs picture results bench gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@

run: setup
	$(BIN)/recombo run

test: setup
	$(PYTEST) -m 'not slow'

# Adds the cluster, the killed drivers and the installs. See CONTRIBUTING.md.
test-all: setup
	$(INSTALL) '.[dev,cluster]'
	$(PYTEST)

# A study on the lowest versions that pyproject.toml allows, but for PyTorch's.
floors:
	$(PYTHON) -m venv --clear build/floors
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9.-]*\).*>=\([0-9.]*\).*/\1==\2/p' pyproject.toml \
		| sed "s/^torch==.*/$$(grep ^torch== constraints.txt)/" > build/floors/versions.txt
	build/floors/bin/pip install --quiet --no-compile --constraint build/floors/versions.txt .
	PATH=$(CURDIR)/build/floors/bin:$$PATH tests/offline tests/floors

# The tests of timm's encoders. Its torchvision needs a PyTorch of its own, of several gigabytes.
timm: setup
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target build/timm timm
	-$(BIN)/hf download --quiet timm/resnet18.a1_in1k config.json model.safetensors
	PYTHONPATH=$(CURDIR)/build/timm tests/offline $(BIN)/pytest -k timm_model
	rm -r build/timm

# The S3 server and the linters of infra/. Their tests skip without them.
tools:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/tools --channel conda-forge \
		seaweedfs docker-compose shellcheck actionlint

# The default pretrained encoders. Tests have no network, and skip without them.
encoders: setup
	$(BIN)/python tests/fetch_encoders.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The documentation site, in build/site. Any warning fails it.
docs: setup
	$(BIN)/zensical build --clean --strict

# The README's picture of a report. It needs Chromium and RECOMBO_DATA.
picture: setup
	tests/offline $(BIN)/python benchmarks/real/report_picture.py

# The figures in docs/figures, and the tables that are made of them. STUDIES="default words" picks some.
results: setup
	$(BIN)/python benchmarks/results.py $(STUDIES)

# The figures of docs/performance.md. PARTS="kernels study" picks some.
bench: setup
	$(BIN)/python benchmarks/speed.py $(PARTS)

# The GPU tests and figures, with any Python that has PyTorch. It installs nothing.
gpu:
	PYTHONPATH=pipeline $(PYTHON) -m pytest --noconftest tests/gpu
	PYTHONPATH=pipeline $(PYTHON) benchmarks/gpu.py
