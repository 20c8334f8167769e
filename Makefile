# Every target sets up the virtualenv that it needs.
PYTHON ?= python3
# entity-gym and RocketSim need Python 3.10 and NumPy 1, so their tests have an environment apart.
PYTHON_3_10 ?= python3.10
# More processes than CPUs, since many tests mostly wait.
JOBS ?= $(shell echo $$(( $$(nproc) < 6 ? 2 * $$(nproc) : 12 )))

# The tests start hundreds of interpreters, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
ifneq ($(shell command -v ccache),)
export CC := ccache $(patsubst ccache,,$(CC))
endif

INSTALL = $(@D)/bin/uv pip install --quiet --python $(@D)
CYTHON := $(wildcard rollout/*.pyx rollout/*.pxd rollout/*/*.pyx rollout/*/*.pxd \
	rollout/*/*/*.pyx rollout/*/*/*.pxd)
SOURCES := setup.py pyproject.toml $(CYTHON) $(wildcard rollout/*/*.h)
STUBBED := $(subst /,.,$(basename $(filter %.pyx,$(CYTHON))))
CORE_TESTS := tests/test_shm.py tests/codec tests/scheduler tests/pool/test_pool.py \
	tests/collect/test_collector.py tests/worker/test_generators.py
# These import torch or the like, after which a pool takes far longer to start. So they run apart.
LARGE_IMPORTS := tests/torch tests/jax tests/collect/test_policy_state.py \
	tests/actors/test_noise.py tests/actors/test_policies.py tests/runs/test_onnx.py \
	$(patsubst %,tests/docs/test_%.py,examples ppo ppo_continuous) \
	$(patsubst %,tests/adapters/test_%.py,sb3 sb3_masks sb3_matches sb3_padding mushroom rlgym_learn) \
	$(patsubst %,tests/data/test_%.py,learning_peers scores values) \
	$(patsubst %,tests/dataset/test_%.py,commands objects round_trip) \
	$(patsubst %,tests/drivers/test_%.py,foreign_hosts isolation lists old_gym pettingzoo rllib)
SANITIZED_TESTS ?= $(CORE_TESTS) tests/failures/test_damage.py
FUZZ ?= --pools 500 --values 100000

.PHONY: run test test-numpy1 lint bench sanitize

run: .venv/built
	.venv/bin/rollout collect examples/cartpole.toml

test: .venv/tools .venv/built
	.venv/bin/python -m pytest -n $(JOBS) $(addprefix --ignore=,$(LARGE_IMPORTS))
	.venv/bin/python -m pytest -n $(JOBS) --maxprocesses=3 $(LARGE_IMPORTS)

test-numpy1: .venv-numpy1/built
	.venv-numpy1/bin/python -m pytest -n $(JOBS) tests/numpy1 $(CORE_TESTS) \
		tests/failures/test_interrupts.py

lint: .venv/tools .venv/built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH="$(CURDIR)/.venv/bin:$$PATH" cython-lint $(CYTHON)
	.venv/bin/python tools/check_imports.py
	.venv/bin/mypy
	.venv/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml $(STUBBED)

# The core's tests and the fuzzer, with bounds checks, AddressSanitizer and UBSan.
sanitize: .venv/tools build/sanitize/built
	rm -rf build/sanitize/tests
	cp -r --parents $$(find rollout -name '*.py') tests build/sanitize
	cd build/sanitize && export PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:malloc_context_size=0:quarantine_size_mb=16 \
		&& ../../.venv/bin/python -m pytest -n $(JOBS) $(SANITIZED_TESTS) \
		&& ../../.venv/bin/python -m tests.stress.fuzz $(FUZZ)

bench:
	bench/run

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv-numpy1/bin/uv:
	$(PYTHON_3_10) -m venv .venv-numpy1
	.venv-numpy1/bin/pip install --quiet uv

.venv/dependencies: pyproject.toml | .venv/bin/uv
	$(INSTALL) --upgrade-package setuptools setuptools cython -r pyproject.toml
	touch $@

# Without isolation NumPy's headers stay in one place, so unchanged modules come from the caches.
.venv/built: $(SOURCES) .venv/dependencies
	$(INSTALL) --no-build-isolation --reinstall-package shm-rollout --editable .
	touch $@

# pip takes the CPU build of torch if one of its sources offers it; uv does not read pip's settings.
.venv/tools: $(wildcard tests/requirements*.txt) .venv/dependencies
	.venv/bin/pip install --quiet --no-deps --no-compile $$(grep ^torch= tests/requirements.txt)
	$(INSTALL) -r tests/requirements.txt -r pyproject.toml
	$(INSTALL) --no-deps -r tests/requirements-no-deps.txt
	rm -rf .venv/lib/*/site-packages/pybullet_envs  # MushroomRL imports it, and it fails on gym 0.26
	touch $@

# In a copy of the tree, since this build would replace the ordinary one.
build/sanitize/built: $(SOURCES) .venv/dependencies
	rm -rf $(@D) && mkdir -p $(@D)
	cp -r rollout setup.py pyproject.toml README.md LICENSE $(@D)
	cd $(@D) && ROLLOUT_CHECKED=1 ../../.venv/bin/python setup.py --quiet build_ext --inplace --force
	touch $@

.venv-numpy1/built: $(SOURCES) $(wildcard tests/numpy1/requirements*.txt) | .venv-numpy1/bin/uv
	$(INSTALL) --reinstall-package shm-rollout --editable . -r tests/numpy1/requirements.txt
	$(INSTALL) --no-deps -r tests/numpy1/requirements-no-deps.txt
	touch $@
