# Each target sets up .venv first, with the versions in constraints.txt. They need only Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# uv is ten times quicker, but ignores pip's settings. To install as those say: make demo INSTALL='$(PIP)'
INSTALL ?= $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt

.PHONY: demo demo-real test lint torch clean

# The demos keep warehouses of their own, so that their data never mixes with yours in calib.duckdb.
demo: export CALIB_DB = report/demo.duckdb
demo: $(VENV)/.installed
	$(BIN)/calib recalibrate sample_traces/ --out report/
	@echo "To go on with the samples: . $(BIN)/activate && export CALIB_DB=$(CALIB_DB)"

demo-real: export CALIB_DB = report-real/demo.duckdb
demo-real: $(VENV)/.installed
	$(BIN)/python scripts/demo_real.py .cache/aiconfigurator
	$(BIN)/calib recalibrate .cache/aiconfigurator/tables --out report-real/
	@echo "To go on with these tables: . $(BIN)/activate && export CALIB_DB=$(CALIB_DB)"

# glibc would give memory back, and fault it in again, at each of the tests' thousands of connections.
test: export MALLOC_TOP_PAD_ = 67108864
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src ingest calibrate warehouse dashboards
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests of `calib measure` are skipped without PyTorch. It is never installed unasked: it can weigh gigabytes.
torch: $(VENV)/.installed
	$(PIP) torch==2.13.0

clean:
	rm -rf $(VENV) .cache report report-real

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "calib needs Python 3.11+: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) uv

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

# The tests start Python hundreds of times, and may not be allowed to keep its bytecode.
$(VENV)/.installed-dev: export UV_COMPILE_BYTECODE = 1
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.installed $@
