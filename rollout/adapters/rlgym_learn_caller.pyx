"""The caller's side of the rlgym-learn adapter: commands for a `Match`, and its replies as
the linked timesteps and the dicts that an agent controller takes.
"""

cimport cython
from libc.stdint cimport int64_t

from rollout.adapters.rlgym_learn_match cimport End, Kind, each

import secrets

from rollout.errors import UsageError


@cython.final
@cython.internal
cdef class Env:
    """What the next timesteps of one env start from."""

    cdef list agents, obs  # None until it is launched
    cdef list links  # the ids of the timesteps before
    cdef object sent  # the actions, or the links by agent, of the command in flight


cdef inline bint has(bytes ends, Py_ssize_t index, End end) noexcept:
    return (<const char*>ends)[index] & end != 0


cdef dict by_agent(list agents, bytes ends, End end):
    cdef Py_ssize_t index
    return {agents[index]: has(ends, index, end) for index in range(len(agents))}


@cython.final
cdef class CallerState:
    """`host` is the rlgym_learn module, which a worker should not have to import."""

    cdef readonly dict obs, spaces  # of the next response, as are the following
    cdef dict closed, timesteps, states
    cdef Py_ssize_t total
    cdef dict envs, kinds
    cdef int64_t next_id
    cdef object host, timestep, serdes, pack_action, unpack_obs, unpack_reward, shared_info

    def __init__(self, host, serdes):
        self.host = host
        self.timestep = host.Timestep
        self.kinds = {
            host.EnvAction.STEP: <int>Kind.STEP,
            host.EnvAction.RESET: <int>Kind.RESET,
            host.EnvAction.SET_STATE: <int>Kind.SET_STATE,
        }
        self.serdes = serdes
        self.pack_action = serdes.action.pack
        self.unpack_obs = serdes.obs.unpack
        self.unpack_reward = serdes.reward.unpack
        self.shared_info = serdes.shared_info
        self.next_id = secrets.randbits(62)  # apart from those of earlier runs
        self.envs = {}
        self.respond()

    def add(self, env_id):
        cdef Env env = Env()
        env.sent = {}
        self.envs[env_id] = env

    def close(self, env_id, reason):
        del self.envs[env_id]
        self.obs.pop(env_id, None)
        self.states.pop(env_id, None)
        self.closed[env_id] = reason

    def is_in_flight(self, env_id):
        return (<Env>self.envs[env_id]).sent is not None

    def repeat(self, env_id, obs, state):
        self.obs[env_id] = obs
        self.states[env_id] = state

    def note_spaces(self, env_id, spaces):
        self.spaces[env_id] = {
            self.serdes.agent_id.unpack(agent): (
                self.serdes.obs_space.unpack(obs),
                self.serdes.action_space.unpack(action),
            )
            for agent, obs, action in spaces
        }

    cpdef tuple respond(self):
        """Hand over what has been gathered, and start on the next response."""
        response = self.total, self.closed, self.obs, self.timesteps, self.states, self.spaces
        self.total = 0
        self.closed, self.obs, self.timesteps, self.states, self.spaces = {}, {}, {}, {}, {}
        return response

    def send(self, env_actions, send):
        """Check every action, then `send(commands, env_ids)`. Returns the ids of those left out."""
        cdef list env_ids = [], commands = [], notes = [], others = []
        cdef Env env
        cdef Py_ssize_t index
        for env_id, action in env_actions.items():
            env = self.envs.get(env_id)
            if env is None or env.sent is not None:
                raise UsageError(f"env {env_id!r} is not waiting for a command")
            kind = self.kinds.get(type(action))
            if kind is None:
                if not isinstance(action, self.host.EnvAction):
                    raise TypeError(f"expected an EnvAction for env {env_id}, found {action!r}")
                others.append(env_id)
                continue
            if <int>kind == Kind.STEP:
                note = action.action_list  # a new list each time
                if len(note) != len(env.obs):
                    raise ValueError(
                        f"expected {len(env.obs)} actions for env {env_id}, found {len(note)}"
                    )
                argument = each(self.pack_action, note)
            else:
                note, argument = dict(action.prev_timestep_id_dict or ()), None
                if <int>kind == Kind.SET_STATE:
                    argument = self.needed("state").pack(action.desired_state)
            setter, send_state = action.shared_info_setter, action.send_state
            if setter is not None:
                setter = [self.needed("shared_info_setter").pack(setter)]
            if send_state:
                self.needed("state")
            env_ids.append(env_id)
            commands.append((kind, argument, setter, send_state))
            notes.append(note)
        if commands:
            send(commands, env_ids)
        for index in range(len(env_ids)):
            (<Env>self.envs[env_ids[index]]).sent = notes[index]
        return others

    def take_in(self, list env_ids not None, list replies not None):
        """Add replies to the response. Returns the tracebacks of the envs that failed, by id.

        A second launch follows a crash, and has None for a traceback.
        """
        cdef dict failures = {}
        cdef Py_ssize_t index
        cdef Env env
        cdef int kind
        for index in range(len(env_ids)):
            env_id = env_ids[index]
            env = self.envs[env_id]
            kind, ids, obs, shared, state, extra = replies[index]
            if kind == Kind.FAILURE or kind == Kind.LAUNCH and env.agents is not None:
                failures[env_id] = extra if kind == Kind.FAILURE else None
                continue
            if ids is not None:
                env.agents = each(self.serdes.agent_id.unpack, ids)
            obs = each(self.unpack_obs, obs)
            if self.shared_info is not None:
                shared = self.shared_info.unpack(shared)
            if state is not None:
                state = self.serdes.state.unpack(state[0])
            terminated = truncated = None
            if kind == Kind.STEP:
                rewards, ends = extra
                self.timesteps[env_id] = self.link(env_id, env, obs, rewards, ends), shared, state
                terminated = by_agent(env.agents, ends, End.TERMINATED)
                truncated = by_agent(env.agents, ends, End.TRUNCATED)
            else:
                env.links = [env.sent.get(agent) for agent in env.agents]
                if kind == Kind.LAUNCH:
                    self.note_spaces(env_id, extra)
            env.obs, env.sent = obs, None
            self.obs[env_id] = list(env.agents), list(obs)
            self.states[env_id] = shared, state, terminated, truncated
        return failures

    cdef list link(self, env_id, Env env, list obs, list rewards, bytes ends):
        cdef list timesteps = [], actions = env.sent
        cdef Py_ssize_t index
        rewards = each(self.unpack_reward, rewards)
        for index in range(len(actions)):
            timestep_id = <object>self.next_id
            self.next_id += 1
            timesteps.append(
                self.timestep(
                    env_id,
                    timestep_id,
                    env.links[index],
                    env.agents[index],
                    env.obs[index],
                    obs[index],
                    actions[index],
                    rewards[index],
                    has(ends, index, End.TERMINATED),
                    has(ends, index, End.TRUNCATED),
                )
            )
            env.links[index] = timestep_id
        self.total += len(timesteps)
        return timesteps

    cdef needed(self, str name):
        serde = getattr(self.serdes, name)
        if serde is None:
            raise ValueError(f"this command needs serde_types.{name}_serde_type, which is None")
        return serde
