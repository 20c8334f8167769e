"""The worker's side of the rlgym-learn adapter: one RLGym env that obeys commands.

A command is (kind, actions or state, shared info to set, whether to send the state). A reply is
(kind, agent ids if they are new, observations, shared info, state, what its kind adds). Shared info
to set and a state to send are each in a list, or None.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize

import time
import traceback

import numpy as np

cnp.import_array()


def keep(value):
    """The function of a serde type that changes nothing. It is never called on a hot path."""
    return value


@cython.final
cdef class Reshape:
    """The function of a NumPy serde type with a fixed shape, which most arrays have already."""

    cdef tuple shape
    cdef cnp.ndarray example

    def __cinit__(self, tuple shape not None):
        self.shape, self.example = shape, np.broadcast_to(0, shape)

    def __reduce__(self):
        return Reshape, (self.shape,)

    def __call__(self, array):
        return self.of(array)

    cdef of(self, array):
        if cnp.PyArray_Check(array) and cnp.PyArray_SAMESHAPE(<cnp.ndarray>array, self.example):
            return array
        return array.reshape(self.shape)


cdef object unchanged = keep


cdef list each(function, list values):
    if function is unchanged:
        return values
    if type(function) is Reshape:
        return [(<Reshape>function).of(value) for value in values]
    return [function(value) for value in values]


cdef bytes ends_of(list agents, terminated, truncated):
    """A byte for each agent, with the bits of `End`."""
    cdef bytes ends = PyBytes_FromStringAndSize(NULL, len(agents))
    cdef char* out = ends
    cdef Py_ssize_t index
    for index, agent in enumerate(agents):
        out[index] = End.TERMINATED if terminated[agent] else 0
        out[index] |= End.TRUNCATED if truncated[agent] else 0
    return ends


@cython.final
cdef class Match:
    """What the env raises becomes a reply, since it ends only this env."""

    cdef object env, serdes, render_delay, failure
    cdef object unpack_action, pack_obs, pack_reward, shared_info
    cdef list agents
    cdef bint ids_change

    def __init__(self, build_env, serdes, bint ids_change, render_delay):
        self.serdes = serdes
        self.unpack_action = serdes.action.unpack
        self.pack_obs = serdes.obs.pack
        self.pack_reward = serdes.reward.pack
        self.shared_info = serdes.shared_info
        self.ids_change = ids_change
        self.render_delay = render_delay  # None for no rendering
        try:
            self.env = build_env()
        except Exception:
            self.failure = traceback.format_exc()

    def launch(self):
        return self.step((<int>Kind.LAUNCH, None, None, False))[0]

    def step(self, tuple command not None):
        """A driver's step, with the reply as its observation."""
        if self.failure is None:
            try:
                kind, argument, setter, send_state = command
                return self.obey(kind, argument, setter, send_state), 0.0, False, False, None
            except Exception:
                self.failure = traceback.format_exc()
        return (<int>Kind.FAILURE, None, None, None, None, self.failure), 0.0, False, False, None

    def spaces(self):
        observations, actions = self.env.observation_spaces, self.env.action_spaces
        return [
            (
                self.serdes.agent_id.pack(agent),
                self.serdes.obs_space.pack(observations[agent]),
                self.serdes.action_space.pack(actions[agent]),
            )
            for agent in self.env.agents
        ]

    def close(self):
        if self.env is not None:
            self.env.close()

    cdef tuple obey(self, int kind, argument, setter, bint send_state):
        cdef Py_ssize_t index
        cdef list actions
        ids = extra = None
        if setter is not None:
            self.env.shared_info.update(self.serdes.shared_info_setter.unpack(setter[0]))
        if kind == Kind.STEP:
            actions = each(self.unpack_action, argument)
            observations, rewards, terminated, truncated = self.env.step(
                {self.agents[index]: actions[index] for index in range(len(actions))}
            )
            if self.ids_change:
                if len(observations) != len(actions):
                    raise ValueError(
                        f"expected {len(actions)} agents until a reset, found {len(observations)}"
                    )
                ids = self.name_agents(observations)
            extra = (
                each(self.pack_reward, [rewards[agent] for agent in self.agents]),
                ends_of(self.agents, terminated, truncated),
            )
        else:
            if kind == Kind.SET_STATE:
                observations = self.env.set_state(self.serdes.state.unpack(argument))
            else:
                observations = self.env.reset()
            ids = self.name_agents(observations)
            if kind == Kind.LAUNCH:
                extra = self.spaces()
        reply = (
            kind,
            ids,
            each(self.pack_obs, [observations[agent] for agent in self.agents]),
            None if self.shared_info is None else self.shared_info.pack(self.env.shared_info),
            [self.serdes.state.pack(self.env.state)] if send_state else None,
            extra,
        )
        if self.render_delay is not None:
            self.env.render()
            time.sleep(self.render_delay)
        return reply

    cdef list name_agents(self, observations):
        self.agents = list(observations)
        return each(self.serdes.agent_id.pack, self.agents)
