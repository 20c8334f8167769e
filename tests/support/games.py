"""Turn-based games, and the plain serial loop that says what their transitions are."""

import os
import signal
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv

import rollout
from rollout import _tree as tree


class Scramble(AECEnv):
    """Players move in a random order, are paid at any time, drop out and join.

    The rewards of each move sum to zero. With `parts`, they are vectors. It reuses its buffers,
    and has its mask in the info.
    """

    metadata = {"name": "scramble"}  # noqa: RUF012
    state_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, players=3, parts=(), crash_at=None, marker=None):
        self.possible_agents = [f"p{n}" for n in range(players)]
        self._spaces = spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Discrete(4)
        self._parts, self._crash_at, self._marker = parts, crash_at, marker
        self._buffer, self._moves = np.zeros(3), 0

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def state(self):
        return np.array([self._board, self._time], float)

    def observe(self, agent):
        self._buffer[:] = self._board, self._time, int(agent[1:])
        return self._buffer

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._board, self._time, self._skip_agent_selection = self._rng.integers(1000), 0, None
        self.agents, self._late = [], list(self.possible_agents)
        self.rewards, self._cumulative_rewards = {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        for _ in range(max(2, len(self._late) - self._rng.integers(2))):
            self._join()
        self._go_on()  # blinds are paid, and the deal alone may end the game

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action], "an illegal move"
        self._moves += 1
        if self._moves == self._crash_at and not os.path.exists(self._marker):
            open(self._marker, "w").close()
            os._exit(1)
        self._board, self._time = (7 * self._board + int(action)) % 1000, self._time + 1
        self._cumulative_rewards[mover] = 0
        if self._late and self._rng.random() < 0.3:
            self._join()
        return self._go_on()

    def _join(self):
        self.agents.append(name := self._late.pop(0))
        self._cumulative_rewards[name] = 0
        self.terminations[name] = self.truncations[name] = False

    def _go_on(self):
        rng, agents = self._rng, self.agents
        stakes = rng.integers(-3, 4, (len(agents), *self._parts)).astype(float)
        stakes[-1] -= stakes.sum(0)
        self.rewards = dict(zip(agents, stakes, strict=True))
        for name in agents:
            self._cumulative_rewards[name] = self._cumulative_rewards[name] + self.rewards[name]
            self.terminations[name] = rng.random() < 0.08
            self.infos[name] = {"action_mask": rng.permutation([1, 0, 1, 0]), "time": self._time}
        left = [name for name in agents if not self.terminations[name]]
        if len(left) < 2:
            self.terminations = dict.fromkeys(agents, True)
        elif self._time == 9:
            self.truncations = {name: name in left for name in agents}
        self.agent_selection = rng.choice(left or agents).item()
        self._deads_step_first()


class Move(NamedTuple):
    t: int
    name: Any
    step: int
    obs: Any
    action: int
    reward: Any
    next_obs: Any
    terminated: bool
    truncated: bool
    state: Any = None
    next_state: Any = None


def plain(value):
    return tree.map_leaves(lambda leaf: np.asarray(leaf).tolist(), value)


def choose(obs, info):
    """A legal move that depends only on what the player sees."""
    mask = obs["action_mask"] if isinstance(obs, dict) else info["action_mask"]
    seen = np.asarray(obs["observation"] if isinstance(obs, dict) else obs, np.float32)
    legal = np.flatnonzero(mask)
    return int(legal[zlib.crc32(seen.tobytes()) % len(legal)])


def policy(batch):
    """Its extras name the mover, and its state counts the life's moves."""
    actions = [choose(tree.take(batch.obs, row), batch.infos[row]) for row in range(len(batch))]
    count = np.zeros(len(batch)) if batch.state is None else batch.state
    extras = {"name": tree.objects(batch.agent_ids), "count": count}
    return rollout.Act(np.array(actions), extras, count + 1)


def play(env, seed, moves, with_state=False):
    """The transitions that `moves` moves complete, and each ended life's (return, length)."""
    done, results, t = [], [], 0
    while True:
        env.reset(seed=seed)
        seed, open_moves, steps = None, {}, defaultdict(int)
        totals, early = defaultdict(float), defaultdict(float)
        for name in env.agent_iter():
            obs, reward, terminated, truncated, info = env.last()
            state = plain(env.state()) if with_state else None
            totals[name] = totals[name] + reward
            if name in open_moves:
                *start, before = open_moves.pop(name)
                paid = plain(early.pop(name, 0.0) + reward)
                done.append(Move(*start, paid, plain(obs), terminated, truncated, before, state))
            else:
                early[name] = reward
            if terminated or truncated:
                results.append((plain(totals[name]), steps[name]))
                env.step(None)
                continue
            if t == moves:
                return sorted(done, key=lambda move: move.t), results
            action = choose(obs, info)
            open_moves[name] = t, name, steps[name], plain(obs), action, state
            steps[name] += 1
            t += 1
            env.step(action)


def moves_in(data, env_id):
    """The rows of one env, in the form that `play` gives."""
    columns = (
        *(data.t, data.extras["name"], data.step, data.obs, data.action, data.reward),
        *(data.next_obs, data.terminated, data.truncated),
        *(data.global_state, data.next_global_state),
    )
    return [Move(*plain(tree.take(columns, row))) for row in np.flatnonzero(data.env_id == env_id)]


def results_in(episodes, env_id):
    own = episodes[episodes.env_id == env_id]
    return list(zip(own.returns.tolist(), own.lengths.tolist(), strict=True))


def assert_as_serial_across_a_restart(make, moves, oracle=None):
    """The worker is killed between two calls of that many moves."""
    with rollout.Pool(make, 1, seed=[3], on_failure="restart") as pool:
        collector = rollout.Collector(pool, policy)
        before = collector.collect(steps=moves)
        os.kill(pool.stats()["workers"][0]["pid"], signal.SIGKILL)
        with pytest.warns(rollout.RestartWarning):
            after = collector.collect(steps=moves)
        seeds = 3, pool.core.settings.seeds.for_env(0, restarts=1)
    for data, seed in zip((before, after), seeds, strict=True):
        assert_as_serial(data, oracle or make, [seed], moves)
    assert not set(before.life.tolist()) & set(after.life.tolist())


def assert_as_serial(data, make, seeds, moves, with_state=False):
    for env_id, seed in enumerate(seeds):
        expected, results = play(make(), seed, moves, with_state)
        assert moves_in(data, env_id) == expected
        found = results_in(data.episodes, env_id)
        assert sorted(found, key=repr) == sorted(results, key=repr)
    assert (data.extras["count"] == data.step).all()
    linked = data.next_row >= 0
    assert (data.life[data.next_row[linked]] == data.life[linked]).all()
    assert np.count_nonzero(~linked) == len(set(data.life.tolist()))
