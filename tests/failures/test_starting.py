"""What a worker needs from the caller's script, and what it must not inherit."""

import multiprocessing
import os
import random
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rollout
from rollout._os.backend import PORTABLE
from rollout._os.cpus import usable_cpus
from tests.support.faults import Tracer
from tests.support.helpers import failure, output_of, run

pytestmark = pytest.mark.usefixtures("start_method")

UNGUARDED = """
    import dataclasses, gymnasium as gym, rollout
    print("top level")
    @dataclasses.dataclass
    class Note:
        text: str
    class Oops(Exception):
        pass
    class Mine(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)
        def reset(self, *, seed=None, options=None):
            return 1, {"note": Note("hello")}
        def step(self, action):
            raise Oops
    with rollout.Pool(Mine, 1) as pool:
        print(pool.recv().infos[0]["note"] == Note("hello"))
        pool.send([0])
        try:
            pool.recv()
        except rollout.EnvError as error:
            print(type(error.__cause__) is Oops)
"""


@pytest.mark.parametrize("way", ["file", "command", "cell"])
def test_a_script_needs_no_main_guard_and_runs_once(way, tmp_path):
    source = UNGUARDED
    if way == "cell":  # as a notebook runs it: in a __main__ that no file holds
        source = f"exec(compile({'if True:' + UNGUARDED!r}, '<cell 1>', 'exec'))"
    path = tmp_path / "train.py" if way == "file" else None
    assert output_of(source, path=path) == "top level\nTrue\nTrue\n"


def test_a_module_beside_the_script_is_found_from_another_folder(tmp_path):
    (tmp_path / "beside.py").write_text(
        "from tests.support.faults import *\ndef make(): return Tracer()"
    )
    source = """
        import beside, rollout
        with rollout.Pool(beside.make, 1) as pool:
            print(len(pool.recv()))
    """
    assert output_of(source, path=tmp_path / "train.py", cwd="/") == "1\n"


def test_ids_registered_in_the_parent_keep_their_kwargs_and_time_limit(monkeypatch):
    class Local(Tracer):
        pass

    for name in ("Local-v0", "Unpicklable-v0"):
        monkeypatch.setitem(gym.registry, name, None)
        monkeypatch.delitem(gym.registry, name)
    gym.register("Local-v0", Local, max_episode_steps=3, kwargs={"length": 50})
    gym.register("Unpicklable-v0", Local, kwargs={"length": (n for n in ())})
    factories = ["Local-v0", lambda: gym.make("Local-v0"), partial(gym.make, "Local")]
    try:
        with rollout.Pool(factories, num_workers=1) as pool:
            assert pool.get_attr("length") == [50] * 3
            run(pool, 3)
            assert pool.recv(wait_all=True).outcomes.truncated.tolist() == [True] * 3
            error = failure(rollout.EnvError, pool.add_workers, 1, "Unpicklable-v0")
            assert "cannot pickle 'generator'" in str(error)
    finally:
        del gym.registry["Local-v0"], gym.registry["Unpicklable-v0"]


def test_workers_pay_no_memory_for_torch_and_have_one_blas_thread():
    source = """
        import os, psutil, threadpoolctl, numpy as np, torch, rollout
        from tests.support.faults import Tracer
        def look(env):
            np.ones((300, 300)) @ np.ones((300, 300))
            own = psutil.Process().memory_full_info().uss
            return own < 25e6, len(os.listdir("/proc/self/task")), os.environ["NUMBA_NUM_THREADS"]
        pools = lambda: {each["filepath"]: each for each in threadpoolctl.threadpool_info()}
        state = lambda: (dict(os.environ), torch.get_num_threads(), pools())
        before = state()
        with rollout.Pool(Tracer, 1) as pool:
            print(*pool.apply(look)[0], before == state())
    """
    clean = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    threads = 1 + PORTABLE  # one that watches the reaper
    assert output_of(source, env=clean | {"NUMBA_NUM_THREADS": "3"}) == f"True {threads} 3 True\n"


def test_an_env_may_start_processes_of_its_own():
    def delegate(env):
        codes = []
        for method in multiprocessing.get_all_start_methods():
            context = multiprocessing.get_context(method)
            done = context.Process(target=os.getpid)
            done.start()
            done.join()
            codes.append(done.exitcode)
        idle = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        idle.start()
        time.sleep(0.2)
        idle.terminate()
        idle.join()
        return [*codes, idle.exitcode]

    with rollout.Pool(Tracer, 1) as pool:
        assert pool.apply(delegate) == [[0, 0, 0, -15]]
        run(pool)


def test_a_pool_works_in_a_daemon_process_and_in_another_pool():
    def use_a_pool(*_):
        with rollout.Pool(Tracer, 1) as pool:
            run(pool, 3)
            assert pool.get_attr("steps") == [3]

    daemon = multiprocessing.get_context("fork").Process(target=use_a_pool, daemon=True)
    daemon.start()
    with rollout.Pool(Tracer, 1) as outer:
        outer.apply(use_a_pool)
    daemon.join()
    assert daemon.exitcode == 0


@pytest.mark.linux
def test_on_one_cpu_the_default_is_one_worker_and_eight_do_not_spin():
    source = """
        import os, time, rollout
        from tests.support.faults import Tracer
        from tests.support.helpers import run
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with rollout.Pool(Tracer, 8) as pool:
            print(pool.num_workers)
        with rollout.Pool(Tracer, 8, num_workers=8) as pool:
            used = lambda: sum(worker["cpu_seconds"] for worker in pool.stats()["workers"])
            before = used()
            run(pool, 200)
            print((used() - before) / 1600)
    """
    workers, cpu_seconds_per_step = output_of(source).split()
    assert workers == "1"
    assert float(cpu_seconds_per_step) < 1e-3  # a worker that spins uses up a whole time slice


@pytest.mark.linux
@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "800000 100000"}, 2),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_a_cgroup_quota_bounds_the_default(membership, files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    texts = {f"sys/fs/cgroup/{name}": text + "\n" for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus


def test_random_streams_differ_between_envs_and_seeds_and_repeat():
    def draws(seed, num_workers):
        def draw(env):
            return env.np_random.random(), np.random.random(), random.random()

        with rollout.Pool(Tracer, 4, num_workers=num_workers, seed=seed, ordered=True) as pool:
            pool.recv(wait_all=True)
            return np.array([pool.apply(draw) for _ in range(5)])

    first, again, other = draws(0, 2), draws(0, 2), draws(1, 2)
    assert (first == again).all()
    assert len(np.unique([first, other])) == 2 * first.size
    callers = random.getstate(), np.random.get_state()[1].tolist()
    assert (draws(0, 0) == draws(0, 1)).all()
    assert callers == (random.getstate(), np.random.get_state()[1].tolist())


def test_launch_delay_spaces_out_envs_across_workers():
    def timed():
        env = Tracer()
        env.built_at = time.monotonic()
        return env

    with rollout.Pool(timed, 4, num_workers=2, launch_delay=0.4) as pool:
        assert np.diff(sorted(pool.get_attr("built_at"))).min() > 0.15  # one may wake up late
