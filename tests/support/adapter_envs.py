"""Envs and strategies for the tests of the Gymnasium and SB3 adapters. They import no learner."""

import os
import sys
import time
from copy import deepcopy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
array_spaces = st.one_of(
    st.builds(
        spaces.Box,
        st.just(0),
        st.just(9),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)


def nested(parts):
    keyed = st.dictionaries(st.sampled_from("zab"), parts, min_size=1)
    return st.one_of(
        keyed.map(lambda items: spaces.Dict(list(items.items()))),
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
    )


any_spaces = st.recursive(
    st.one_of(
        array_spaces,
        st.builds(spaces.Text, st.just(4)),
        st.builds(spaces.Sequence, array_spaces, stack=st.booleans()),
        st.builds(spaces.OneOf, st.lists(array_spaces, min_size=1, max_size=2)),
        st.builds(spaces.Graph, st.just(spaces.Box(0, 1, (2,))), st.just(spaces.Discrete(3))),
    ),
    nested,
    max_leaves=4,
)

INFO_VALUES = {
    "int": lambda rng: int(rng.integers(9)),
    "float": lambda rng: rng.random(),
    "bool": lambda rng: bool(rng.integers(2)),
    "np.bool": lambda rng: rng.random(1)[0] < 0.5,
    "float32": lambda rng: np.float32(rng.random()),
    "array": lambda rng: rng.integers(9, size=(2, 2), dtype=np.int16),
    "names": lambda rng: rng.choice(["a", "b"], 2),
    "text": lambda rng: "x" * rng.integers(3),
    "list": lambda rng: [0] * rng.integers(3),
    "none": lambda rng: None,
    "dict": lambda rng: {"a": rng.random(), "b": {"c": 1}} if rng.integers(2) else {},
    7: lambda rng: 7,
}
info_keys = st.lists(st.sampled_from(list(INFO_VALUES)), unique=True)


class Random(gym.Env):
    """All that it returns follows from its seed. It logs every call, with its arguments."""

    def __init__(self, observation_space, action_space, info_keys, end_chance):
        self.observation_space = deepcopy(observation_space)
        self.action_space = deepcopy(action_space)
        self.info_keys, self.end_chance = info_keys, end_chance
        self.calls = []

    def info(self):
        rng = self.np_random
        return {key: INFO_VALUES[key](rng) for key in self.info_keys if rng.random() < 0.7}

    def reset(self, **keywords):
        self.calls.append(keywords)
        if (seed := keywords.get("seed")) is not None:
            super().reset(seed=seed)
            self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.calls.append(deepcopy(action))
        ends = (self.np_random.random(2) < self.end_chance).tolist()
        return self.observation_space.sample(), self.np_random.random(), *ends, self.info()


def assert_same(found, expected):
    """Equal values, in the same containers and dtypes, all the way down."""
    assert isinstance(found, dict) if isinstance(expected, dict) else type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_same(found.tolist(), expected.tolist())
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


class Troubled(gym.Env):
    """Action 1 raises, 2 waits until the file `gate` exists, and 3 ends the process."""

    observation_space = spaces.Discrete(99)
    action_space = spaces.Discrete(4)

    def __init__(self, gate=None):
        self.gate = gate
        self.unpicklable = (x for x in ())
        self.settings = SimpleNamespace(physics={"gravity": 9.8})
        self.built_at = time.monotonic()
        self.bumps = 0

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {}

    def step(self, action):
        if action == 1:
            raise ZeroDivisionError("no such luck")
        if action == 2:
            self.wait()
        if action == 3:
            os._exit(7)
        self.count += 1
        return self.count, 1.0, False, False, {}

    def wait(self):
        while not self.gate.exists():
            time.sleep(0.01)
        return "opened"

    def bump(self, by=1):
        self.bumps += by
        return self.bumps

    def imported(self):
        return {"torch", "stable_baselines3"} & set(sys.modules)


class Masked(gym.Env):
    """Allows only the action that it observes, and raises on any other."""

    observation_space = action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = self.np_random.integers(4)
        return self.allowed, {}

    def step(self, action):
        assert action == self.allowed
        return self.reset()[0], 1.0, self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return np.arange(4) == self.allowed


class Lineups:
    """A PettingZoo-style match. An episode is a list of who is present, as strings of names.

    An agent observes (its name's code, the step), and earns its action.
    """

    render_mode = None
    _observations = spaces.Dict({"who": spaces.Box(0, 255, (2,), np.uint8)})
    _actions = spaces.Discrete(50)

    def __init__(self, *episodes):
        self.episodes, self.resets, self.bumps = episodes, 0, 0
        self.possible_agents = sorted({name for episode in episodes for name in "".join(episode)})

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def observe(self, names):
        return {name: {"who": np.uint8([ord(name), self.t])} for name in names}

    def reset(self, seed=None, options=None):
        self.resets = self.resets + 1 if seed is None else 0
        self.episode, self.t = [*self.episodes[self.resets % len(self.episodes)], ""], 0
        self.agents, self.options = list(self.episode[0]), options
        return self.observe(self.agents), {name: {"born": name} for name in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.t += 1
        self.agents = list(self.episode[self.t])
        names = list(dict.fromkeys([*actions, *self.agents]))
        return (
            self.observe(names),
            {name: float(actions.get(name, 0)) for name in names},
            {name: bool(self.agents) and name not in self.agents for name in names},
            dict.fromkeys(names, not self.agents),
            {name: {"name": name} for name in names},
        )

    bump = Troubled.bump


class Teams:
    """A list-style match as in rlgym_sim, which fields `sizes` agents in turn, for 3 steps each."""

    observation_space = spaces.Box(-9, 9, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    render_mode = None

    def __init__(self, sizes, declared=True):
        self.sizes, self.resets = sizes, -1
        if declared:
            self._match = SimpleNamespace(agents=max(sizes))

    def bare(self, values):
        return values[0] if self.size == 1 else values

    def observe(self):
        return self.bare([np.float32([agent + 1, self.t]) for agent in range(self.size)])

    def reset(self):
        self.resets += 1
        self.size, self.t = self.sizes[self.resets % len(self.sizes)], 0
        return self.observe()

    def step(self, actions):
        assert actions.shape == (self.size, 2)
        self.t += 1
        return self.observe(), self.bare(list(actions[:, 0])), self.t == 3, {"t": self.t}


class SimGym(Teams):
    """Built as `rlgym_sim.gym.Gym` is."""

    def __init__(
        self,
        match,
        copy_gamestate_every_step,
        dodge_deadzone,
        tick_skip,
        gravity,
        boost_consumption,
    ):
        super().__init__(match.sizes)
        self._match, self.pid = match, os.getpid()
        self.settings = (
            copy_gamestate_every_step,
            dodge_deadzone,
            tick_skip,
            gravity,
            boost_consumption,
        )


class Duel:
    """An RLGym 2 match, whose agents earn their action for 4 steps."""

    agents = ("blue", "orange")
    observation_spaces = dict.fromkeys(agents, ("real", 3))
    action_spaces = dict.fromkeys(agents, ("discrete", 5))
    render_mode = shared_info = None

    def reset(self):
        self.t = 0
        return {agent: np.zeros(3) for agent in self.agents}

    def step(self, actions):
        self.t += 1
        return (
            {agent: np.full(3, float(self.t)) for agent in self.agents},
            {agent: float(action[0]) for agent, action in actions.items()},
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, self.t == 4),
        )
