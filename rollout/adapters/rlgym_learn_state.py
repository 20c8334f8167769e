"""The caller's side of the rlgym-learn adapter: commands for a `Match`, and its replies as
the linked timesteps and the dicts that an agent controller takes.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from rlgym_learn import EnvAction, Timestep

from rollout.adapters.rlgym_learn_driver import (
    FAILURE,
    LAUNCH,
    RESET,
    SET_STATE,
    STEP,
    Command,
    Reply,
)
from rollout.adapters.rlgym_learn_serdes import Serdes, each
from rollout.errors import UsageError

_KINDS: dict[type, int] = {
    EnvAction.STEP: STEP,
    EnvAction.RESET: RESET,
    EnvAction.SET_STATE: SET_STATE,
}


@dataclass
class _Env:
    """What the next timesteps of one env start from."""

    launched: bool = False
    agents: list[Any] = field(default_factory=list)
    obs: list[Any] = field(default_factory=list)
    links: list[int | None] = field(default_factory=list)  # the ids of the timesteps before
    sent: Any = field(default_factory=dict)  # the actions, or the links by agent, in flight


class CallerState:
    """Gathers the next response, whose parts are dicts by env id."""

    def __init__(self, serdes: Serdes) -> None:
        self._serdes = serdes
        self._ids = count(secrets.randbits(62))  # apart from those of earlier runs
        self._envs: dict[int, _Env] = {}
        self._begin_response()

    def add(self, env_id: int) -> None:
        self._envs[env_id] = _Env()

    def close(self, env_id: int, reason: Any) -> None:
        del self._envs[env_id]
        self.obs.pop(env_id, None)
        self._states.pop(env_id, None)
        self._closed[env_id] = reason

    def is_in_flight(self, env_id: int) -> bool:
        return self._envs[env_id].sent is not None

    def repeat(self, env_id: int, obs: Any, state: Any) -> None:
        self.obs[env_id] = obs
        self._states[env_id] = state

    def note_spaces(self, env_id: int, spaces: list[tuple[Any, Any, Any]]) -> None:
        serdes = self._serdes
        self.spaces[env_id] = {
            serdes.agent_id.unpack(agent): (
                serdes.obs_space.unpack(obs),
                serdes.action_space.unpack(action),
            )
            for agent, obs, action in spaces
        }

    def respond(self) -> tuple[Any, ...]:
        """Hand over what has been gathered, and start on the next response."""
        response = self._total, self._closed, self.obs, self._timesteps, self._states, self.spaces
        self._begin_response()
        return response

    def send(
        self, env_actions: dict[int, Any], send: Callable[[list[Command], list[int]], None]
    ) -> list[int]:
        """Check every action, then `send(commands, env_ids)`. Returns the ids of those left out."""
        commands, notes, others = [], {}, []
        for env_id, action in env_actions.items():
            env = self._envs.get(env_id)
            if env is None or env.sent is not None:
                raise UsageError(f"env {env_id!r} is not waiting for a command")
            if type(action) in _KINDS:
                command, notes[env_id] = self._command(env_id, env, action)
                commands.append(command)
            elif isinstance(action, EnvAction):
                others.append(env_id)
            else:
                raise TypeError(f"expected an EnvAction for env {env_id}, found {action!r}")
        if commands:
            send(commands, list(notes))
        for env_id, note in notes.items():
            self._envs[env_id].sent = note
        return others

    def take_in(self, env_ids: list[int], replies: list[Reply]) -> dict[int, str | None]:
        """Add replies to the response. Returns the tracebacks of the envs that failed, by id.

        A second launch follows a crash, and has None for a traceback.
        """
        failures, serdes = {}, self._serdes
        for env_id, (kind, ids, obs, shared, state, extra) in zip(env_ids, replies, strict=True):
            env = self._envs[env_id]
            if kind == FAILURE or (kind == LAUNCH and env.launched):
                failures[env_id] = extra if kind == FAILURE else None
                continue
            if ids is not None:
                env.agents = each(serdes.agent_id.unpack, ids)
            obs = each(serdes.obs.unpack, obs)
            if serdes.shared_info is not None:
                shared = serdes.shared_info.unpack(shared)
            if state is not None:
                state = serdes.needed("state").unpack(state[0])
            terminated = truncated = None
            if kind == STEP:
                timesteps, terminated, truncated = self._link(env_id, env, obs, extra)
                self._timesteps[env_id] = timesteps, shared, state
            else:
                env.links = [env.sent.get(agent) for agent in env.agents]
                if kind == LAUNCH:
                    env.launched = True
                    self.note_spaces(env_id, extra)
            env.obs, env.sent = obs, None
            self.obs[env_id] = list(env.agents), list(obs)
            self._states[env_id] = shared, state, terminated, truncated
        return failures

    def _begin_response(self) -> None:
        self.obs: dict[int, Any] = {}
        self.spaces: dict[int, Any] = {}
        self._closed: dict[int, Any] = {}
        self._timesteps: dict[int, Any] = {}
        self._states: dict[int, Any] = {}
        self._total = 0

    def _command(self, env_id: int, env: _Env, action: Any) -> tuple[Command, Any]:
        """The command, and what its reply will need."""
        serdes, kind = self._serdes, _KINDS[type(action)]
        if kind == STEP:
            note = action.action_list  # a new list each time
            if len(note) != len(env.obs):
                raise ValueError(
                    f"expected {len(env.obs)} actions for env {env_id}, found {len(note)}"
                )
            argument: Any = each(serdes.action.pack, note)
        else:
            note, argument = dict(action.prev_timestep_id_dict or ()), None
            if kind == SET_STATE:
                argument = serdes.needed("state").pack(action.desired_state)
        setter, send_state = action.shared_info_setter, action.send_state
        if setter is not None:
            setter = [serdes.needed("shared_info_setter").pack(setter)]
        if send_state:
            serdes.needed("state")
        return (kind, argument, setter, send_state), note

    def _link(self, env_id: int, env: _Env, obs: list[Any], outcomes: list[Any]) -> tuple[Any, ...]:
        """A step's timesteps, and its terminated and truncated flags by agent."""
        timesteps, terminated, truncated = [], {}, {}
        links, unpack = env.links, self._serdes.reward.unpack
        for at, (reward, ended, cut) in enumerate(outcomes):
            agent, previous = env.agents[at], links[at]
            links[at] = link = next(self._ids)
            terminated[agent], truncated[agent] = ended, cut
            timesteps.append(
                Timestep(
                    env_id,  # type: ignore[arg-type]  # its stub says str, but ids are numbers
                    link,
                    previous,
                    agent,
                    env.obs[at],
                    obs[at],
                    env.sent[at],
                    unpack(reward),
                    ended,
                    cut,
                )
            )
        self._total += len(timesteps)
        return timesteps, terminated, truncated
