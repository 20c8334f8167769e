"""Recurrent state belongs to one policy and keeps its containers; evaluation leaves no trace."""

import pickle
import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rollout
from rollout import Act
from tests.support.envs import Counter, zeros
from tests.support.rollouts import store

Pair = namedtuple("Pair", "h c")


class Keywords(Mapping):
    def __init__(self, *, h, c):
        self.items_ = {"h": h, "c": c}

    def __getitem__(self, key):
        return self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return 2


def tensor_dict(h, c):
    return TensorDict({"h": torch.as_tensor(h), "c": torch.as_tensor(c)}, batch_size=[len(h)])


CONTAINERS = {
    "list": lambda h, c: [h, c],
    "named": Pair,
    "ordered": lambda h, c: OrderedDict(h=h, c=c),
    "default": lambda h, c: defaultdict(list, h=h, c=c),
    "user": lambda h, c: UserDict(h=h, c=c),
    "proxy": lambda h, c: MappingProxyType({"h": h, "c": c}),
    "keywords": lambda h, c: Keywords(h=h, c=c),
    "tensordict": tensor_dict,
}


def unpacked(state):
    parts = (state["h"], state["c"]) if isinstance(state, Mapping) else state
    return [np.asarray(part) for part in parts]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_state_keeps_its_containers(make, nested):
    def check(batch):
        state = batch.state["layers"][0] if nested else batch.state
        assert type(state) is type(make(np.zeros(1), np.zeros(1)))
        assert getattr(state, "batch_size", (len(batch),)) == (len(batch),)
        h, c = unpacked(state)
        assert h[:, 0].tolist() == (-c[:, 0]).tolist() == batch.step.tolist()
        return h, c

    def policy(batch):
        h, c = np.zeros((2, len(batch), 2)) if batch.state is None else check(batch)
        state = make(h + 1, c - 1)
        return Act(zeros(batch), state={"layers": [state, None]} if nested else state)

    with rollout.Pool([partial(Counter, 3, False, True), Counter], num_workers=0) as pool:
        collector = rollout.Collector(pool, policy)
        parts = [collector.collect(steps=4) for _ in range(2)]
    joined = rollout.concat(parts)
    for data in (*parts, joined, joined[joined.env_id == 0], pickle.loads(pickle.dumps(joined))):
        check(data.bootstrap)


def test_a_dataset_keeps_the_lists_and_named_tuples_of_a_state(tmp_path):
    def policy(batch):
        return Act(zeros(batch), state=[Pair(batch.step + 1, batch.env_id)])

    with rollout.Pool(Counter, 2, num_workers=0) as pool:
        store(tmp_path, [rollout.Collector(pool, policy).collect(steps=2)])
    state = rollout.concat(rollout.load(tmp_path)).bootstrap.state
    assert type(state) is list
    assert (state[0].h.tolist(), state[0].c.tolist()) == ([2, 2], [0, 1])


def test_a_list_of_numbers_is_a_state_for_each_row():
    with rollout.Pool(Counter, 2, num_workers=0) as pool:
        collector = rollout.Collector(pool, lambda b: Act(zeros(b), state=b.env_id.tolist()))
        assert collector.collect(steps=2).bootstrap.state.tolist() == [0, 1]


@pytest.mark.parametrize("name", list(CONTAINERS)[2:])
def test_extras_may_be_any_mapping(name):
    def policy(batch):
        extras = CONTAINERS[name](batch.step, batch.env_id)
        return Act(zeros(batch), {"inner": extras} if nested else extras)

    with rollout.Pool(Counter, 2, num_workers=0) as pool:
        for nested in (False, True):
            data = rollout.Collector(pool, policy).collect(steps=3)
            extras = data.extras["inner"] if nested else data.extras
            np.testing.assert_equal(extras, {"h": data.step, "c": data.env_id})


class Memory:
    """Its extras tell for how many steps it has carried its state."""

    def __init__(self, size=1):
        self.size = size

    def act(self, batch):
        state = np.zeros((len(batch), self.size)) if batch.state is None else batch.state
        return Act(zeros(batch), {"age": state[:, 0]}, state + 1)


def test_a_new_policy_starts_without_state_and_the_same_one_goes_on():
    first, ages = Memory(), []
    with rollout.Pool(partial(Counter, 99), 1, num_workers=0) as pool:
        collector = rollout.Collector(pool, first.act)
        for memory in (first, first, Memory(), Memory(5), first):
            collector.policy = memory.act
            ages += collector.collect(steps=2).extras["age"].tolist()
        collector.policy = zeros
        assert collector.collect(steps=1).bootstrap.state is None
    assert ages == [0, 1, 2, 3, 0, 1, 0, 1, 0, 1]


class MadeOnLookup(UserDict):
    def __getitem__(self, role):
        return partial(self.data[role])


def test_only_the_role_whose_policy_changes_loses_its_state():
    def ages():
        return [int(data.extras["age"][0]) for data in collector.collect(steps=2).values()]

    with rollout.Pool(partial(Counter, 99), 2, num_workers=0, roles=lambda i, _: "ab"[i]) as pool:
        collector = rollout.Collector(pool, {"a": Memory().act, "b": Memory().act})
        assert ages() == [0, 0]
        collector.policy["b"] = Memory(3).act
        assert ages() == [2, 0]
        collector.policy = collector.policy | {"a": Memory(2).act}
        assert ages() == [0, 2]
        collector.policy = MadeOnLookup(collector.policy)
        assert (ages(), ages()) == ([0, 0], [2, 2])


def test_states_of_two_shapes_in_one_rollout_are_unknown_but_lose_no_row():
    def swap():
        if pool.stats()["rows"] > 4:
            collector.policy = wide.act

    wide = Memory(4)
    with rollout.Pool(partial(Counter, 3, False, True), 1, num_workers=0) as pool:
        collector = rollout.Collector(pool, Memory().act)
        earlier = collector.collect(steps=3)
        collector.heed = swap
        later = collector.collect(steps=8)
    assert later[-1:].bootstrap.state.tolist() == [[2] * 4]
    with pytest.raises(rollout.UsageError, match="states of different shapes"):
        _ = rollout.concat([earlier, later]).bootstrap.state


def global_env():
    class Global(Counter):  # local, so that workers do not import this file and torch
        """Seeds and draws from the global generators, as much research code does."""

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
            self.count = 0
            return np.float32([random.random() + np.random.random()]), {}

    return Global


@pytest.mark.parametrize(
    "env",
    ["CartPole-v1", global_env(), partial(gym.make_vec, "CartPole-v1", 3)],
    ids=["own", "global", "hosted"],
)
def test_training_after_a_seeded_evaluation_is_fresh_and_repeats(env):
    def starts(seed):
        found = []
        with rollout.Pool(env, 2, num_workers=2, seed=seed) as pool:
            for _ in range(4):
                collector = rollout.Collector(pool, zeros)
                collector.evaluate(episodes=pool.num_envs, seed=1)
                data = collector.collect(steps=25)
                found += [obs.tobytes() for obs in data.obs[data.step == 0]]
        return found

    first, again, other = starts(1), starts(1), starts(2)
    assert first == again
    assert len(set(first + other)) == len(first + other) > 40
