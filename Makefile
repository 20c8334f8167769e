# Every target sets up what it needs. `run`, `test` and `docs` keep to make 3.81 and POSIX tools.
PYTHON ?= python3
WHEEL_PYTHONS ?= 3.10 3.11 3.12 3.13 3.14
# More processes than CPUs, since many tests mostly wait.
JOBS ?= $(shell cpus=$$(getconf _NPROCESSORS_ONLN); echo $$(( cpus < 6 ? 2 * cpus : 12 )))

# The tests start hundreds of interpreters, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
ifneq ($(shell command -v ccache 2>/dev/null),)
export CC := ccache $(patsubst ccache,,$(CC))
endif

INSTALL = .venv/bin/uv pip install --quiet --python $(@D)
CYTHON := $(wildcard rollout/*.pyx rollout/*.pxd rollout/*/*.pyx rollout/*/*.pxd \
	rollout/*/*/*.pyx rollout/*/*/*.pxd)
SOURCES := setup.py pyproject.toml $(CYTHON) $(wildcard rollout/*/*.h)
PACKAGED := $(SOURCES) $(shell find rollout -name '*.py') $(wildcard tools/wheels/*)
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
# Ray's tests need a network namespace, and rlgym-learn has no wheel for macOS.
LEFT_OUT := $(if $(filter Linux,$(shell uname)),,tests/ray tests/adapters/test_rlgym_learn.py)
# With the core's tests, these use every required library.
LOWEST_TESTS := tests/numpy1 $(CORE_TESTS) tests/failures/test_interrupts.py \
	tests/adapters/test_gymnasium.py tests/dataset/test_version_1.py tests/runs/test_config.py
# Gymnasium 1.1's own wrappers fail the first, and it asserts where the second expects a TypeError.
NEWER_GYMNASIUM := $(addprefix --deselect=tests/adapters/test_gymnasium.py::test_, \
	equals_sync_vector_env_under_wrappers misuse_raises_and_loses_nothing)
SANITIZED_MODULES ?= rollout
SANITIZED_TESTS ?= $(CORE_TESTS) tests/pool/test_frames.py tests/failures/test_damage.py
FUZZ ?= --pools 500 --values 100000

.PHONY: run test test-numpy1 test-portable test-aarch64 lint sanitize docs wheels bench

run: .venv/built
	.venv/bin/rollout collect examples/cartpole.toml

test: .venv/tools .venv/built
	.venv/bin/python -m pytest -n $(JOBS) $(addprefix --ignore=,$(LARGE_IMPORTS) $(LEFT_OUT))
	.venv/bin/python -m pytest -n $(JOBS) --maxprocesses=3 $(filter-out $(LEFT_OUT),$(LARGE_IMPORTS))

# A wheel on the oldest Python, with the lowest version of each requirement. That includes NumPy 1,
# which entity-gym and RocketSim need.
test-numpy1: .venv-numpy1/built
	tools/wheels/test .venv-numpy1 -n $(JOBS) $(LOWEST_TESTS) $(NEWER_GYMNASIUM)

test-portable: .venv/tools build/portable/built build/portable/compiled-for-macos
	JOBS=$(JOBS) tests/portable/run .venv/bin/python test

# Under qemu, which keeps this machine's order of memory accesses, and so proves nothing about ARM's.
# Its /proc reports CPU 0 for every process, so the test of placement cannot pass.
test-aarch64: .venv-aarch64/built
	tools/wheels/emulate tools/wheels/test .venv-aarch64 -n auto --timeout=1800 $(CORE_TESTS) \
		--deselect=tests/scheduler/test_batch_sizer.py::test_each_worker_goes_back_to_its_own_cpu

lint: .venv/tools .venv/built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH="$(CURDIR)/.venv/bin:$$PATH" cython-lint $(CYTHON)
	.venv/bin/python tools/check_imports.py
	.venv/bin/mypy
	.venv/bin/python -m mypy.stubtest --mypy-config-file tools/stubtest.ini $(STUBBED)

# The core's tests and the fuzzer, with bounds checks, AddressSanitizer and UBSan.
sanitize: .venv/tools build/sanitize/built
	rm -rf build/sanitize/tests
	cp -r --parents $$(find rollout -name '*.py') tests build/sanitize
	cd build/sanitize && export PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:malloc_context_size=0:quarantine_size_mb=16 \
		&& ../../.venv/bin/python -m pytest -n $(JOBS) $(SANITIZED_TESTS) \
		&& ../../.venv/bin/python -m tests.stress.fuzz $(FUZZ)

docs: .venv/docs
	.venv/bin/mkdocs build --strict

wheels: | .venv/bin/uv
	tools/wheels/build dist $$(uname -m) $(WHEEL_PYTHONS)

bench:
	bench/run

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv/dependencies: pyproject.toml | .venv/bin/uv
	$(INSTALL) --upgrade-package setuptools setuptools cython -r pyproject.toml
	touch $@

# Without isolation NumPy's headers stay in one place, so unchanged modules come from the caches.
.venv/built: $(SOURCES) .venv/dependencies
	@echo "Compiling rollout, which takes a minute or two the first time."
	$(INSTALL) --no-build-isolation --reinstall-package shm-rollout --editable .
	touch $@

# pip takes the CPU build of torch if one of its sources offers it; uv does not read pip's settings.
.venv/tools: $(wildcard tests/requirements*.txt) .venv/dependencies
	.venv/bin/pip install --quiet --no-deps --no-compile $$(grep ^torch= tests/requirements.txt)
	$(INSTALL) -r tests/requirements.txt -r pyproject.toml
	$(INSTALL) --no-deps -r tests/requirements-no-deps.txt
	rm -rf .venv/lib/*/site-packages/pybullet_envs  # MushroomRL imports it, and it fails on gym 0.26
	touch $@

.venv/docs: docs/requirements.txt .venv/dependencies
	$(INSTALL) -r $<
	touch $@

# Both back ends compile the same generated C.
build/portable/built: .venv/built
	mkdir -p $(@D)/build && cp -Rp build/cython $(@D)/build
	tests/portable/run .venv/bin/python build
	touch $@

build/portable/compiled-for-macos: build/portable/built .venv/tools $(PACKAGED)
	tests/portable/compile_for_macos .venv/bin/python
	touch $@

# In a copy of the tree, where the modules that are not chosen stay as the ordinary build made them.
build/sanitize/built: .venv/built
	rm -rf $(@D) && mkdir -p $(@D)
	cp --parents setup.py pyproject.toml README.md LICENSE \
		$$(find rollout -name '*.py' -o -name '*.pxd' -o -name '*.h' -o -name '*.so') \
		$$(find $(SANITIZED_MODULES) -name '*.pyx') $(@D)
	cd $(@D) && ROLLOUT_CHECKED=1 ../../.venv/bin/python setup.py --quiet build_ext --inplace --force
	touch $@

.venv-numpy1/built: $(PACKAGED) $(wildcard tests/numpy1/requirements*.txt) | .venv/bin/uv
	.venv/bin/uv venv --quiet --clear --python $$(tools/wheels/python 3.10) $(@D)
	tools/wheels/build $(@D)/dist $$(uname -m) 3.10
	.venv/bin/uv pip compile --quiet --python $(@D) --resolution lowest-direct --no-deps \
		pyproject.toml --output-file $(@D)/lowest.txt
	$(INSTALL) $(@D)/dist/*.whl -r $(@D)/lowest.txt -r tests/numpy1/requirements.txt
	$(INSTALL) --no-deps -r tests/numpy1/requirements-no-deps.txt
	touch $@

.venv-aarch64/built: $(PACKAGED) | .venv/bin/uv
	tools/wheels/emulate .venv/bin/uv venv --quiet --clear \
		--python $$(tools/wheels/python 3.12 aarch64) $(@D)
	tools/wheels/emulate tools/wheels/build $(@D)/dist aarch64 3.12
	tools/wheels/emulate $(INSTALL) $(@D)/dist/*.whl -r tests/requirements-core.txt
	touch $@
