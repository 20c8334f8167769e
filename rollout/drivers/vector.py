"""Whole vector envs: those of Gymnasium, the old gym, Stable-Baselines3 and EnvPool."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rollout import _tree as tree
from rollout._codec import fit
from rollout.drivers import rendering
from rollout.drivers.attributes import layers
from rollout.drivers.autoreset import NextStepCheck
from rollout.drivers.base import Driver, HostDriver, derives_from
from rollout.drivers.gymnasium import GymApi, split_done
from rollout.drivers.monitors import hosted_monitors
from rollout.drivers.protocols import from_gym
from rollout.errors import Misfit

_SEED_LIMIT = 2**31  # the Atari emulator takes signed 32-bit seeds
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")

Infos = list[dict[str, Any]]


def recognise(env: Any) -> Driver | None:
    if derives_from(env, "stable_baselines3", "VecEnv"):
        return VecEnvDriver(env)
    looks_batched = hasattr(env, "num_envs") and hasattr(env, "single_observation_space")
    if isinstance(env, VectorEnv) or (looks_batched and not isinstance(env, gymnasium.Env)):
        return VectorDriver(env)
    return None


class VectorDriver(HostDriver):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.size = env.num_envs
        observed, acted = self._fixed_spaces = tuple(map(from_gym, self._declared_spaces()))
        self._mode = self._declared_mode()  # None until an episode's end has shown it
        self._check = None if self._mode else NextStepCheck(observed, self.size)
        self._takes_rows = self._actions_by_env() and acted.shape is None
        self._api = GymApi(env, observed)
        if (pool := _envpool_in(env)) is not None:
            batch_size = pool.config["batch_size"] or self.size
        else:
            batch_size = getattr(getattr(env, "unwrapped", env), "batch_size", self.size)
        if batch_size != self.size:
            raise ValueError(
                f"a hosted vector env must step all its {self.size} envs at once, "
                f"found batch_size={batch_size}"
            )
        if self._mode is AutoresetMode.DISABLED:
            raise ValueError("a hosted vector env must reset itself, found AutoresetMode.DISABLED")

    def reset(self, seed: int | None, options: Any) -> Any:
        if seed is not None and seed < _SEED_LIMIT:
            seed = min(seed, _SEED_LIMIT - self.size)  # its envs get seed, seed + 1, ...
        if options and "reset_mask" in options:
            raise ValueError("a hosted vector env resets all its envs at once, found a reset_mask")
        if seed is not None and _envpool_in(self.env) is not None:
            self.env, seed = _reseeded(self.env, seed % (_SEED_LIMIT - self.size + 1)), None
            self._api = GymApi(self.env, self._fixed_spaces[0])
        observations, infos = self._reset(seed, options)
        if self._check:
            self._check.reset(observations)
        return observations, _by_env(infos, self.size)

    def step(self, action: Any) -> Any:
        if self._takes_rows:
            action = [tree.take(action, env) for env in range(self.size)]
        observations, rewards, *ends, batched = self.env.step(action)
        infos = _by_env(batched, self.size)
        terminated, truncated = ends if len(ends) != 1 else _split_dones(ends[0], infos)
        if self._mode is AutoresetMode.NEXT_STEP:
            return observations, rewards, terminated, truncated, infos, None
        ended = np.logical_or(fit.as_array(terminated), fit.as_array(truncated))
        envs = np.flatnonzero(ended).tolist()
        if self._check and infos and any(_final_key(infos[env]) for env in envs):
            self._mode, self._check = AutoresetMode.SAME_STEP, None
        if self._check:
            self._check.step(observations, rewards, ended)
            self.unsure_of_resets = not self._check.confirmed
            return observations, rewards, terminated, truncated, infos, None
        finals = {env: self._take_final(infos or [{}] * self.size, env) for env in envs}
        for info in infos or ():
            for key in (*_FINAL_KEYS, "final_info"):
                info.pop(key, None)
        return observations, rewards, terminated, truncated, infos, finals

    def _take_final(self, infos: Infos, env: int) -> tuple[Any, Any]:
        """The last observation and info. What stays in `infos` is of the next episode."""
        info = infos[env]
        if (key := _final_key(info)) is None:
            raise Misfit(
                f"expected a final_obs for the host's env {env}, which ended, "
                "since its autoreset is in the same step"
            )
        if key == "final_obs" or "final_info" in info:
            final_info = info.get("final_info")
            if "episode" in info and self._has_only_outer_monitor:  # it reports beside the next one
                final_info = {**(final_info or {}), "episode": info.pop("episode")}
            return info[key], final_info
        infos[env] = self._reset_info(env)  # the older keys are added to the last step's info
        return info.pop(key), info

    @cached_property
    def _has_only_outer_monitor(self) -> bool:
        outer = (
            derives_from(layer, package, "RecordEpisodeStatistics")
            for layer in layers(self.env)
            for package in ("gymnasium", "gym")
        )
        return any(outer) and not any(hosted_monitors(self))

    def _declared_spaces(self) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def _declared_mode(self) -> AutoresetMode | None:
        if (mode := rendering.metadata(self.env).get("autoreset_mode")) is not None:
            return AutoresetMode(mode)
        of_gym = any(derives_from(layer, "gym", "VectorEnv") for layer in layers(self.env))
        return AutoresetMode.SAME_STEP if of_gym else None

    def _actions_by_env(self) -> bool:
        """As in gym 0.21, whose batch of actions is a tuple of each env's."""
        batched: Any = getattr(self.env, "action_space", None)
        return derives_from(batched, "gym", "Tuple") and batched[0] is self.env.single_action_space

    def _reset(self, seed: int | None, options: Any) -> Any:
        return self._api.any_reset(seed=seed, options=options)

    def _reset_info(self, env: int) -> dict[str, Any]:
        return {}


