# Every target sets up the virtualenv that it needs.
PYTHON ?= python3
# entity-gym and RocketSim need Python 3.10 and NumPy 1, so their tests have an environment apart.
PYTHON_3_10 ?= python3.10

CYTHON := $(wildcard rollout/*.pyx rollout/*.pxd rollout/*/*.pyx rollout/*/*.pxd)
SOURCES := setup.py pyproject.toml $(CYTHON) $(wildcard rollout/*/*.h)
STUBBED := $(subst /,.,$(basename $(filter %.pyx,$(CYTHON))))
CORE_TESTS := tests/test_shm.py tests/codec tests/scheduler tests/pool/test_pool.py \
	tests/collect/test_collector.py
SANITIZED_TESTS ?= $(CORE_TESTS) tests/failures/test_damage.py

.PHONY: run test test-numpy1 lint bench sanitize

run: .venv/built
	.venv/bin/rollout collect examples/cartpole.toml

test: .venv/tools
	.venv/bin/python -m pytest

test-numpy1: .venv-numpy1/built
	.venv-numpy1/bin/python -m pytest tests/numpy1 $(CORE_TESTS) tests/failures/test_interrupts.py

lint: .venv/tools
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH="$(CURDIR)/.venv/bin:$$PATH" cython-lint $(CYTHON)
	.venv/bin/python tools/check_imports.py
	.venv/bin/mypy
	.venv/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml $(STUBBED)

# The core's tests and the fuzzer, with bounds checks, AddressSanitizer and UBSan.
# In a copy of the tree, since that build would replace the ordinary one.
sanitize: .venv/tools
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r rollout tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && ROLLOUT_CHECKED=1 ../../.venv/bin/python setup.py --quiet build_ext --inplace --force
	cd build/sanitize && export PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:malloc_context_size=0:quarantine_size_mb=16 \
		&& ../../.venv/bin/python -m pytest $(SANITIZED_TESTS) \
		&& ../../.venv/bin/python -m tests.stress.fuzz --pools 500 --values 100000

bench:
	bench/run

.venv/built: $(SOURCES)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/tools: .venv/built $(wildcard tests/requirements*.txt)
	.venv/bin/pip install --quiet -r tests/requirements.txt
	.venv/bin/pip install --quiet --no-deps -r tests/requirements-no-deps.txt
	.venv/bin/pip install --quiet pybullet==3.2.7
	rm -rf .venv/lib/*/site-packages/pybullet_envs  # MushroomRL imports it, and it fails on gym 0.26
	touch $@

.venv-numpy1/built: $(SOURCES) $(wildcard tests/numpy1/requirements*.txt)
	$(PYTHON_3_10) -m venv .venv-numpy1
	.venv-numpy1/bin/pip install --quiet --editable . -r tests/numpy1/requirements.txt
	.venv-numpy1/bin/pip install --quiet --no-deps -r tests/numpy1/requirements-no-deps.txt
	touch $@
