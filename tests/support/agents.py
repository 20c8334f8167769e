"""Multi-agent envs, a serial oracle for each protocol, and the same rows as a pool gives them."""

import os
import random
import signal
import zlib
from collections import Counter
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

import rollout


class Row(NamedTuple):
    env_id: int
    t: int
    name: str
    step: int
    obs: list
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    next_obs: list


def plain(value):
    return np.asarray(value).tolist()


def digest(obs):
    return zlib.crc32(np.asarray(obs, np.float32).tobytes())


def by_digest(choices, shape=()):
    """A policy for one row, in which any wrong observation shows in all that follows."""
    return lambda obs: np.full(shape, digest(obs) % choices)[()]


# The oracles. Each yields one list per step: (name, obs, action, reward, flags..., next_obs).


def play_pettingzoo(env, seed, act):
    obs, _ = env.reset(seed=seed)
    while True:
        before = {agent: np.copy(obs[agent]) for agent in env.agents}
        actions = {agent: act(value) for agent, value in before.items()}
        obs, rewards, terminated, truncated, _ = env.step(dict(actions))
        yield [
            (a, before[a], actions[a], rewards[a], terminated[a], truncated[a], obs[a])
            for a in before
        ]
        if not env.agents:
            obs, _ = env.reset()


def play_rlgym(env, seed, act):
    random.seed(seed)
    np.random.seed(seed)
    while True:
        obs = env.reset()
        playing, actions = list(obs), {}
        while playing:
            before = obs
            actions = actions | {agent: act(before[agent]) for agent in playing}
            obs, rewards, terminated, truncated = env.step(actions)
            yield [
                (a, before[a], actions[a], rewards[a], terminated[a], truncated[a], obs[a])
                for a in playing
            ]
            playing = [agent for agent in playing if not terminated[agent] and not truncated[agent]]


def play_lists(env, seed, act):
    random.seed(seed)
    np.random.seed(seed)
    while True:
        obs, done = env.reset(), False
        listed = (lambda value: [value]) if env.size == 1 else list
        while not done:
            before = listed(obs)
            actions = np.array([act(value) for value in before])
            obs, rewards, done, info = env.step(actions)
            truncated = info.get("TimeLimit.truncated", False)
            columns = zip(before, actions, listed(rewards), listed(obs), strict=True)
            yield [
                (place, seen, action, reward, done and not truncated, truncated, after)
                for place, (seen, action, reward, after) in enumerate(columns)
            ]


def serial_rows(play, make_env, seeds, act, steps):
    rows = []
    for env_id, seed in enumerate(seeds):
        env, ages = make_env(), Counter()
        for t, transitions in zip(range(steps), play(env, seed, act), strict=False):
            for name, obs, action, reward, terminated, truncated, after in transitions:
                values = map(plain, (obs, action, reward, terminated, truncated, after))
                rows.append(Row(env_id, t, str(name), ages[name], *values))
                ages[name] = 0 if terminated or truncated else ages[name] + 1
        env.close()
    return sorted(rows)


def by_role(value):
    return value if isinstance(value, dict) else {None: value}


def pool_rows(pool, act, steps):
    """The first `steps` of every env, by `recv` and `send`."""
    rows, open_rows, clocks = [], {}, dict.fromkeys(pool.env_ids, 0)
    while min(clocks.values()) < steps:
        batches, actions = by_role(pool.recv()), {}
        for batch in batches.values():
            out = batch.outcomes
            for i, (env_id, name) in enumerate(zip(plain(out.env_id), out.agent_ids, strict=True)):
                result = out.reward[i], out.terminated[i], out.truncated[i], out.next_obs[i]
                opening = open_rows.pop((env_id, name, out.agent[i]))
                rows.append(Row(env_id, clocks[env_id], str(name), *opening, *map(plain, result)))
        for env_id in {e for batch in batches.values() for e in plain(batch.outcomes.env_id)}:
            clocks[env_id] += 1
        for role, batch in batches.items():
            assert plain(batch.first) == plain(batch.step == 0)
            actions[role] = [act(obs) for obs in batch.obs]
            for i, key in enumerate(zip(batch.env_id, batch.agent_ids, batch.agent, strict=True)):
                assert key not in open_rows
                open_rows[key] = batch.step[i], plain(batch.obs[i]), plain(actions[role][i])
        pool.send(actions.get(None, actions))
    return sorted(row for row in rows if row.t < steps)


def naming(act):
    """A policy that stores the agents' names."""

    def policy(batch):
        names = np.array([str(name) for name in batch.agent_ids], object)
        return rollout.Act(np.array([act(obs) for obs in batch.obs]), {"name": names})

    return policy


def rows_of(result):
    rows = []
    for data in by_role(result).values():
        columns = [data.env_id, data.t, data.extras["name"], data.step, data.obs, data.action]
        columns += [data.reward, data.terminated, data.truncated, data.next_obs]
        rows += [Row(*map(plain, values)) for values in zip(*columns, strict=True)]
    return sorted(rows)


