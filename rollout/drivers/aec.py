"""PettingZoo's turn-based envs (`AECEnv`), and others that follow their protocol."""

from typing import Any

import numpy as np

from rollout.drivers.attributes import layers
from rollout.drivers.base import Driver, TurnsDriver, derives_from
from rollout.drivers.protocols import copied, declared_spaces, from_gym, has_spaces_by_agent

# These wrappers pass every attribute through, which takes longer than a move of a small game.
_PLAIN_WRAPPERS = tuple(
    f"pettingzoo.utils.wrappers.{name}"
    for name in (
        "order_enforcing",
        "assert_out_of_bounds",
        "clip_out_of_bounds",
        "terminate_illegal",
    )
)


def recognise(env: Any) -> Driver | None:
    if not has_spaces_by_agent(env) or derives_from(env, "pettingzoo", "ParallelEnv"):
        return None
    if not (hasattr(env, "last") and hasattr(env, "observe")):
        return None
    for layer in layers(env):
        if derives_from(layer, "shimmy", "OpenSpielCompatibilityV0"):
            return ShimmyDriver(env, layer)
    return AECDriver(env)


class AECDriver(TurnsDriver):
    """Makes the calls of the usual loop: `last()`, and then `step`, with None for the finished."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._inner = next(x for x in layers(env) if type(x).__module__ not in _PLAIN_WRAPPERS)
        self._last = env.last if self._inner is env else self._last_through_wrappers
        self._present: list[Any] = []

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        observations, actions = declared_spaces(self.env, agent)
        return from_gym(observations), from_gym(actions)

    def reset(self, seed: int | None, options: Any) -> Any:
        self.env.reset(seed=seed, options=options)
        self._present = []
        return self._next_turn()

    def set_state(self, state: Any) -> Any:
        self.env.set_state(state)
        self._present = []
        return self._next_turn()

    def step(self, action: Any) -> Any:
        for move in action.values():
            self._move(move)
        return self._next_turn()

    def _move(self, move: Any) -> None:
        self.env.step(move)

    def _last_through_wrappers(self) -> Any:
        inner = self._inner
        observation = self.env.observe(agent := inner.agent_selection)
        flags = inner.terminations[agent], inner.truncations[agent]
        return observation, inner._cumulative_rewards[agent], *flags, inner.infos[agent]

    def _next_turn(self) -> Any:
        env = self._inner
        result: tuple[dict[Any, Any], ...] = {}, {}, {}, {}, {}
        observations, rewards, terminated, truncated, infos = result
        while True:
            if (agents := env.agents) != self._present:
                self._count_in(list(agents), rewards, terminated)
            if not agents or (agent := env.agent_selection) in terminated:
                return result  # if it has come back at once, its new life is for the next step
            observation, rewards[agent], has_ended, is_cut, info = self._last()
            if not (has_ended or is_cut):
                observations[agent], infos[agent] = observation, info
                return result
            terminated[agent], truncated[agent], infos[agent] = has_ended, is_cut, copied(info)
            if observation is not None:
                observations[agent] = copied(observation)  # the env may reuse its buffers
            self._move(None)

    def _count_in(self, agents: list[Any], rewards: Any, terminated: Any) -> None:
        """Name those who have joined, and end those who have left with no flag."""
        for agent in agents:
            rewards.setdefault(agent, 0.0)
        for agent in self._present:
            if agent not in agents and agent not in terminated:
                terminated[agent] = True
                rewards[agent] = getattr(self.env, "_cumulative_rewards", {}).get(agent, 0.0)
        self._present = agents


class ShimmyDriver(AECDriver):
    """shimmy's OpenSpiel forgets its seed at each reset, and pays rewards more than once."""

    def __init__(self, env: Any, game: Any) -> None:
        super().__init__(env)
        self._game = game
        self._seeds = np.random.default_rng()

    def reset(self, seed: int | None, options: Any) -> Any:
        if seed is None:
            return super().reset(int(self._seeds.integers(2**31)), options)
        self._seeds = np.random.default_rng(seed)
        return super().reset(seed, options)

    def _move(self, move: Any) -> None:
        game = self._game
        if move is None:
            game._clear_rewards()
        self.env.step(move)
        if game.simultaneous_actions:  # the joint move is not complete, so these are the last one's
            for agent, reward in game.rewards.items():
                game._cumulative_rewards[agent] -= reward
            game._clear_rewards()
