"""The soak's env, whose every transition can be checked from its content, and that check."""

import ctypes
import os
import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np

# An observation names the env instance, counts its steps, and hashes the episode's actions.
INSTANCE, COUNT, KEY, STEP, HASH = range(5)
CELLS = 5
ACTIONS = 5
_MODULUS = 1_000_003


def _raise() -> None:
    raise RuntimeError("injected")


ENV_FAULTS = {
    "exception": _raise,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(0),
    "hang": lambda: ctypes.PyDLL(None).sleep(3600),  # in C, holding the GIL
    "stall": lambda: time.sleep(0.05),
}


class Chain(gym.Env):
    observation_space = gym.spaces.Box(0, 2**62, (5,), np.int64)
    action_space = gym.spaces.Discrete(ACTIONS)

    def __init__(self) -> None:
        self.obs = np.zeros(5, np.int64)
        self.cells = memoryview(self.obs)  # several times faster to index than the array
        self.cells[INSTANCE] = 1 + int.from_bytes(os.urandom(7), "little")
        self.fault_at, self.fault = -1, ""

    def arm(self, fault: str, after: int) -> None:
        self.fault_at, self.fault = self.cells[COUNT] + after, fault

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        cells = self.cells
        cells[KEY] = (seed if seed is not None else cells[KEY] * 48271 + cells[HASH]) % _MODULUS
        cells[STEP] = cells[HASH] = 0
        self.length = 1 + cells[KEY] % 97
        return self.obs, {}

    def step(self, action: int) -> tuple:
        cells = self.cells
        cells[COUNT] = count = cells[COUNT] + 1
        if count == self.fault_at:
            ENV_FAULTS[self.fault]()
        cells[STEP] = step = cells[STEP] + 1
        cells[HASH] = mixed = (cells[HASH] * 31 + int(action) + 1) % _MODULUS
        if step < self.length:
            return self.obs, mixed, False, False, {}
        # Ever-new keys and records of many sizes, to move the rings and to show leaks.
        info = {f"key {count}": bytes(mixed % 3000)}
        return self.obs, mixed, mixed % 2 == 0, mixed % 2 == 1, info


class Framed(gym.ObservationWrapper):
    """Observations of 8 KB, which workers write to blocks. All beyond the cells is their sum."""

    observation_space = gym.spaces.Box(0, 2**62, (1024,), np.int64)

    def __init__(self) -> None:
        super().__init__(Chain())
        self.arm, self.obs = self.env.arm, self.env.obs

    def observation(self, cells: np.ndarray) -> np.ndarray:
        frame = np.full(1024, cells.sum())
        frame[:CELLS] = cells
        return frame


def cells_of(obs: np.ndarray) -> np.ndarray:
    require(obs[:, CELLS:] == obs[:, :CELLS].sum(axis=1, keepdims=True), "a frame is torn")
    return obs[:, :CELLS]


class Transitions(NamedTuple):
    """Those of one env are in order of time. A `Rollout` has these columns too."""

    env_id: np.ndarray
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_obs: np.ndarray


class Broken(Exception):
    """A guarantee does not hold."""


def require(holds: object, what: str) -> None:
    if not np.all(holds):
        raise Broken(what)


class Ledger:
    """Checks each transition by itself, and against the same env's one before."""

    def __init__(self, most_envs: int) -> None:
        self.steps = 0
        self.latest = np.zeros((most_envs, 5), np.int64)  # by env: its last successor
        self._cut = np.zeros(most_envs, bool)  # and whether that was truncated before its time

    def add(self, data: Transitions) -> None:
        if not len(data.env_id):
            return
        obs, after = cells_of(data.obs), cells_of(data.next_obs)
        expected = obs.copy()
        expected[:, COUNT] += 1
        expected[:, STEP] += 1
        expected[:, HASH] = (obs[:, HASH] * 31 + data.action + 1) % _MODULUS
        require(after == expected, "a successor does not follow from its observation and action")
        require(data.reward == after[:, HASH], "a reward is wrong")
        over, even = _is_over(after), after[:, HASH] % 2 == 0
        require(data.terminated == (over & even), "a terminated flag is wrong")
        require((data.truncated == ~even)[over], "a truncated flag is wrong")
        order = np.argsort(data.env_id, kind="stable")
        self._link(data.env_id[order], obs[order], after[order], (data.truncated & ~over)[order])
        self.steps += len(order)

    def _link(self, env: np.ndarray, obs: np.ndarray, after: np.ndarray, cut: np.ndarray) -> None:
        head = np.diff(env, prepend=-1) != 0
        before, was_cut = np.roll(after, 1, axis=0), np.roll(cut, 1)
        before[head], was_cut[head] = self.latest[env[head]], self._cut[env[head]]
        same, ended = obs[:, INSTANCE] == before[:, INSTANCE], _is_over(before)
        require(obs[:, COUNT] == before[:, COUNT] * same, "a step is lost or repeated")
        require((obs[:, STEP] == 0) == (ended | ~same), "an episode starts at the wrong time")
        goes_on = (obs[:, KEY] == before[:, KEY]) & (obs[:, HASH] == before[:, HASH])
        require(goes_on | ended | ~same, "an observation is not the last successor")
        require(~(same & was_cut), "a life was cut, though its env went on")
        require(same | ended | was_cut | head, "an env was replaced, and its life not truncated")
        tail = np.roll(head, -1)
        self.latest[env[tail]], self._cut[env[tail]] = after[tail], cut[tail]


def _is_over(obs: np.ndarray) -> np.ndarray:
    return obs[:, STEP] == 1 + obs[:, KEY] % 97
