"""What the script has set up reaches the envs, however the workers start."""

import json
import logging
import multiprocessing
import os
import sys
import textwrap
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import acrobot

import rollout
from rollout._os.cpus import usable_cpus
from tests.support.faults import Fault, Tracer, boom
from tests.support.helpers import descendants, failure, output_of, pids, run, script

pytestmark = [
    pytest.mark.usefixtures("start_method"),
    pytest.mark.filterwarnings("ignore::rollout.RestartWarning"),
]

WORLD = """
    import argparse, dataclasses, enum, logging, sys
    import numpy as np
    from tests.support.faults import Tracer
    parser = argparse.ArgumentParser()
    parser.add_argument("--wind", type=float, default=0)
    WIND = parser.parse_known_args()[0].wind
    class Mode(enum.Enum):
        EASY, HARD = 1, 2
    @dataclasses.dataclass
    class Limits:
        speed: int = 1
    GRAVITY, MODE, CONFIG, LIMITS, MAP, NOISY = 9.8, Mode.EASY, {"a": 1}, Limits(), None, False
    RNG, SEEDED = np.random.default_rng(), np.random.default_rng(7)
    _started, _engine = False, None
    log = logging.getLogger("world")
    log.addHandler(logging.StreamHandler(sys.stdout))
    def start():
        global _started, _engine
        if not _started:
            _engine, _started = iter("running"), True
    def dense(): return "dense"
    def sparse(): return "sparse"
    reward = dense
    class World(Tracer):
        size = 1
        def name(self): return "plain"
        def look(self, config=CONFIG):
            start()
            return [WIND, GRAVITY, MODE.name, config, LIMITS.speed, MAP.tolist(), NOISY, self.size,
                    self.name(), reward(), _engine is not None]
"""


@pytest.fixture
def train(tmp_path):
    """Runs a script that has `world.py` beside it."""
    (tmp_path / "world.py").write_text(textwrap.dedent(WORLD))
    return partial(output_of, path=tmp_path / "train.py", cwd=tmp_path)


def test_changed_values_reach_first_envs_replacements_and_added_ones_alike(train):
    source = """
        import functools, json, os, warnings, numpy as np, rollout, world
        world.GRAVITY, world.MODE, world.MAP, world.NOISY = 1.6, world.Mode.HARD, np.eye(2), True
        world.CONFIG["b"] = [2]
        world.LIMITS.speed = world.World.size = 5
        world.reward = world.sparse
        world.World.name = functools.wraps(world.World.name)(lambda self: "patched")
        home = world.World().look()
        warnings.simplefilter("ignore")
        with rollout.Pool(world.World, 1, on_failure="restart") as pool:
            seen = pool.call("look")
            world.GRAVITY = 0
            os.chdir("/")
            os.kill(pool.stats()["workers"][0]["pid"], 9)
            pool.add_workers(1)
            pool.recv(wait_all=True)
            seen += pool.call("look")
            print(json.dumps([home, seen, pool.apply(lambda env: os.path.exists("world.py"))]))
    """
    home, seen, in_folder = json.loads(train(source, "--wind", 3))
    assert home[:4] == [3, 1.6, "HARD", {"a": 1, "b": [2]}]
    assert seen == [home] * 3
    assert in_folder == [True, True]


def test_gin_bindings_reach_the_envs(train, tmp_path):
    module = """
        import gin
        from tests.support.faults import Tracer
        gin.constant("maze.FAR", 99)
        @gin.configurable
        def walls(count=0): return count
        @gin.configurable
        class Door:
            def __init__(self, locked=False): self.locked = locked
        @gin.configurable
        def learner(lock=None): pass
        @gin.configurable
        class Maze(Tracer):
            def __init__(self, size=1, inner=None, door=Door, goal=0, wind=0):
                super().__init__()
                self.seen = [size, inner, door().locked, goal, wind]
    """
    (tmp_path / "maze.py").write_text(textwrap.dedent(module))
    source = """
        import threading, gin, maze, rollout
        gin.parse_config(["Maze.size = 5", "Maze.inner = @hard/walls()", "hard/walls.count = 7"])
        gin.parse_config(["Maze.door = @Door", "Door.locked = True", "Maze.goal = %maze.FAR"])
        gin.parse_config(["WIND = 0.5", "Maze.wind = %WIND"])
        gin.bind_parameter("learner.lock", threading.Lock())
        with rollout.Pool(maze.Maze, 1) as pool:
            print(*pool.get_attr("seen"), maze.Maze().seen)
    """
    assert train(source).strip() == "[5, 7, True, 99, 0.5] [5, 7, True, 99, 0.5]"


def test_a_patch_of_a_librarys_env_class_and_module_reaches_envs_built_by_id(monkeypatch):
    monkeypatch.setattr(acrobot.AcrobotEnv, "LINK_MASS_1", 3.0)
    monkeypatch.setattr(acrobot, "pi", 3)
    with rollout.Pool("Acrobot-v1", 1) as pool:
        assert pool.apply(lambda env: (env.unwrapped.LINK_MASS_1, acrobot.pi)) == [(3.0, 3)]


