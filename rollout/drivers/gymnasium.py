"""Gymnasium envs, alone or as a whole vector env."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rollout.drivers.base import Driver, HostDriver
from rollout.errors import Misfit

_SEED_LIMIT = 2**31  # the Atari emulator takes signed 32-bit seeds


def recognise(env: Any) -> Driver | None:
    if isinstance(env, VectorEnv):
        return VectorDriver(env)
    if all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
        return GymnasiumDriver(env)
    return None


class GymnasiumDriver(Driver):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.step = env.step  # type: ignore[method-assign]  # saves a Python call on every step


class VectorDriver(HostDriver):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.size = env.num_envs
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if getattr(env.unwrapped, "batch_size", self.size) != self.size:
            raise ValueError(
                f"a hosted vector env must step all its {self.size} envs at once, "
                f"found batch_size={env.unwrapped.batch_size}"
            )
        if self._mode is AutoresetMode.DISABLED:
            raise ValueError("a hosted vector env must reset itself, found AutoresetMode.DISABLED")

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def reset(self, seed: int | None, options: Any) -> Any:
        if seed is not None and seed < _SEED_LIMIT:
            seed = min(seed, _SEED_LIMIT - self.size)  # its envs get seed, seed + 1, ...
        if options and "reset_mask" in options:
            raise ValueError("a hosted vector env resets all its envs at once, found a reset_mask")
        observations, infos = self.env.reset(seed=seed, options=options)
        return observations, _split(infos, self.size) if infos else None

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, batched = self.env.step(action)
        infos = _split(batched, self.size) if batched else None
        finals = None
        if self._mode is AutoresetMode.SAME_STEP:
            finals = {}
            for env in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
                if not infos or "final_obs" not in infos[env]:
                    raise Misfit(f"expected a final_obs for the host's env {env}, which ended")
                finals[env] = infos[env]["final_obs"], infos[env].get("final_info")
            for info in infos or ():
                info.pop("final_obs", None)
                info.pop("final_info", None)
        return observations, rewards, terminated, truncated, infos, finals


def _split(batched: dict[str, Any], size: int) -> list[dict[str, Any]]:
    """One dict per env, from arrays that have a `_key` mask where only some envs have the key."""
    infos: list[dict[str, Any]] = [{} for _ in range(size)]
    for key, values in batched.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in batched:
            continue
        if isinstance(values, dict):
            values = _split(values, size)
        elif not isinstance(values, np.ndarray | list) or np.shape(values)[:1] != (size,):
            values = [values] * size
        mask = batched.get(f"_{key}")
        for env in range(size) if mask is None else np.flatnonzero(mask).tolist():
            infos[env][key] = values[env]
    return infos
