"""Scripts that a plain fork would hang or change."""

import textwrap

import pytest

from tests.support.helpers import output_of


@pytest.mark.linux
def test_a_thread_that_holds_a_global_generator_does_not_hang_the_workers():
    source = """
        import os, threading, time, numpy as np, rollout
        from tests.support.faults import Tracer
        lock = np.random.get_bit_generator().lock
        def draw():
            with lock:
                time.sleep(0.6)
        threading.Thread(target=draw).start()
        with rollout.Pool(lambda: os.getpid() and lock and Tracer(), 1) as pool:  # needs a fork
            print(len(pool.recv(10)))
    """
    assert output_of(source) == "1\n"


def test_a_module_that_has_started_a_thread_is_imported_afresh(tmp_path):
    module = """
        from concurrent.futures import ThreadPoolExecutor
        LOADER = ThreadPoolExecutor(1)
        def load(env):
            return LOADER.submit(len, "level").result(10)
    """
    (tmp_path / "levels.py").write_text(textwrap.dedent(module))
    source = """
        import levels, rollout
        from tests.support.faults import Tracer
        levels.load(None)
        with rollout.Pool(Tracer, 1) as pool:
            print(pool.apply(levels.load))
    """
    assert output_of(source, path=tmp_path / "train.py") == "[5]\n"


def test_an_env_that_spawns_a_process_does_not_run_an_unguarded_script_again(tmp_path):
    source = """
        import multiprocessing, os, rollout
        from tests.support.faults import Tracer
        print("top level")
        def make():
            child = multiprocessing.get_context("spawn").Process(target=os.getpid)
            child.start(), child.join()
            print(child.exitcode, os.path.basename(__file__))
            return Tracer()
        rollout.Pool(make, 1, start_method="fork").close()
    """
    assert output_of(source, path=tmp_path / "train.py") == "top level\n0 train.py\n"


def test_a_simulator_that_shows_too_late_is_an_error_and_never_shared(tmp_path, start_method):
    (tmp_path / "physics.py").write_text("import pybullet")
    source = """
        import rollout
        from tests.support.faults import Tracer
        class Late(Tracer):
            def reset(self, **keywords):
                import physics
                return super().reset(**keywords)
        try:
            rollout.Pool(Late, 1000).recv()
        except rollout.EnvError as error:
            print(error)
    """
    assert "pybullet has one world per process" in output_of(source, path=tmp_path / "train.py")