def test_a_value_too_large_to_send_is_never_silently_left_out(train, start_method):
    source = """
        import numpy as np, rollout, world
        world.MAP = np.ones(10**7)
        try:
            print(rollout.Pool(world.World, 1).apply(lambda env: len(world.MAP)))
        except rollout.EnvError as error:
            print(error)
    """
    expected = "[10000000]" if start_method == "fork" else "set world.MAP to more than 64 MB"
    assert expected in train(source)


def test_only_a_modules_unseeded_generators_differ_between_workers(train):
    source = """
        import rollout, world
        with rollout.Pool(world.World, 3, num_workers=3) as pool:
            draws = pool.apply(lambda env: (world.RNG.random(), world.SEEDED.random()))
        print(*(len(set(each)) for each in zip(*draws)))
    """
    assert train(source) == "3 1\n"


def test_interpreter_flags_and_settings_are_those_of_the_script():
    source = """
        import sys, warnings, numpy as np, rollout
        from tests.support.faults import Tracer
        np.seterr(divide="raise")
        sys.setrecursionlimit(4321)
        warnings.filterwarnings("error", "mind this")
        def look(env):
            try:
                warnings.warn("mind this")
            except UserWarning:
                return __debug__, sys.flags.optimize, sys._xoptions, np.geterr()["divide"]
        with rollout.Pool(Tracer, 1) as pool:
            print(*pool.apply(look)[0], *pool.apply(lambda env: sys.getrecursionlimit()))
    """
    with_flags = ["sh", "-c", 'python="$1"; shift; exec "$python" -O -X mine=1 "$@"', "sh"]
    assert output_of(source, prefix=with_flags) == "False 1 {'mine': '1'} raise 4321\n"


def test_an_env_can_use_a_manager_of_the_script():
    with multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.list()
        with rollout.Pool(lambda: shared.append(os.getpid()) or Tracer(), 2, num_workers=2) as pool:
            assert sorted(shared) == sorted(pids(pool))


def test_records_reach_the_scripts_handlers_once_with_their_levels_and_extras(caplog):
    def make():
        log = logging.getLogger("sim.physics")
        log.debug("too quiet")
        log.info("%d%% built", 100, extra={"pose": np.arange(2), "lock": (n for n in ())})
        try:
            boom()
        except ZeroDivisionError:
            log.exception("fell")
        return Tracer()

    caplog.set_level(logging.INFO, "sim")
    with rollout.Pool(make, 1) as pool:
        built, fell = caplog.records
        assert (built.getMessage(), built.process) == ("100% built", *pids(pool))
    assert built.pose.tolist() == [0, 1] and "generator" in built.lock
    assert fell.levelname == "ERROR" and "in boom" in caplog.text


def test_a_handler_that_a_module_adds_on_import_prints_once(train):
    source = """
        import rollout, world
        with rollout.Pool(world.World, 1) as pool:
            pool.apply(lambda env: world.log.warning("hello"))
    """
    assert train(source) == "hello\n"


def test_setup_runs_once_in_each_worker_before_its_envs(train):
    source = """
        import os, warnings, rollout, world
        CALLS = []
        def setup():
            global LEVEL
            LEVEL = "set up"
            CALLS.append(os.getpid())
        def make():
            env = world.World()
            env.seen = LEVEL, CALLS == [os.getpid()]
            return env
        LEVEL = "at home"
        warnings.simplefilter("ignore")
        with rollout.Pool(make, 4, num_workers=2, setup=setup, on_failure="restart") as pool:
            os.kill(pool.stats()["workers"][0]["pid"], 9)
            pool.add_workers(1, lambda: make())
            pool.recv(wait_all=True)
            print(set(pool.get_attr("seen")), LEVEL, CALLS)
    """
    assert train(source) == "{('set up', True)} at home []\n"
    error = failure(rollout.EnvError, rollout.Pool, Tracer, 1, setup=boom)
    assert error.phase == "build" and "in boom" in str(error)


def test_captured_data_is_held_once_per_worker_and_a_large_array_once_in_all():
    table, names = np.ones(10**7), [f"name {number}" for number in range(1000)]

    def make(level):
        env = Tracer()
        env.level, env.table, env.names = level + table.sum(), table, names
        return env

    with rollout.Pool([partial(make, level) for level in range(8)], num_workers=4) as pool:
        assert len(set(pool.apply(lambda env: (os.getpid(), id(env.names))))) == 4
        for pid in pids(pool):
            assert psutil.Process(pid).memory_full_info().uss < table.nbytes / 2
        pool.apply(lambda env: env.table.fill(0), 0)
        assert pool.apply(lambda env: env.table[0]) == [0, 0, *[1] * 6]
    assert table.all()


