# Each target sets up .venv with what it needs. With PYTHON=/path/to/python it uses that
# environment as it is, and needs no network.

BASE_PYTHON ?= python3
JOBS ?= 2
ARGS ?=
BACKENDS := cpu opencl cuda rocm

ifdef PYTHON
# An environment that lacks the project finds it, and its entry points, in this checkout.
PY = $(PYTHON) .ci/ready.py
MARKS := -m "not network"
else
PY := .venv/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
# .venv is installed without bytecode, which each run would otherwise compile again.
unexport PYTHONDONTWRITEBYTECODE
FOR_RUN := .venv/.run
FOR_TEST := .venv/.test
FOR_LINT := .venv/.lint
FOR_FLOORS := build/floors/.ready
endif

PYTEST = $(PY) -m pytest -n $(JOBS) --dist worksteal
TESTS = $(PYTEST) $(MARKS)
CORE_TESTS := $(addprefix tests/, cpu data kernels memory ops plugins runtime \
	interop/test_arrow.py interop/test_numpy.py interop/test_pickling.py)

.PHONY: help run test slow lint bench matrix toolchains floors $(BACKENDS:%=test-%)
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{ printf "  make %-12s %s\n", $$1, $$2 }'
	@echo "Variables: PYTHON (a ready environment), ARGS (for the target's command), JOBS (test workers)"

run: $(FOR_RUN) ## Show the devices, and run the demo on each
	$(PY) -m hal info
	$(PY) -m hal demo $(ARGS)

test: $(FOR_TEST) ## Run all but the slow tests, on every usable place
	$(TESTS) $(ARGS)

slow: $(FOR_TEST) ## Run the sweeps, and the tests that compile for long
	$(PYTEST) -m "slow and not toolchain$(if $(PYTHON), and not network)" $(ARGS)

test-cpu: ## Run the CPU's tests
test-opencl: ## Run the tests of every OpenCL device; fails if there is none
test-cuda: ## Run the tests of every NVIDIA GPU; fails if there is none
test-rocm: ## Run the tests of every AMD GPU; fails if there is none
$(BACKENDS:%=test-%): test-%: $(FOR_TEST)
	places=$$($(PY) .ci/matrix.py --places $*) && HAL_TEST_PLACES=$$places $(TESTS) -k $* $(ARGS)

matrix: $(FOR_TEST) ## Print backends by features; ARGS names backends that must run
	$(PY) .ci/matrix.py $(ARGS)

toolchains: $(FOR_TEST) ## Test the GPU kernels without a GPU; needs micromamba, g++ and oclgrind
ifndef PYTHON
	PYTHON=$(PY) tests/toolchains/install.sh
endif
	$(PYTEST) -m "toolchain$(if $(PYTHON), and not network)" --junitxml=build/toolchains.xml $(ARGS)

floors: $(FOR_FLOORS) ## Run the core's tests at the lowest versions that pyproject.toml allows
	HAL_TEST_PLACES=cpu $(if $(PYTHON),$(PY),build/floors/bin/python) -m pytest -n $(JOBS) \
		--dist worksteal $(CORE_TESTS) $(ARGS)

lint: $(FOR_LINT) ## Check style, types and layers
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) .ci/private_names.py
	$(PY) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-logo

bench: $(FOR_TEST) ## Measure speed beside other libraries; ARGS=--help lists the choices
	$(PY) tests/benchmarks $(ARGS)

.venv/pyvenv.cfg:
	@$(BASE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "hal needs Python 3.11 or newer; name one with BASE_PYTHON=..." >&2; exit 1; }
	$(BASE_PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/.run: pyproject.toml .ci/extras.py | .venv/pyvenv.cfg
	$(PIP) --editable ".$$($(PY) .ci/extras.py)"
	@touch $@

# Compiling every module of these libraries would take longer than the tests do.
.venv/.test: .ci/test-requirements.txt .ci/opencl.py .venv/.run
	$(PIP) --no-compile --editable '.[test,arrow]' --requirement $<
	$(PY) .ci/opencl.py
	@touch $@

.venv/.lint: .ci/lint-requirements.txt .venv/.run
	$(PIP) --editable '.[test]' --requirement $<
	@touch $@

build/floors/.ready: pyproject.toml .ci/floors.py
	$(BASE_PYTHON) -m venv --clear $(@D)
	$(BASE_PYTHON) .ci/floors.py test arrow > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable . --requirement $(@D)/pins.txt pytest-xdist
	@touch $@
