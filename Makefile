# Every target sets up the environment that it needs.
#   make bench PART="core corners"       only bench/bench_core.py and bench/bench_corners.py
#   make bench PART=coverage             the slow simulation that plain `make bench` leaves out
#   make bench ARGS="-k 'K16 and score'" ARGS goes to the target's program
#   make test ARGS=-n0                   in one process, as a debugger needs
#   make speed-check ARGS=--help         how to choose its cells and its baseline

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PART ?= $(filter-out peers coverage,$(patsubst bench/bench_%.py,%,$(wildcard bench/bench_*.py)))

.PHONY: test lint compat demo bench bench-peers bench-r report reference speed-check \
	test-portable test-avx2 test-baseline test-bounds test-oldest test-install

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

compat: $(READY)
	$(BIN)/python -m tests.compat $(ARGS)

demo: $(READY)
	$(BIN)/python -m bench.demo

bench: $(READY)
	$(BIN)/python -m pytest -m "not r" $(PART:%=bench/bench_%.py) $(ARGS)

speed-check: $(READY)
	$(BIN)/python -m bench.speed_check $(ARGS)

report: $(READY)
	$(BIN)/python -m bench.report

reference: $(READY)
	$(BIN)/python docs/build_reference.py

.venv-peers/.installed: pyproject.toml bench/requirements-peers.txt
	test -x .venv-peers/bin/python || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q -e . -r bench/requirements-peers.txt
	touch $@

# A race is skipped where Rscript or its package is absent.
bench-r: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest -m r bench $(ARGS)

# The peers' BLAS must pick its own kernels for this CPU. ARGS chooses among their cells, without R.
bench-peers: .venv-peers/.installed $(if $(ARGS),,bench-r)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE \
		.venv-peers/bin/python -m pytest bench/bench_peers.py $(ARGS)

# Numba's cache ignores some of these settings, so each has a cache of its own.
KERNEL_TESTS = NUMBA_CACHE_DIR=$(CURDIR)/build/$@ $(BIN)/python -m pytest -q tests/kernels $(ARGS)

test-portable: test-bounds $(if $(filter x86_64 amd64,$(shell uname -m)),test-avx2 test-baseline)

test-avx2: $(READY)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES="+avx,+avx2,+fma" $(KERNEL_TESTS)

test-baseline: $(READY)
	NUMBA_CPU_NAME=x86-64 NUMBA_CPU_FEATURES="" $(KERNEL_TESTS)

test-bounds: $(READY)
	NUMBA_BOUNDSCHECK=1 $(KERNEL_TESTS)

# Test tools have no lower bounds, so they come second, at versions that suit the oldest set.
test-oldest: $(READY)
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --extra plot --extra dask --no-deps \
		--resolution lowest-direct --python $(BIN)/python > .venv/oldest.txt
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install -q --python .venv-oldest -r .venv/oldest.txt -e ".[dev]"
	NUMBA_CACHE_DIR=$(CURDIR)/build/$@ .venv-oldest/bin/python -m pytest -q $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/test-install