def collector_rows(pool, act, steps):
    """The same by a `Collector`, in two calls."""
    policy = naming(act)
    if isinstance(pool.action_space, dict):
        policy = dict.fromkeys(pool.action_space, policy)
    collector = rollout.Collector(pool, policy)
    parts = [collector.collect(steps=size) for size in (steps // 3, steps - steps // 3)]
    return rows_of(rollout.concat(parts))


# The envs


class Churn:
    """A PettingZoo env whose agents die, join and return at random. It logs every transition."""

    names: ClassVar = ["ant", ("bee", 1), 7, "dog", "elk"]
    box, moves = spaces.Box(0, np.inf, (3,), np.float64), spaces.Discrete(5)

    def __init__(self):
        self.random = random.Random()
        self.clock = 0
        self.log = []

    def observation_space(self, agent):
        return self.box

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random.seed(seed)
        self.agents = self.random.sample(self.names, self.random.randint(1, 4))
        return self.look(self.agents), {}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        acted, before = self.agents, self.obs
        rewards = {agent: actions[agent] + self.random.random() for agent in acted}
        terminated = {agent: self.random.random() < 0.2 for agent in acted}
        truncated = {agent: self.random.random() < 0.1 for agent in acted}
        joining = [a for a in self.names if a not in acted and self.random.random() < 0.08]
        self.agents = joining + [a for a in acted if not terminated[a] and not truncated[a]]
        obs = self.look(joining + acted)
        for a in acted:
            values = before[a], actions[a], rewards[a], terminated[a], truncated[a], obs[a]
            self.log.append((str(a), *map(plain, values)))
        return obs, rewards, terminated, truncated, {}

    def look(self, agents):
        self.clock += 1
        self.obs = {
            agent: np.array([self.clock, self.names.index(agent), self.random.random()])
            for agent in agents
        }
        return self.obs

    def close(self):
        pass


class Relay:
    """An RLGym env that draws from the global generators. Its agents are done one by one."""

    def __init__(self, sizes=(3, 1, 4)):
        self.sizes = sizes
        self.episodes = 0
        self.agents = []
        self.shared_info = {"steps": 0}
        self.state = None

    @property
    def observation_spaces(self):
        return dict.fromkeys(self.agents, ("real", 3))

    @property
    def action_spaces(self):
        return dict.fromkeys(self.agents, ("discrete", 9))

    def reset(self):
        self.agents = [f"car-{i}" for i in range(self.sizes[self.episodes % len(self.sizes)])]
        self.episodes += 1
        return self.set_state(0)

    def set_state(self, state):
        self.state = state
        return self.look()

    def step(self, actions):
        assert list(actions) == self.agents
        self.state += 1
        self.shared_info["steps"] += 1
        self.actions = actions
        total = sum(int(action[0]) for action in actions.values())
        rewards = {agent: np.float32(total + i / 4) for i, agent in enumerate(self.agents)}
        # A flag is up for one step only, as that of a goal is.
        terminated = {agent: self.state == 2 * i + 2 for i, agent in enumerate(self.agents)}
        truncated = dict.fromkeys(self.agents, np.bool_(self.state == 7))
        return self.look(), rewards, terminated, truncated

    def look(self):
        draws = ((self.state, random.random(), np.random.random()) for _ in self.agents)
        return dict(zip(self.agents, map(np.array, draws), strict=True))

    def close(self):
        pass


class Lineup:
    """A list-style match. With two agents, the list is as long as one observation."""

    observation_space = spaces.Box(0, 99, (2,), np.float64)
    action_space = spaces.Discrete(4)

    def __init__(self, sizes=(2, 1, 3)):
        self.sizes = sizes
        self.episodes = 0

    def reset(self, return_info=False):
        self.size = self.sizes[self.episodes % len(self.sizes)]
        self.episodes += 1
        self.steps = 0
        return self.look()

    def step(self, actions):
        actions = actions.reshape(self.size)
        self.steps += 1
        rewards = [kind(a) for kind, a in zip((np.float32, int, float), actions, strict=False)]
        done, info = self.steps == 3, {"steps": self.steps}
        if done and self.episodes % 2:
            info["TimeLimit.truncated"] = True
        return self.look(), rewards[0] if self.size == 1 else rewards, done, info

    def look(self):
        obs = [np.array([random.random(), np.random.random()]) for _ in range(self.size)]
        return obs[0] if self.size == 1 else obs

    def close(self):
        pass


def crash_at_next_step(env):
    """For `Pool.apply`: the worker gets SIGKILL in this env's next step."""
    env.look = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


class Visitors:
    """A dies at t=3 with reward -1 and returns at t=6. B joins at t=2. C is always there."""

    possible_agents = ("A", "B", "C")
    observation_spaces = dict.fromkeys("ABC", spaces.Box(0, 99, (2,), np.int64))
    action_spaces = dict.fromkeys("ABC", spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.asked = 0, ["A", "C"], []
        return self.look(), {}

    def step(self, actions):
        self.asked.append("".join(sorted(actions)))
        self.t += 1
        self.agents = [a for a in "ABC" if {"A": not 3 <= self.t < 6, "B": self.t >= 2}.get(a, 1)]
        # Like many real envs, it goes on reporting those who are not there.
        absent = {agent: agent not in self.agents for agent in "ABC"}
        rewards = {agent: -1 if absent[agent] else 1 for agent in "ABC"}
        return self.look(), rewards, absent, dict.fromkeys("ABC", False), {}

    def look(self):
        return {agent: np.array([ord(agent), self.t]) for agent in "ABC"}


class Swelling:
    """One-step episodes with these agent counts and observation lengths."""

    def __init__(self, counts, lengths):
        self.plan = zip(counts, lengths, strict=True)

    def observation_space(self, agent):
        return "real", -1

    def action_space(self, agent):
        return "discrete", 100_000

    def reset(self):
        count, length = next(self.plan, (1, 1))
        self.obs = {f"agent-{i}": np.full(length, i, np.float32) for i in range(count)}
        return self.obs

    def step(self, actions):
        rewards = {agent: action[0] for agent, action in actions.items()}
        return self.obs, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False)
