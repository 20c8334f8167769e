"""A `Rollout` is a value: what is done to one changes no other, and it knows what it lacks."""

import copy
import dataclasses
import multiprocessing
import os
import pickle
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import rollout
from rollout import Act, Ragged
from rollout import _tree as tree
from tests import ROOT
from tests.support.envs import Counter, zeros
from tests.support.helpers import output_of
from tests.support.memory import memory_in_use
from tests.support.rollouts import assert_same, store

BOX = spaces.Box(1, 9, (3,))
IMAGE = spaces.Box(1, 9, (64, 64), np.uint8)
SPACES = {
    "small": BOX,
    "image": IMAGE,
    "nested": spaces.Dict(image=IMAGE, pair=spaces.Tuple([BOX, spaces.Discrete(9, start=1)])),
    "ragged": spaces.Sequence(IMAGE, stack=True),
    "objects": spaces.OneOf([BOX, IMAGE]),
}


class Samples(gym.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.count += 1
        info = {"mask": np.arange(3) != self.count % 3, "path": [self.count, "a"], "other": 1}
        return self.observation_space.sample(), 1.0, False, self.count == 7, info


def counting(batch):
    return Act(zeros(batch), {"step": batch.step}, batch.step + 1.0)


def collected(space=BOX, calls=(12,), policy=counting, info_keys=("mask", "path")):
    with rollout.Pool(partial(Samples, space), 3, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, policy, info_keys=info_keys)
        return [collector.collect(steps=steps) for steps in calls]


def wipe(value):
    """Overwrite all that can be, down to the arrays inside objects."""
    if isinstance(value, Ragged):
        wipe((value.values, value.offsets))
    elif isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            wipe(part)
    elif isinstance(value, list):
        value.clear()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        wipe(tuple(value))
    elif isinstance(value, np.ndarray):
        value[...] = 0


def columns(data):
    names = "obs action reward terminated truncated env_id agent t life step next_row extras infos"
    found = {name: getattr(data, name) for name in [*names.split(), "next_obs"]}
    return found | {"episodes": vars(data.episodes), "bootstrap": data.bootstrap.obs}


def reloaded(data, folder):
    store(folder, [data])
    return next(iter(rollout.load(folder)))


DERIVED = {
    "itself": lambda data, _: data,
    "slice": lambda data, _: data[:30],
    "minibatch": lambda data, _: data[[20, 3, 6, 35, 11, 3]],
    "shuffled": lambda data, _: data[np.random.default_rng(0).permutation(len(data))],
    "joined": lambda data, _: rollout.concat([data[20:], data[:20]]),
    "pickled": lambda data, _: pickle.loads(pickle.dumps(data)),
    "loaded": reloaded,
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_next_obs_is_the_envs_whenever_obs_is_edited(space, derive, tmp_path):
    def edit(data):
        wipe(data.obs.values if isinstance(data.obs, Ragged) else data.obs)
        return data

    truth = derive(collected(space)[0], tmp_path / "truth")
    before = derive(edit(collected(space)[0]), tmp_path / "before")
    after = edit(derive(collected(space)[0], tmp_path / "after"))
    assert_same(before.obs, after.obs)
    for data in (before, after):
        assert_same(data[1::2].next_obs, tree.take(truth.next_obs, slice(1, None, 2)))
        assert_same((data.next_obs, data.bootstrap.obs), (truth.next_obs, truth.bootstrap.obs))


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_replaced_columns_travel_and_leave_the_bootstrap_alone(derive, tmp_path):
    truth = derive(collected(SPACES["nested"])[0], tmp_path / "truth")
    (data,) = collected(SPACES["nested"])
    data.obs, data.next_obs = data.obs["image"] / 9, data.next_obs["image"] / 9
    found = derive(data, tmp_path / "found")
    assert_same((found.obs, found.next_obs), (truth.obs["image"] / 9, truth.next_obs["image"] / 9))
    assert_same(found[:4].bootstrap.obs, truth[:4].bootstrap.obs)


@pytest.mark.late
def test_columns_may_become_tensors():
    import torch  # not at the top, since workers and scripts import this file

    (data,) = collected()
    expected = data[:30].next_obs
    data.obs = torch.tensor(data.obs, requires_grad=True) * 2
    assert torch.equal(data[:30].obs, data.obs[:30])
    assert_same(data[:30].next_obs, expected)


def test_a_copy_with_other_observations_has_the_same_successors():
    (data,) = collected()
    assert_same(dataclasses.replace(data, obs=data.obs * 2).next_obs, data.next_obs)


@pytest.mark.parametrize("name", list(DERIVED)[1:])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_editing_every_column_of_one_changes_no_other(space, name, tmp_path):
    def pair(folder):
        (data,) = collected(space)
        return data, DERIVED[name](data, tmp_path / folder)

    expected = pair("expected")
    for edited in (0, 1):
        both = pair(str(edited))
        wipe(columns(both[edited]))
        assert_same(columns(both[1 - edited]), columns(expected[1 - edited]))


def test_links_that_the_caller_cuts_get_their_successors(tmp_path):
    (data,), (truth,) = collected(), collected()
    data.next_row[:9] = -1
    for found in (data, reloaded(data, tmp_path), rollout.concat([data])):
        assert_same(found.next_obs, truth.next_obs)
        assert_same(found.bootstrap.obs, truth.next_obs[found.bootstrap_rows])


@pytest.mark.parametrize("rows", [36, [-37], [0.5], [[0]], np.ones(35, bool), (0, 1), "obs"])
def test_a_bad_selection_is_refused(rows):
    with pytest.raises(IndexError, match="expected"):
        collected()[0][rows]


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_bootstrap_refuses_what_a_selection_left_out(derive, tmp_path):
    (data,) = collected(calls=[15])
    bootstrap = derive(data[data.t < 12], tmp_path).bootstrap
    for batch in (bootstrap, pickle.loads(pickle.dumps(bootstrap))):
        assert (batch.infos.column("mask") == (np.arange(3) != batch.step[:, None] % 3)).all()
        assert [info["path"] for info in batch.infos] == [[step, "a"] for step in batch.step]
        for ask in (
            lambda batch: batch.state,
            lambda batch: batch.infos.column("other", 0),
            lambda batch: [info.get("other") for info in batch.infos],
            lambda batch: [info["other"] for info in batch.infos],
        ):
            with pytest.raises(rollout.UsageError, match="is unknown"):
                ask(batch)


def test_a_bootstrap_gives_what_it_does_know():
    (data,) = collected()
    for whole in (data[data.env_id == 1], rollout.concat([data[data.t < 3], data[data.t >= 3]])):
        assert whole.bootstrap.state.tolist() == whole.bootstrap.step.tolist()
        assert set(whole.bootstrap.infos.column("other")) == {1}
    bootstrap = collected(policy=zeros, info_keys=())[0][:5].bootstrap
    assert bootstrap.state is None
    for name in ("infos", "outcomes", "cut", "probes", "metrics"):
        with pytest.raises(rollout.UsageError, match=name):
            getattr(bootstrap, name)


def test_lives_of_pools_with_one_seed_stay_apart(tmp_path):
    (a0, a1), (b0, b1) = collected(calls=(4, 4)), collected(calls=(4, 4))
    assert a0.life.tolist() == b0.life.tolist()
    a1, b1 = pickle.loads(pickle.dumps(a1)), reloaded(b1, tmp_path / "one")
    assert np.count_nonzero(rollout.concat([a0, b1]).next_row < 0) == 3 + 6
    joined = rollout.concat([rollout.concat([a0, b0])[::-1], rollout.concat([b1, a1])])
    linked = joined.next_row >= 0
    assert np.count_nonzero(~linked) == 12
    assert (joined.origin[linked] == joined.origin[joined.next_row[linked]]).all()
    store(tmp_path / "all", [rollout.concat([a0, b0]), b1, a1])
    lives = list(rollout.load(tmp_path / "all").episodes())
    assert [(len(life), len(set(life.origin))) for life in lives] == [(7, 1)] * 6


def test_a_dataset_without_origins_counts_each_run_as_a_pool():
    path = ROOT / "tests" / "fixtures" / "dataset-v1"
    dataset = rollout.load(path)
    origins = [{int(o) for data in write.values() for o in data.origin} for write in dataset]
    assert len(set().union(*origins)) == len({part.run for part in dataset.manifest.parts})


@pytest.mark.parametrize(
    "parts",
    [
        (np.int64([2**53 + 1]), np.float64([0.5])),
        (np.int64([[-(2**62) - 1]]), np.float32([[0.5]])),
        (np.uint64([2**64 - 1]), np.int64([-1])),
        (np.uint64([2**64 - 1]), np.int8([1])),
        (np.uint64([2**60 + 1]), np.int64([-1])),
        (np.int64([2**60 + 1]), np.complex64([1j])),
    ],
)
def test_joining_never_rounds_an_integer(parts):
    rows = [row for part in parts for row in part]
    for joined in (tree.join(parts), tree.column(rows)):
        assert [np.asarray(row).tolist() for row in joined] == [row.tolist() for row in rows]


def test_small_integers_and_floats_join_as_floats():
    assert tree.join([np.int64([1]), np.float32([0.5])]).dtype == np.float64


class Frames(Counter):
    def __init__(self, size):
        super().__init__(length=200)
        self.observation_space = spaces.Box(0, 255, (size,), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset()
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        _, *rest = super().step(action)
        return np.full(self.observation_space.shape, self.count, np.uint8), *rest


def frames(size):
    return rollout.Collector(rollout.Pool(partial(Frames, size), 2, num_workers=0), zeros)


@pytest.mark.parametrize("call", [{"steps": 30}, {"total": 150}])
def test_frames_end_up_in_their_rows_when_envs_keep_different_paces(call):
    class Paced(Frames):
        def step(self, action):
            time.sleep(0.002 * action)
            return super().step(action)

    with rollout.Pool(partial(Paced, 1 << 13), 3, num_workers=3, min_process_steps=1) as pool:
        collector = rollout.Collector(pool, lambda batch: (batch.env_id == 0).astype(int))
        data = collector.collect(**call)
    assert (data.obs == data.step[:, None]).all()
    assert (data.next_obs == data.step[:, None] + 1).all()


def test_memory_follows_the_columns():
    output_of("from tests.data.test_values import check_memory; check_memory()")


def check_memory():
    def used():
        return memory_in_use().pss

    collector, kept = frames(1 << 16), []
    before, descriptors = used(), psutil.Process().num_fds()
    for derive in (lambda data: data, lambda data: data[:], lambda data: rollout.concat([data])):
        for _ in range(6):
            kept.append(derive(collector.collect(steps=100)))
            assert (kept[-1].obs.max(1) == kept[-1].step).all()
            assert (kept[-1][::9].next_obs.max(1) == kept[-1].step[::9] + 1).all()
    assert psutil.Process().num_fds() < descriptors + 12  # for the blocks that are still open
    collector.pool.close()
    assert used() - before < 1.2 * sum(data.obs.nbytes for data in kept)
    kept = [data[:2] for data in kept]
    assert used() - before < 30 << 20


def test_very_many_rollouts_leave_mappings_for_others():
    collector = frames(1 << 14)
    data = collector.collect(steps=1)
    collector.pool.close()
    before = len(Path("/proc/self/maps").read_bytes().splitlines())
    kept = [dataclasses.replace(data, successors=None) for _ in range(8500)]
    assert len(Path("/proc/self/maps").read_bytes().splitlines()) - before < 16600
    kept[-1].obs[:] = 9
    assert not kept[-1].successors.obs.any()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_and_its_parent_keep_their_own_values():
    def child():
        inherited[0].obs[:] = 99
        go.wait(30)
        data = inherited[1]
        right = (data.step == data.obs.T).all() and (data.step + 1 == data.next_obs.T).all()
        os._exit(0 if right else 1)

    context, collector = multiprocessing.get_context("fork"), frames(1 << 14)
    with collector.pool:
        inherited, go = [collector.collect(steps=20) for _ in range(2)], context.Event()
        process = context.Process(target=child)
        process.start()
        inherited.pop().obs[:] = 77
        collector.collect(steps=20)  # would fill the pages of the one that was dropped
        go.set()
        process.join()
    assert process.exitcode == 0
    process.close()
    assert (inherited[0].step == inherited[0].obs.T).all()


def test_observations_that_outgrow_their_estimate_stay_whole():
    collector = frames(1 << 16)

    def stop():
        if collector.pool.stats()["rows"] > 300:
            raise TimeoutError

    with collector.pool:
        collector.heed = stop
        with pytest.raises(TimeoutError):
            collector.collect(steps=10**9)
        collector.heed = lambda: None
        data = collector.flush()
    assert len(data) > 290
    assert (data.step == data.obs.T).all()
    data.obs[:] = 0
    assert (data.step + 1 == data.next_obs.T).all()
