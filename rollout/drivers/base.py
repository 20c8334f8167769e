"""The four shapes of env that a worker can step. A factory may return a driver of its own."""

from contextlib import suppress
from inspect import signature
from typing import Any

from rollout.drivers import rendering
from rollout.drivers.attributes import get_attr, has_attr


class Driver:
    """An env with one agent. `reset` and `step` return what Gymnasium's do.

    Define `spaces`, `reset` and `step`. What they return is copied before the next call, so they
    may reuse their buffers. `probe`, `apply` and `get_attr` see `env`, which is kept as `self.env`.
    """

    #: Whether a reward that is no number travels as an object, instead of being an error.
    object_rewards = False
    #: Whether a reward of several numbers is a vector, instead of an error or an object.
    vector_rewards = True
    #: What the caller keeps rewards in. A finite one that is too large for it is an error.
    reward_dtype = "float64"
    #: The pool's setting, there before the first reset.
    autoreset = True
    #: Whether the env may share a worker although nobody has checked that it keeps to itself.
    shares_unchecked = True
    _fixed_spaces: Any = None  # those of every row, where they are not the env's attributes

    def __init__(self, env: Any) -> None:
        self.env = env  # what `probe`, `apply` and `get_attr` see

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        """One row's observation and action space. Asked once per life, so return the same objects.

        Data of anything but a standard Gymnasium space travels as Python objects.
        """
        return self._fixed_spaces or (self.env.observation_space, self.env.action_space)

    def reset(self, seed: int | None, options: Any) -> Any:
        """Start an episode. `seed` is None, except at first and where `Pool.reset` gets one."""
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        """Return the observation, reward, terminated, truncated and info."""
        return self.env.step(action)

    def set_state(self, state: Any) -> Any:
        """Start an episode from `state`, and return what `reset` does."""
        # An inner env's method would bypass the wrappers: their time limit, their observations.
        return self.env.set_state(state)

    def check_set_state(self) -> None:
        """Asked first, since an error in `set_state` itself is a failure of the env."""
        if not type(self).set_state.__module__.startswith("rollout."):
            return  # a user's driver has its own way
        wrapper = type(self.env).__name__
        if not hasattr(self.env, "set_state"):
            raise AttributeError(f"expected a set_state(state) on the outermost {wrapper}")
        with suppress(ValueError):  # a compiled method may have no signature
            signature(self.env.set_state).bind("state")  # MuJoCo's takes two arrays

    def state_space(self) -> Any:
        """That of `global_state`. Asked once, before the first reset, if the pool wants it."""
        if not (has_attr(self.env, "state_space") and has_attr(self.env, "state")):
            raise TypeError(
                "with global_state=True, expected an env with state() and a state_space, "
                f"found {self.env}"
            )
        return get_attr(self.env, "state_space")

    def global_state(self) -> Any:
        """The state for a central critic. By default the env's `state()`."""
        return get_attr(self.env, "state")()

    def render(self) -> Any:
        """One frame, for `Pool.render`."""
        return rendering.render(self.env)

    def close(self) -> None:
        """Called once, when the pool is done with the env."""
        if hasattr(self.env, "close"):
            self.env.close()


class AgentsDriver(Driver):
    """An env with several agents. `reset` and `step` return dicts by agent, as PettingZoo's do.

    `step` must give an observation, a reward and both flags for every agent that acted; infos may
    be None. Any other agent with an observation joins. The episode ends when no agent is left.
    `spaces` is first asked after a reset.
    """


class TurnsDriver(Driver):
    """An env whose agents need not all act in each step. Its dicts may leave out any agent.

    `reset`, `set_state` and `step` all return (observations, rewards, terminated, truncated,
    infos). Agents with an observation and no flag act next, and all others that live wait. A life
    starts when the rewards or the observations first name it, and ends with a flag. If nobody is
    to act, `step({})` follows at once. The episode ends when no agent is left.

    Name all players at the reset, so that their slots and roles are known. An agent that ends
    without an observation has its previous one as `next_obs`, and only a new one brings it back.
    """


class HostDriver(Driver):
    """A batch of `size` envs with one agent each, which resets its own envs.

    `reset` returns (observations, infos), and `step` returns (observations, rewards, terminated,
    truncated, infos, finals): batches, but for `infos`, a list of dicts or None.

    If the host resets in the same step, `finals` maps each env that ended to its last
    (observation, info). If it resets on the next step, `finals` is None, and that step is
    no transition.
    """

    size: int
    #: While this is set, an episode's end is delivered only once the next step has not raised.
    unsure_of_resets = False

    def state_space(self) -> Any:
        raise TypeError("a hosted vector env has no global state, found global_state=True")


def derives_from(env: Any, package: str, name: str) -> bool:
    """Whether `env` is an instance of that package's class, without importing the package."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(env).__mro__
    )
