"""entity-gym envs, alone or as a whole `VecEnv`. docs/entities.md describes their rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rollout import fit
from rollout._scene import Scene
from rollout.drivers.base import Driver, HostDriver, derives_from
from rollout.drivers.entity_rows import CATEGORICAL, GLOBAL, Schema, is_entity_space, random_actions
from rollout.drivers.protocols import seed_global_generators
from rollout.errors import Misfit

__all__ = ["EntityDriver", "EntityHostDriver", "is_entity_space", "random_actions"]

MAX_RESETS = 100


def recognise(env: Any) -> "EntityDriver | EntityHostDriver | None":
    if derives_from(env, "entity_gym", "Environment"):
        return EntityDriver(env)
    if derives_from(env, "entity_gym", "VecEnv"):
        return EntityHostDriver(env)
    return None


def listing_flags(create: Callable[..., Any], *args: Any) -> Driver:
    """Build an entity env whose `info["given"]` lists the masks that it gave itself.

    Rows have every mask, but entity-gym's batches have only those.
    """
    env = create(*args)
    driver = recognise(env)
    if driver is None:
        raise TypeError(f"expected an entity-gym Environment or VecEnv, found {type(env)}")
    driver.lists_flags = True
    return driver


class _EntityBase(Driver):
    lists_flags = False

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._obs_space = env.obs_space()
        self._schema = Schema(self._obs_space, env.action_space())
        self._spaces = self._schema.spaces()

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self._spaces

    def _given(self, visible: Iterable[str], offers: Mapping[str, Any]) -> dict[str, Any]:
        if not self.lists_flags:
            return {}
        given = [("visible", name) for name in visible] if visible else []
        for name, offer in offers.items():
            if getattr(offer, "mask", None) is not None:
                given.append(("mask", name))
        return {"given": given} if given else {}


class EntityDriver(_EntityBase):
    def __init__(self, env: Any) -> None:
        from entity_gym.env import CategoricalAction, GlobalCategoricalAction, SelectEntityAction

        super().__init__(env)
        self._categorical, self._global = CategoricalAction, GlobalCategoricalAction
        self._select = SelectEntityAction
        self._scene = Scene(self._schema)

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        skipped = []
        while (observation := self.env.reset()).done:
            skipped.append(observation.metrics)
            if len(skipped) == MAX_RESETS:
                raise Misfit(f"expected an episode, found the env done after {MAX_RESETS} resets")
        row, info = self._show(observation)
        if any(skipped):
            info["metrics"] = _merged([*skipped, observation.metrics])
        return row, info

    def step(self, action: Any) -> Any:
        observation = self.env.act(self._decode(action))
        row, info = self._show(observation)
        return row, observation.reward, observation.done, False, info

    def _show(self, observation: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        info = self._given(observation.visible, observation.actions)
        if observation.metrics:
            info["metrics"] = {name: float(value) for name, value in observation.metrics.items()}
        return self._scene.read(observation), info

    def _decode(self, action: Mapping[str, Any]) -> dict[str, Any]:
        """Actions as the env takes them: by entity id, and only those that it offered."""
        schema, decoded = self._schema, {}
        for name, choices in action.items():
            kind, offer = schema.kinds[name], self._scene.offers.get(name)
            if kind == GLOBAL:
                if offer:
                    decoded[name] = self._global(int(choices), schema.labels[name][choices])
                continue
            actors, actees = offer or ((), ())
            if len(choices) != len(actors):
                problem = (
                    f"expected a choice for each of {len(actors)} actors, found {len(choices)}"
                )
                raise Misfit(problem).within(f"actions[{name!r}]")
            if not offer:
                continue
            if kind == CATEGORICAL:
                decoded[name] = self._categorical(actors, choices, schema.labels[name])
                continue
            try:
                decoded[name] = self._select(actors, [actees[at] for at in choices.tolist()])
            except IndexError:
                problem = f"expected an index into {len(actees)} actees, found {choices.max()}"
                raise Misfit(problem).within(f"actions[{name!r}]") from None
        return decoded


class EntityHostDriver(_EntityBase, HostDriver):
    """A `VecEnv` drops final observations, so an episode's last successor is an empty row."""

    def __init__(self, env: Any) -> None:
        from entity_gym.env import Observation

        from rollout.drivers import entity_batches  # needs ragged_buffer

        super().__init__(env)
        self.size = len(env)
        self._batches = entity_batches
        nothing = np.zeros(self._schema.global_width, np.float32)
        empty = Observation(done=True, reward=0.0, global_features=nothing)
        self._empty_row = Scene(self._schema).read(empty)

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        batch = self.env.reset(self._obs_space)
        info = self._given(batch.visible, batch.action_masks) | _metrics_of(batch)
        return self._batches.rows_of(batch, self._schema, self.size), self._for_first_env(info)

    def step(self, action: Any) -> Any:
        batch = self.env.act(self._batches.buffers_of(action, self._schema), self._obs_space)
        done = fit.cast(batch.done, np.dtype(bool), (self.size,))
        finals: dict[int, Any] = dict.fromkeys(
            np.flatnonzero(done).tolist(), (self._empty_row, None)
        )
        info = self._given(batch.visible, batch.action_masks)
        # Metrics are the whole batch's. They go with its first env's outcome, so they count once.
        if done[0]:
            finals[0] = self._empty_row, _metrics_of(batch)
        else:
            info |= _metrics_of(batch)
        rows = self._batches.rows_of(batch, self._schema, self.size)
        return rows, batch.reward, done, np.zeros_like(done), self._for_first_env(info), finals

    def _for_first_env(self, info: dict[str, Any]) -> list[dict[str, Any]] | None:
        return [info] + [{}] * (self.size - 1) if info else None


def _metrics_of(batch: Any) -> dict[str, Any]:
    metrics = {
        name: (int(metric.count), float(metric.sum), float(metric.min), float(metric.max))
        for name, metric in batch.metrics.items()
    }
    return {"metrics": metrics} if metrics else {}


def _merged(reports: list[Mapping[str, float]]) -> dict[str, tuple[int, float, float, float]]:
    values: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.items():
            values.setdefault(name, []).append(float(value))
    return {name: (len(each), sum(each), min(each), max(each)) for name, each in values.items()}
