"""What a worker runs for the rlgym-learn adapter. It does not import rlgym-learn.

A command is (kind, actions or state, shared info to set, whether to send the state). A reply is
(kind, agent ids if they are new, observations, shared info, state, what its kind adds). Shared info
to set and a state to send are each in a list, or None.
"""

import time
import traceback
from collections.abc import Callable
from typing import Any

from rollout._protocol.seeds import seed_global_generators
from rollout.adapters.rlgym_learn_serdes import Serdes, each
from rollout.drivers import Driver

STEP, RESET, SET_STATE, LAUNCH, FAILURE = range(5)  # an enum's members would travel as pickles

Command = tuple[int, Any, list[Any] | None, bool]
Reply = tuple[int, list[Any] | None, Any, Any, list[Any] | None, Any]


class MatchDriver(Driver):
    """A whole match as one endless life: its actions are commands, its observations replies.

    rlgym-learn leaves episodes to the controller. An agent that is done may act again, ids may
    change with every step, and any command may carry shared info.
    """

    _fixed_spaces = None, None

    def __init__(
        self,
        build_env: Callable[[], Any],
        serdes: Serdes,
        ids_change: bool,
        seed: int,
        render_delay: float | None,
    ) -> None:
        seed_global_generators(seed)
        super().__init__(Match(build_env, serdes, ids_change, render_delay))

    def reset(self, seed: int | None, options: Any) -> Any:
        return self.env.answer((LAUNCH, None, None, False)), None

    def step(self, action: Command) -> Any:
        return self.env.answer(action), 0.0, False, False, None


class Match:
    """An RLGym env that obeys commands. What it raises becomes a reply, and ends only this env."""

    def __init__(
        self,
        build_env: Callable[[], Any],
        serdes: Serdes,
        ids_change: bool,
        render_delay: float | None,  # None for no rendering
    ) -> None:
        self._serdes, self._ids_change, self._render_delay = serdes, ids_change, render_delay
        self._agents: list[Any] = []
        self._env: Any = None
        self._failure: str | None = None
        try:
            self._env = build_env()
        except Exception:
            self._failure = traceback.format_exc()

    def answer(self, command: Command) -> Reply:
        if self._failure is None:
            try:
                return self._obey(*command)
            except Exception:
                self._failure = traceback.format_exc()
        return FAILURE, None, None, None, None, self._failure

    def spaces(self) -> list[tuple[Any, Any, Any]]:
        observations, actions = self._env.observation_spaces, self._env.action_spaces
        return [
            (
                self._serdes.agent_id.pack(agent),
                self._serdes.obs_space.pack(observations[agent]),
                self._serdes.action_space.pack(actions[agent]),
            )
            for agent in self._env.agents
        ]

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _obey(self, kind: int, argument: Any, setter: list[Any] | None, send_state: bool) -> Reply:
        env, serdes = self._env, self._serdes
        if setter is not None:
            env.shared_info.update(serdes.needed("shared_info_setter").unpack(setter[0]))
        if kind == STEP:
            observations, ids, extra = self._step(each(serdes.action.unpack, argument))
        else:
            if kind == SET_STATE:
                observations = env.set_state(serdes.needed("state").unpack(argument))
            else:
                observations = env.reset()
            ids = self._name_agents(observations)
            extra = self.spaces() if kind == LAUNCH else None
        reply = (
            kind,
            ids,
            each(serdes.obs.pack, [observations[agent] for agent in self._agents]),
            serdes.shared_info and serdes.shared_info.pack(env.shared_info),
            [serdes.needed("state").pack(env.state)] if send_state else None,
            extra,
        )
        if self._render_delay is not None:
            env.render()
            time.sleep(self._render_delay)
        return reply

    def _step(self, actions: list[Any]) -> tuple[Any, list[Any] | None, Any]:
        by_agent = dict(zip(self._agents, actions, strict=True))
        observations, rewards, terminated, truncated = self._env.step(by_agent)
        ids = None
        if self._ids_change:
            if len(observations) != len(actions):
                raise ValueError(
                    f"expected {len(actions)} agents until a reset, found {len(observations)}"
                )
            ids = self._name_agents(observations)
        pack = self._serdes.reward.pack
        outcomes = [
            (pack(rewards[agent]), bool(terminated[agent]), bool(truncated[agent]))
            for agent in self._agents
        ]
        return observations, ids, outcomes

    def _name_agents(self, observations: Any) -> list[Any]:
        self._agents = list(observations)
        return each(self._serdes.agent_id.pack, self._agents)
