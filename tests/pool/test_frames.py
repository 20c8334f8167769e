"""Large observations, which workers write straight into what the caller gets."""

import ctypes
import gc
import os
import pickle
import resource
import signal
import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rollout
from rollout import _tree as tree
from rollout._data.frame_blocks import Hold
from rollout._os.backend import PORTABLE
from rollout.drivers import AgentsDriver
from tests.support.envs import zeros
from tests.support.helpers import output_of
from tests.support.memory import block_megabytes, blocks_in, memory_in_use

LARGE = spaces.Box(0, 255, (3, 150, 151), np.uint8)  # no whole number of pages
SMALL = spaces.Box(0, 255, (2,), np.float32)
SPACES = {
    "array": LARGE,
    "just a frame": spaces.Box(0, 255, (1025,), np.float32),
    "cameras": spaces.Dict(
        wrist=LARGE,
        joints=SMALL,
        head=spaces.Tuple([spaces.Box(0, 255, (40, 41), np.float32), spaces.Text(9)]),
    ),
}
HUGE = spaces.Box(0, 255, (1 << 20,), np.uint8)
ignore_restarts = pytest.mark.filterwarnings("ignore::rollout.RestartWarning")


def shade(life, step):
    return (life * 31 + step * 7) % 251


def paint(space, value):
    if isinstance(space, spaces.Dict):
        return {key: paint(part, value) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(paint(part, value) for part in space)
    if isinstance(space, spaces.Text):
        return str(value)
    if space.dtype == np.float32:  # as envs give them: too wide, and transposed
        return np.full(space.shape[::-1], value, np.float64).T
    return np.full(space.shape, value, space.dtype)


class Painter(gym.Env):
    """Every cell of an observation has one value, which its info repeats."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=LARGE, on_step=None):
        self.observation_space, self.on_step = space, on_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key, self.steps = int(self.np_random.integers(251)), 0
        return self.observe()

    def observe(self):
        value = shade(self.key, self.steps)
        return paint(self.observation_space, value), {"value": value}

    def step(self, action):
        self.steps += 1
        if self.on_step:
            self.on_step()
        obs, info = self.observe()
        return obs, info["value"], self.np_random.random() < 0.15, False, info


class Crowd(AgentsDriver):
    """Agents that die and join."""

    def __init__(self, space):
        super().__init__(None)
        self.space = space

    def spaces(self, agent):
        return self.space, Painter.action_space

    def reset(self, seed, options):
        if seed is not None:
            self.rng, self.count = np.random.default_rng(seed), 0
        self.envs = {}
        return self.split({name: self.join(name) for name in "ab"})

    def join(self, name):
        self.envs[name] = Painter(self.space)
        return self.envs[name].reset(seed=int(self.rng.integers(1000)))

    def step(self, actions):
        results = {name: self.envs[name].step(0) for name in actions}
        if len(actions) < 3 and self.rng.random() < 0.3:
            self.count += 1
            obs, info = self.join(self.count)
            results[self.count] = obs, 0, False, False, info
        return self.split(results)

    def split(self, results):
        return tuple(
            dict(zip(results, part, strict=True)) for part in zip(*results.values(), strict=True)
        )


def host(space, mode="SameStep"):
    return gym.vector.SyncVectorEnv([partial(Painter, space)] * 2, autoreset_mode=mode)


KINDS = {"single": Painter, "crowd": Crowd, "host": host, "filler": partial(host, mode="NextStep")}


def check(obs, values):
    for leaf in tree.leaves(obs):
        assert len(leaf) == len(values)
        for row, value in zip(leaf, values, strict=True):
            assert np.all(row == (str(int(value)) if leaf.dtype == object else value))


def scribble_on(obs):
    for leaf in tree.leaves(obs):
        leaf[::2] = 255


def is_uncopied(array):
    return isinstance(array.base, Hold)


cases = given(
    kind=st.sampled_from(list(KINDS)),
    space=st.sampled_from(list(SPACES)),
    workers=st.integers(0, 2),
    seed=st.integers(0, 99),
)


@settings(max_examples=8)
@cases
@example(kind="crowd", space="cameras", workers=2, seed=0)
@example(kind="host", space="cameras", workers=1, seed=0)
def test_batches_that_are_kept_and_edited_stay_right_after_close(kind, space, workers, seed):
    rng, kept = np.random.default_rng(seed), []
    with rollout.Pool(
        partial(KINDS[kind], SPACES[space]), 4, num_workers=workers, seed=seed
    ) as pool:
        for _ in range(60):
            batch = pool.recv(wait_all=rng.random() < 0.5)
            check(batch.obs, batch.infos.column("value", 0))
            if edited := rng.random() < 0.5:
                scribble_on(batch.obs)
            if rng.random() < 0.3:
                kept.append((batch, edited))
            pool.send(zeros(batch))
            if rng.random() < 0.05:
                pool.reset()
    for batch, edited in kept:
        values = batch.infos.column("value", 0)
        check(tree.take(batch.obs, np.s_[edited::2]), values[edited::2])
        check(batch.outcomes.next_obs, batch.outcomes.reward)


@settings(max_examples=8)
@cases
@example(kind="single", space="cameras", workers=2, seed=0)
@example(kind="crowd", space="array", workers=2, seed=0)
@example(kind="filler", space="array", workers=2, seed=0)
def test_rollouts_stay_right_whatever_the_policy_and_learner_edit(kind, space, workers, seed):
    rng, seen, kept = np.random.default_rng(seed), [], []

    def policy(batch):
        values = batch.infos.column("value", 0)
        check(batch.obs, values)
        if rng.random() < 0.7:
            scribble_on(batch.obs)
        else:
            seen.append((batch.obs, values))
        return rollout.Act(zeros(batch), {"value": values})

    with rollout.Pool(
        partial(KINDS[kind], SPACES[space]), 4, num_workers=workers, seed=seed
    ) as pool:
        collector = rollout.Collector(pool, policy)
        for call in [{"steps": 9}] * 4 + [{"total": 40}, {"steps": 1}] + [{"steps": 9}] * 2:
            data = collector.collect(**call)
            check(data.obs, data.extras["value"])
            scribble_on(data.obs)
            if rng.random() < 0.5:
                kept.append(data)
    kept.append(pickle.loads(pickle.dumps(data)))
    for data in kept:
        check(tree.take(data.obs, np.s_[1::2]), data.extras["value"][1::2])
        check(data.next_obs, data.reward)
    for obs, values in seen:
        check(obs, values)


@pytest.mark.parametrize("kind", ["single", "host"])
def test_on_linux_the_caller_copies_no_frame(kind):
    batches = []

    def policy(batch):
        batches.append(is_uncopied(batch.obs))
        return zeros(batch)

    with rollout.Pool(partial(KINDS[kind], LARGE), 4, num_workers=2, min_process_steps=4) as pool:
        collector = rollout.Collector(pool, policy)
        rollouts = [collector.collect(steps=8) for _ in range(2)]
    assert {*batches[1:], *(is_uncopied(data.obs) for data in rollouts)} == {not PORTABLE}


def overrun():
    for start, stop in blocks_in(os.getpid()):
        ctypes.memset(start, 255, stop - start)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.linux
@ignore_restarts
@pytest.mark.parametrize("fault", [overrun, partial(os._exit, 1)])
def test_a_worker_that_goes_wild_changes_nothing_delivered(fault):
    calls = []

    def policy(batch):
        calls.append((batch.obs, batch.infos.column("value")))
        if len(calls) == 14:
            pool.apply(lambda env: setattr(env, "on_step", fault), [3])
        return rollout.Act(zeros(batch), {"value": calls[-1][1]})

    with rollout.Pool(Painter, 4, num_workers=2, min_process_steps=4, on_failure="restart") as pool:
        collector = rollout.Collector(pool, policy)
        rollouts = [collector.collect(steps=10)]
        assert blocks_in(pool.stats()["workers"][1]["pid"])
        rollouts += [collector.collect(steps=10) for _ in range(3)]
        assert pool.stats()["restarts"] == 1
    for data in rollouts:
        check(data.obs, data.extras["value"])
        check(data.next_obs, data.reward)
    for obs, values in calls:
        check(obs, values)


@pytest.mark.linux
def test_nor_does_a_worker_of_a_later_pool():
    with rollout.Pool(Painter, 2, num_workers=1, seed=0) as pool:
        collector = rollout.Collector(pool, zeros)
        rollouts = [collector.collect(steps=12), collector.collect(total=5)]
        rollouts.append(rollout.concat(rollouts))
    wild = partial(Painter, on_step=overrun)
    with rollout.Pool(wild, 1, start_method="fork") as pool, pytest.raises(rollout.WorkerDied):
        rollout.Collector(pool, zeros).collect(steps=1)
    for data in rollouts:
        check(data.next_obs, data.reward)


@pytest.mark.linux
def test_it_is_the_same_on_a_cpu_without_protection_keys():
    source = """
        import ctypes
        while getattr(ctypes.CDLL(None), "pkey_alloc", lambda *_: -1)(0, 0) >= 0:
            pass
        from tests.pool import test_frames as tests
        tests.test_on_linux_the_caller_copies_no_frame("single")
        tests.test_a_worker_that_goes_wild_changes_nothing_delivered(tests.overrun)
        print("done")
    """
    assert output_of(source).split() == ["done"]


def test_a_forked_child_keeps_its_frames_while_the_parent_goes_on():
    def policy(batch):
        return rollout.Act(zeros(batch), {"value": batch.infos.column("value")})

    with rollout.Pool(Painter, 4, num_workers=2) as pool:
        collector = rollout.Collector(pool, policy)
        data, batch = collector.collect(steps=8), pool.waiting()
        wait, go = os.pipe()
        if not (child := os.fork()):
            try:
                os.read(wait, 1)
                check(data.obs, data.extras["value"])
                check(data.next_obs, data.reward)
                check(batch.obs, batch.infos.column("value"))
                os._exit(0)
            finally:
                os._exit(1)
        del data, batch
        for _ in range(30):
            collector.collect(steps=8)
    del collector, pool
    gc.collect()
    os.write(go, b".")
    os.close(go)
    os.close(wait)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.linux
def test_a_batch_that_the_policy_keeps_does_not_keep_its_rollout():
    kept, calls = [], iter(range(10**6))

    def policy(batch):
        if next(calls) % 20 == 10:
            kept.append((batch.obs, batch.infos.column("value")))
        return zeros(batch)

    before = block_megabytes()
    with rollout.Pool(partial(Painter, HUGE), 2, num_workers=1, min_process_steps=2) as pool:
        collector = rollout.Collector(pool, policy)
        for _ in range(12):  # 480 MB
            collector.collect(steps=20)
        assert block_megabytes() - before < 250
        worker = psutil.Process(pool.stats()["workers"][0]["pid"]).memory_info()
        assert worker.shared < 60 * 2**20
    assert block_megabytes() - before < 2 * 12 + 30
    for obs, values in kept:
        check(obs, values)


@pytest.mark.linux
def test_a_ring_does_not_keep_the_memory_of_spaces_and_first_frames():
    space = spaces.Box(0, 255, (20 << 20,), np.uint8)
    with rollout.Pool(partial(Painter, space), 1, seed=1) as pool:
        for _ in range(20):
            batch = pool.recv()
            check(batch.outcomes.next_obs, batch.outcomes.reward)
            pool.send(zeros(batch))
        pool.recv()
        assert psutil.Process(pool.stats()["workers"][0]["pid"]).memory_info().shared < 100 * 2**20


def test_keeping_every_batch_takes_few_descriptors():
    with rollout.Pool(partial(Painter, HUGE), 4, num_workers=1) as pool:
        before, kept = psutil.Process().num_fds(), []
        for _ in range(60):
            kept.append(pool.recv(wait_all=True))
            pool.send(zeros(kept[-1]))
        assert psutil.Process().num_fds() - before < 40
    for batch in kept:
        check(batch.obs, batch.infos.column("value"))


@pytest.mark.linux
def test_many_roles_leave_the_caller_most_of_its_descriptors():
    limits, kept = resource.getrlimit(resource.RLIMIT_NOFILE), []
    before = psutil.Process().num_fds()
    limit = 2 * before + 64
    options = {"num_workers": 0, "roles": lambda env_id, _: str(env_id)}
    with rollout.Pool(partial(Painter, HUGE), 4, **options) as pool:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            for _ in range(40):
                batches = pool.recv(wait_all=True)
                kept += batches.values()
                pool.send({role: zeros(batch) for role, batch in batches.items()})
            assert psutil.Process().num_fds() - before < limit // 4 + 24
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for batch in kept:
        check(batch.obs, batch.infos.column("value"))


@pytest.mark.linux
def test_small_batches_that_are_kept_do_not_each_count_as_their_block():
    kept = []

    def policy(batch):
        values = batch.infos.column("value")
        check(batch.obs, values)
        if len(kept) % 10 == 0:
            batch.obs[:, 0] = 255
        kept.append((batch.obs, values))
        return zeros(batch)

    with rollout.Pool(Painter, 1, num_workers=1, seed=0) as pool:
        collector, before = rollout.Collector(pool, policy), memory_in_use()
        collector.collect(steps=400)  # 27 MB
        for index, (obs, values) in enumerate(kept):
            check(obs[:, 0], values if index % 10 else [255])
            check(obs[:, 1:], values)
        after = memory_in_use()
    assert after.rss - before.rss < 150 << 20
    assert after.vms - before.vms < 1 << 30


@pytest.mark.linux
def test_a_batch_that_is_kept_does_not_keep_the_padding_of_its_block():
    kept, calls, before = [], iter(range(9)), block_megabytes()

    def policy(batch):
        if next(calls) in (2, 3):  # one huge page
            kept.append(batch.obs)
        return zeros(batch)

    with rollout.Pool(partial(Painter, HUGE), 1, num_workers=1, seed=0) as pool:
        rollout.Collector(pool, policy).collect(steps=9)  # in a block of 10 MB
    del pool
    gc.collect()
    assert block_megabytes() - before < 2.5


@pytest.mark.linux
def test_workers_let_go_of_the_rollouts_that_were_kept_across_a_fork():
    with rollout.Pool(partial(Painter, HUGE), 1, num_workers=1, seed=0) as pool:
        collector = rollout.Collector(pool, zeros)
        kept = [collector.collect(steps=7) for _ in range(4)]
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        for index in range(9):
            collector.collect(steps=4)
            if index == 2:  # by now, blocks are used again
                kept.clear()
        blocks = blocks_in(pool.stats()["workers"][0]["pid"])
    assert 7 << 20 not in [stop - start for start, stop in blocks]


def test_a_rollout_of_one_step_holds_each_frame_once():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with rollout.Pool(partial(Painter, space), 1, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, zeros)
        collector.collect(steps=1)
        tracemalloc.start()
        kept = [collector.collect(steps=1) for _ in range(50)]
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert used < 1.2 * 2 * sum(data.obs.nbytes for data in kept)
    for data in kept:
        scribble_on(data.obs)
        check(data.next_obs, data.reward)
