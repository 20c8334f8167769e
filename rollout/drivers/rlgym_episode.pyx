"""The part of the RLGym driver that runs on every step."""

cimport cython


cdef bint anybody(flags) except -1:
    for flag in flags.values():
        if flag:
            return True
    return False


@cython.final
cdef class Episode:
    """An agent that is done has no more rows, but the env goes on getting its last action."""

    cdef readonly object observations  # the latest, also of the agents that are done
    cdef object env
    cdef dict done  # their last actions

    def __init__(self, env):
        self.env = env

    def __reduce__(self):
        return Episode, (self.env,), (self.observations, self.done)

    def __setstate__(self, state):
        self.observations, self.done = state

    def begin(self, observations):
        if not hasattr(observations, "items"):
            raise TypeError(f"expected a dict of observations by agent, found {type(observations)}")
        self.observations, self.done = observations, {}
        return observations, None

    def step(self, dict actions not None):
        if self.done:
            known = self.done | actions
            actions = {agent: known[agent] for agent in self.observations if agent in known}
        observations, rewards, terminated, truncated = self.env.step(actions.copy())
        self.observations = observations
        if self.done:
            observations = {a: value for a, value in observations.items() if a not in self.done}
        if anybody(terminated) or anybody(truncated):
            for agent, action in actions.items():
                if terminated.get(agent) or truncated.get(agent):
                    self.done[agent] = action
        return observations, rewards, terminated, truncated, None
