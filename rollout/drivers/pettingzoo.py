"""PettingZoo's parallel envs, and others that follow their protocol."""

from collections.abc import Collection
from typing import Any

from rollout.drivers.attributes import takes_seed
from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.protocols import copied, declared_spaces, from_gym, has_spaces_by_agent


def recognise(env: Any) -> Driver | None:
    if not has_spaces_by_agent(env) or not hasattr(env, "reset"):
        return None
    if hasattr(env, "possible_agents") or (takes_seed(env) and not hasattr(env, "shared_info")):
        return PettingZooDriver(env)
    return None


class PettingZooDriver(AgentsDriver):
    """`env.agents` says who is there: the dicts may hold more than that, or miss one who left."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._observations: dict[Any, Any] = {}

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        observations, actions = declared_spaces(self.env, agent)
        return from_gym(observations), from_gym(actions)

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._begin(*self.env.reset(seed=seed, options=options))

    def set_state(self, state: Any) -> Any:
        return self._begin(*self.env.set_state(state))

    def step(self, action: Any) -> Any:
        acting = list(action)  # the env may edit its dict
        observations, rewards, terminated, truncated, infos = self.env.step(action)
        present = self._present(observations)
        if not (present == acting and len(observations) == len(rewards) == len(acting)):
            present = [a for a in present if not (terminated.get(a) or truncated.get(a))]
            observations, rewards = dict(observations), dict(rewards)
            terminated, truncated = dict(terminated), dict(truncated)
            for agent in set(acting).difference(present):
                observations.setdefault(agent, self._observations[agent])
                rewards.setdefault(agent, 0.0)
                was_truncated = truncated.setdefault(agent, False)
                terminated[agent] = terminated.get(agent) or not was_truncated
            observations = _of(acting + present, observations)
        self._remember(observations)
        return observations, rewards, terminated, truncated, infos

    def _begin(self, observations: Any, infos: Any) -> Any:
        observations = _of(self._present(observations), observations)
        self._remember(observations)
        return observations, infos

    def _remember(self, observations: Any) -> None:
        """For an agent that leaves without a last one. Copies, since the env may reuse buffers."""
        self._observations = {agent: copied(each) for agent, each in observations.items()}

    def _present(self, observations: Any) -> list[Any]:
        return list(getattr(self.env, "agents", observations))


def _of(agents: Collection[Any], observations: Any) -> dict[Any, Any]:
    for agent in agents:
        if agent not in observations:
            raise ValueError(
                f"expected an observation for agent {agent!r}, which is in env.agents, "
                f"found some for {list(observations)}"
            )
    return {agent: observations[agent] for agent in agents}