class VecEnvDriver(VectorDriver):
    """A `VecEnv` of Stable-Baselines3."""

    def _declared_spaces(self) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def _declared_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def _actions_by_env(self) -> bool:
        return True

    def _reset(self, seed: int | None, options: Any) -> Any:
        if seed is not None:
            self.env.seed(seed)
        if options:
            self.env.set_options(options)
        return self.env.reset(), [self._reset_info(env) for env in range(self.size)]

    def _reset_info(self, env: int) -> dict[str, Any]:
        infos = getattr(self.env.unwrapped, "reset_infos", None)  # a wrapper's own stay empty
        return dict(infos[env] or ()) if infos else {}


def _final_key(info: dict[str, Any]) -> str | None:
    return next((key for key in _FINAL_KEYS if info.get(key) is not None), None)


def _split_dones(dones: Any, infos: Infos | None) -> tuple[np.ndarray, np.ndarray]:
    terminated = np.array(fit.as_array(dones), bool)
    truncated = np.zeros_like(terminated)
    for env in np.flatnonzero(terminated).tolist():
        info = infos[env] if infos else {}
        terminated[env], truncated[env] = split_done(True, info.get("final_info") or info)
    return terminated, truncated


def _by_env(infos: Any, size: int) -> Infos | None:
    """A dict of our own for each env."""
    if infos is None or isinstance(infos, Mapping):
        return _split(infos, size) if infos else None
    listed = isinstance(infos, list | tuple | np.ndarray) and len(infos) in (0, size)
    if not listed or not all(info is None or isinstance(info, Mapping) for info in infos):
        raise Misfit(
            f"expected infos as a dict of arrays or a list of {size} dicts, "
            f"found {fit.describe(infos)}"
        )
    return [dict(info or ()) for info in infos] or None


def _split(batched: Mapping[str, Any], size: int) -> Infos:
    """One dict per env, from arrays that have a `_key` mask where only some envs have the key."""
    infos: Infos = [{} for _ in range(size)]
    for key, values in batched.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in batched:
            continue
        if isinstance(values, dict):
            values = _split(values, size)
        elif not _has_rows(values, size):
            values = [values] * size
        mask = batched.get(f"_{key}")
        for env in range(size) if mask is None else np.flatnonzero(mask).tolist():
            infos[env][key] = values[env]
    return infos


def _has_rows(values: Any, size: int) -> bool:
    if isinstance(values, list):
        return len(values) == size
    return getattr(values, "shape", ())[:1] == (size,)


def _envpool_in(env: Any) -> Any:
    """The EnvPool that `env` is or wraps, or None."""
    if derives_from(env, "envpool", "EnvPoolMixin"):
        return env
    link = _link(env)
    return _envpool_in(getattr(env, link)) if link else None


def _reseeded(env: Any, seed: int) -> Any:
    """`env`, around a new EnvPool of the same settings, which takes a seed only when built."""
    if link := _link(env):
        setattr(env, link, _reseeded(getattr(env, link), seed))
        return env
    spec = type(env.spec)(env.spec.config._replace(seed=seed, env_seed=[]))
    fresh = type(env)(spec)
    vars(fresh).update(vars(env), spec=spec)  # such as how to render
    env.close()
    return fresh


def _link(env: Any) -> str | None:
    """Where a wrapper of Gymnasium or Stable-Baselines3 keeps what it wraps."""
    return next((name for name in ("env", "venv") if name in getattr(env, "__dict__", ())), None)