def test_a_factory_that_returns_one_finished_env_still_gives_each_its_own():
    env = Tracer()
    with rollout.Pool(lambda: env, 3, num_workers=1) as pool:
        run(pool, 2)
        assert pool.get_attr("steps") == [2, 2, 2]


@pytest.mark.parametrize("way", ["file", "cell"])
def test_a_traceback_shows_the_file_and_the_line(way, tmp_path):
    source = textwrap.dedent("""
        import rollout
        from tests.support.faults import Tracer
        class Broken(Tracer):
            def reset(self, **_):
                return [][3]
        with rollout.Pool(Broken, 1) as pool:
            for call in (lambda: pool.apply(lambda env: {}["key"]), pool.recv):
                try:
                    call()
                except rollout.EnvError as error:
                    print(error)
    """)
    name = "train.py"
    if way == "cell":
        name = "<cell 3>"
        source = f"""
            import linecache
            linecache.cache["{name}"] = 0, None, {source.splitlines(True)}, "{name}"
            exec(compile({source!r}, "{name}", "exec"))
        """
    output = output_of(source, path=tmp_path / "train.py")
    assert output.count(f'{name}", line') == 2
    assert "return [][3]" in output and '{}["key"]' in output


def test_a_class_of_the_script_stays_one_class_with_its_own_globals():
    source = """
        import rollout
        from tests.support.faults import Tracer
        COUNT = 0
        class Counting(Tracer):
            def count(self):
                global COUNT
                COUNT += 1
                return COUNT
        with rollout.Pool(Counting, 1) as pool:
            pool.call("count")
            [copy] = pool.apply(lambda env: isinstance(env, Counting) and env)
            print(*pool.call("count"), type(copy) is Counting, copy.count(), COUNT)
    """
    assert output_of(source) == "2 True 1 1\n"


def test_torch_is_seeded_in_workers_that_use_it():
    source = """
        import rollout
        from tests.support.faults import Tracer
        def make():
            import torch
            env = Tracer()
            env.draw = torch.rand(1).item()
            return env
        def show(envs, **options):
            with rollout.Pool(make, envs, num_workers=envs, seed=0, **options) as pool:
                print(*pool.get_attr("draw"))
        show(1, first_env_id=1)  # only the worker imports it
        import torch
        show(1)
        show(2, start_method="fork")  # which saves two imports
    """
    other, first, *together = output_of(source).split()
    assert first != other and together == [first, other]


def test_an_absent_simulator_is_still_an_import_error_beside_a_finder_of_the_old_kind():
    def look(env):
        sys.meta_path.append(SimpleNamespace(find_module=lambda *_: None))
        try:
            import pyswmm  # noqa: F401
        except ImportError as error:
            return error.name

    with rollout.Pool(Tracer, 2 * usable_cpus()) as pool:
        assert pool.apply(look, 0) == ["pyswmm"]


def test_workers_do_not_take_themselves_for_the_callers_mpi_rank(monkeypatch):
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_FD", "PMIX_RANK"):
        monkeypatch.setenv(name, "0")
    with rollout.Pool(Tracer, 1) as pool:
        assert pool.apply(lambda env: [n for n in os.environ if "PMI" in n or "OMPI" in n]) == [[]]
    assert "PMI_FD" in os.environ


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_breakpoint_says_how_to_debug(stop):
    source = f"""
        import rollout
        def make():
            {stop}
            return None
        try:
            rollout.Pool(make, 1)
        except rollout.EnvError as error:
            print(error)
    """
    assert "num_workers=0" in output_of(source)


def test_what_an_env_printed_before_it_crashed_is_not_lost():
    source = """
        import contextlib, rollout
        from tests.support.faults import segfault
        print("before")
        with contextlib.suppress(rollout.WorkerDied):
            rollout.Pool(lambda: (print("last words"), segfault()), 1)
    """
    with script(source, prefix=["env", "-u", "PYTHONUNBUFFERED"]) as process:
        assert sorted(process.stdout) == ["before\n", "last words\n"]


def test_the_server_of_added_workers_ends_with_the_last_of_them():
    with rollout.Pool(Tracer, 1) as pool:
        before = len(psutil.Process().children())
        pool.add_workers(2, partial(Tracer, length=3))
        failure(rollout.EnvError, pool.add_workers, 1, partial(Tracer, Fault(boom, "build")))
        assert pool.get_attr("length") == [5, 3, 3]
        pool.remove_workers(2)
        assert len(psutil.Process().children()) == before
    assert not descendants()


def test_a_seeded_config_repeats_an_env_that_loops_over_a_set():
    source = """
        import rollout
        document = {"seed": 0, "env": {"id": "CartPole-v1"}, "collect": {"total_steps": 1}}
        with rollout.Config.from_dict(document).build_pool() as pool:
            print(pool.apply(lambda env: hash("text"), 0))
    """
    assert output_of(source) == output_of(source)
