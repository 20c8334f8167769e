"""DeepMind's `dm_env`, the protocol of dm_control and bsuite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.base import Driver, derives_from
from rollout.drivers.protocols import bounds_of, has_gym_methods
from rollout.drivers.resets import refuse_options


def recognise(env: Any) -> Driver | None:
    methods = "reset", "step", "observation_spec", "action_spec"
    if all(callable(getattr(env, name, None)) for name in methods) and not has_gym_methods(env):
        return DmEnvDriver(env)
    return None


class DmEnvDriver(Driver):
    """A last step is a termination if its discount is 0, and else a truncation."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._fixed_spaces = _space(env.observation_spec()), _space(env.action_spec())

    def reset(self, seed: int | None, options: Any) -> Any:
        refuse_options(options)
        seed_global_generators(seed)
        generator = getattr(getattr(self.env, "task", None), "random", None)  # dm_control's
        generator = getattr(self.env, "random_state", generator)  # that of its composer
        if seed is not None and isinstance(generator, np.random.RandomState):
            generator.seed(seed % 2**32)
        return self.env.reset().observation, None

    def set_state(self, state: Any) -> Any:
        return self.env.set_state(state).observation, None

    def step(self, action: Any) -> Any:
        step = self.env.step(action)
        reward = 0.0 if step.reward is None else step.reward
        if step.step_type != 2:  # StepType.LAST
            return step.observation, reward, False, False, None
        goes_on = bool(np.any(step.discount))
        return step.observation, reward, not goes_on, goes_on, None


def _space(spec: Any) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space(part)) for key, part in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple(map(_space, spec))
    if derives_from(spec, "dm_env", "DiscreteArray"):
        return spaces.Discrete(spec.num_values)
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "biuf":
        return spaces.Space()
    low, high = (getattr(spec, name, None) for name in ("minimum", "maximum"))
    if low is None:
        low, high = bounds_of(dtype)
    low, high = (np.full(spec.shape, bound, dtype) for bound in (low, high))
    return spaces.Box(low, high, spec.shape, dtype.type)
