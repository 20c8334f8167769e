"""RLlib's `MultiAgentEnv`, whose agents may act together or in turns."""

from typing import Any

from rollout.drivers.attributes import layers
from rollout.drivers.base import Driver, TurnsDriver, derives_from
from rollout.drivers.protocols import from_gym

_ALL = "__all__"


def recognise(env: Any) -> Driver | None:
    for layer in layers(env):
        if derives_from(layer, "ray", "MultiAgentEnv"):
            return RLlibDriver(env, layer)
        if not type(layer).__module__.startswith("gymnasium."):  # it may present only one agent
            break
    return None


class RLlibDriver(TurnsDriver):
    """`inner` is the `MultiAgentEnv`, if `env` has wrappers of `gymnasium.make` around it."""

    def __init__(self, env: Any, inner: Any = None) -> None:
        super().__init__(env)
        self._inner = env if inner is None else inner
        self._named: dict[Any, None] = {}  # in this episode

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        env = self._inner
        return from_gym(env.get_observation_space(agent)), from_gym(env.get_action_space(agent))

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._begin(*self.env.reset(seed=seed, options=options))

    def set_state(self, state: Any) -> Any:
        return self._begin(*self.env.set_state(state))

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(action)
        if truncated is True:  # from Gymnasium's TimeLimit
            truncated = {_ALL: True}
        if _ALL in rewards:
            rewards = {agent: reward for agent, reward in rewards.items() if agent != _ALL}
        self._named.update(dict.fromkeys([*rewards, *observations]))
        if terminated.get(_ALL) or truncated.get(_ALL):
            # An agent's own flag says how it ended.
            going = [a for a in self._named if not (terminated.get(a) or truncated.get(a))]
            terminated = {**terminated, **dict.fromkeys(going, terminated.get(_ALL))}
            truncated = {**truncated, **dict.fromkeys(going, truncated.get(_ALL))}
        return observations, rewards, terminated, truncated, infos

    def _begin(self, observations: Any, infos: Any) -> Any:
        self._named = dict.fromkeys([*self._inner.agents, *observations])
        return observations, dict.fromkeys(self._named, 0.0), {}, {}, infos
