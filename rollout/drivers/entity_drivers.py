"""The drivers of entity-gym envs."""

from collections.abc import Callable, Mapping
from typing import Any

import entity_gym.env as entity_gym
import numpy as np

from rollout._codec import fit
from rollout._data.metrics import merged
from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.base import Driver, HostDriver
from rollout.drivers.entity_batches import Given, buffers_of, given_in, rows_of
from rollout.drivers.entity_packing import EntityPacker
from rollout.drivers.entity_rows import CATEGORICAL, GLOBAL, SELECT, Schema
from rollout.errors import Misfit

MAX_RESETS = 100
_MAKERS = {
    CATEGORICAL: entity_gym.CategoricalAction,
    GLOBAL: entity_gym.GlobalCategoricalAction,
    SELECT: entity_gym.SelectEntityAction,
}


class _EntityBase(Driver):
    def __init__(self, env: Any, lists_flags: bool) -> None:
        super().__init__(env)
        self._lists_flags = lists_flags
        self._obs_space = env.obs_space()
        self._schema = Schema(self._obs_space, env.action_space())
        self._spaces = self._schema.spaces()
        self._packer = EntityPacker(self._schema, _MAKERS)

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self._spaces

    def _info(self, given: Given, metrics: dict[str, Any]) -> dict[str, Any]:
        info: dict[str, Any] = {"given": given} if given and self._lists_flags else {}
        if metrics:
            info["metrics"] = metrics
        return info


class EntityDriver(_EntityBase):
    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        skipped = []
        while (observation := self.env.reset()).done:
            skipped.append(_floats(observation.metrics))
            if len(skipped) == MAX_RESETS:
                raise Misfit(f"expected an episode, found the env done after {MAX_RESETS} resets")
        row, last = self._packer.read(observation), _floats(observation.metrics)
        metrics: dict[str, Any] = last
        if any(skipped):
            metrics = {name: tuple(each) for name, each in merged([*skipped, last]).items()}
        return row, self._info(self._packer.given, metrics)

    def step(self, action: Any) -> Any:
        packer = self._packer
        observation = self.env.act(packer.answer(action))
        row, info = packer.read(observation), None
        if packer.given or observation.metrics:
            info = self._info(packer.given, _floats(observation.metrics))
        return row, observation.reward, observation.done, False, info


class EntityHostDriver(_EntityBase, HostDriver):
    """A `VecEnv` drops final observations, so an episode's last successor is an empty row."""

    def __init__(
        self, env: Any, lists_flags: bool = False, rebuild: Callable[[int], Any] | None = None
    ) -> None:
        super().__init__(env, lists_flags)
        self._rebuild = rebuild
        self.size = len(env)
        nothing = np.zeros(self._schema.global_width, np.float32)
        empty = entity_gym.Observation(done=True, reward=0.0, global_features=nothing)
        self._empty_row = self._packer.read(empty)

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        if seed is not None and self._rebuild is not None:
            old, self.env = self.env, self._rebuild(seed)
            old.close()
        batch = self.env.reset(self._obs_space)
        return rows_of(batch, self._schema, self.size), self._infos(batch, _metrics_of(batch))

    def step(self, action: Any) -> Any:
        batch = self.env.act(buffers_of(action, self._schema), self._obs_space)
        done = fit.cast(batch.done, np.dtype(bool), (self.size,))
        finals: dict[int, Any] = dict.fromkeys(
            np.flatnonzero(done).tolist(), (self._empty_row, None)
        )
        # Metrics are the whole batch's. They go with its first env's outcome, so they count once.
        metrics = _metrics_of(batch)
        if done[0]:
            finals[0], metrics = (self._empty_row, self._info([], metrics)), {}
        rows = rows_of(batch, self._schema, self.size)
        return rows, batch.reward, done, np.zeros_like(done), self._infos(batch, metrics), finals

    def _infos(self, batch: Any, metrics: dict[str, Any]) -> list[dict[str, Any]] | None:
        info = self._info(given_in(batch), metrics)
        return [info] + [{}] * (self.size - 1) if info else None


def _floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()} if metrics else {}


def _metrics_of(batch: Any) -> dict[str, Any]:
    return {
        name: (int(metric.count), float(metric.sum), float(metric.min), float(metric.max))
        for name, metric in batch.metrics.items()
    }
