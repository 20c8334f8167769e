"""The drivers of entity-gym envs, and the conversions between its batches and our rows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import entity_gym.env as entity_gym
import numpy as np
from entity_gym.env import VecCategoricalActionMask, VecSelectEntityActionMask
from ragged_buffer import RaggedBufferBool, RaggedBufferF32, RaggedBufferI64

from rollout._codec import fit
from rollout._data.metrics import merged
from rollout._protocol.seeds import seed_global_generators
from rollout._tree import Ragged
from rollout.drivers.base import Driver, HostDriver
from rollout.drivers.entity_packing import EntityPacker
from rollout.drivers.entity_rows import CATEGORICAL, GLOBAL, SELECT, Schema, row
from rollout.drivers.resets import refuse_options
from rollout.errors import Misfit

GLOBAL_ENTITY = "__global__"
Given = Collection[tuple[str, str]]  # ("visible", entity type) and ("mask", action)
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
        self._fixed_spaces = self._schema.spaces()
        self._packer = EntityPacker(self._schema, _MAKERS)

    def _info(self, given: Given, metrics: dict[str, Any]) -> dict[str, Any]:
        info: dict[str, Any] = {"given": given} if given and self._lists_flags else {}
        if metrics:
            info["metrics"] = metrics
        return info


class EntityDriver(_EntityBase):
    def reset(self, seed: int | None, options: Any) -> Any:
        refuse_options(options)
        seed_global_generators(seed)
        skipped = []
        while (observation := self.env.reset()).done:
            skipped.append(_floats(observation.metrics))
            if len(skipped) == MAX_RESETS:
                raise Misfit(f"expected an episode, found the env done after {MAX_RESETS} resets")
        first, last = self._packer.read(observation), _floats(observation.metrics)
        metrics: dict[str, Any] = last
        if any(skipped):
            metrics = {name: tuple(each) for name, each in merged([*skipped, last]).items()}
        return first, self._info(self._packer.given, metrics)

    def step(self, action: Any) -> Any:
        packer = self._packer
        observation = self.env.act(packer.answer(action))
        packed, info = packer.read(observation), None
        if packer.given or observation.metrics:
            info = self._info(packer.given, _floats(observation.metrics))
        return packed, observation.reward, observation.done, False, info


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
        refuse_options(options)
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


def rows_of(batch: Any, schema: Schema, size: int) -> dict[str, Any]:
    """A `VecObs` of `size` envs, as rows."""
    features, none = batch.features, np.zeros(size, np.int64)
    entities = {
        name: _ragged(features[name], (width,))
        if name in features
        else Ragged.from_lengths(np.empty((0, width), np.float32), none)
        for name, width in schema.widths.items()
    }
    visible = {
        name: _flags(batch.visible.get(name), ragged.lengths, (), f"visible[{name!r}]")
        for name, ragged in entities.items()
    }
    nobody = Ragged.from_lengths(np.empty(0, np.int64), none)
    offers = {}
    for name, kind in schema.kinds.items():
        offer = batch.action_masks.get(name)
        actors = nobody if offer is None else _ragged(offer.actors)
        actees = _ragged(offer.actees) if offer is not None and kind == SELECT else nobody
        lengths = actors.lengths * actees.lengths if kind == SELECT else actors.lengths
        given = getattr(offer, "mask", None)
        mask = _flags(given, lengths, schema.mask_shape(name), f"action_masks[{name!r}].mask")
        offers[name] = actors, actees, mask
    whole = features[GLOBAL_ENTITY].as_array() if schema.global_width else np.empty((size, 0))
    return row(whole, entities, visible, offers)


def buffers_of(actions: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """A batch of our actions, as `VecEnv.act` takes them. Rust envs rely on the order."""
    return {
        name: RaggedBufferI64.from_array(actions[name].reshape(-1, 1, 1))
        if kind == GLOBAL
        else _buffer(RaggedBufferI64, actions[name])
        for name, kind in schema.kinds.items()
    }


def given_in(batch: Any) -> Given:
    """The flags that a `VecObs` has."""
    offers = batch.action_masks.items()
    masks = [("mask", name) for name, offer in offers if getattr(offer, "mask", None) is not None]
    return [("visible", name) for name in batch.visible] + masks


def parts_of(rows: Mapping[str, Any], schema: Schema, given: Given) -> tuple[Any, Any, Any]:
    """The features, visibility and action masks of a `VecObs`, with only the `given` flags."""
    features = {name: _buffer(RaggedBufferF32, part) for name, part in rows["entities"].items()}
    if schema.has_global:
        features[GLOBAL_ENTITY] = RaggedBufferF32.from_array(rows["global"][:, None])
    visible = {
        name: _buffer(RaggedBufferBool, part)
        for name, part in rows["visible"].items()
        if ("visible", name) in given
    }
    masks = {}
    for name, offer in rows["actions"].items():
        actors = _buffer(RaggedBufferI64, offer["actors"])
        if schema.kinds[name] == SELECT:
            actees = _buffer(RaggedBufferI64, offer["actees"])
            masks[name] = VecSelectEntityActionMask(actors, actees)
        else:
            mask = _buffer(RaggedBufferBool, offer["mask"]) if ("mask", name) in given else None
            masks[name] = VecCategoricalActionMask(actors, mask)
    return features, visible, masks


def _ragged(buffer: Any, shape: tuple[int, ...] = ()) -> Ragged:
    """A `RaggedBuffer` whose items have this shape. It stores a single number as shape (1,)."""
    values = buffer.as_array()
    return Ragged.from_lengths(values if shape else values.reshape(-1), buffer.size1())


def _buffer(kind: Any, ragged: Ragged) -> Any:
    values, offsets = ragged.values, ragged.offsets
    lengths = offsets[1:] - offsets[:-1]  # a quarter of the time of np.diff
    return kind.from_flattened(values if values.ndim > 1 else values[:, None], lengths)


def _flags(buffer: Any, lengths: np.ndarray, shape: tuple[int, ...], where: str) -> Ragged:
    """The flags in `buffer`, and true for each env that gave none."""
    flags = Ragged.from_lengths(np.ones((lengths.sum(), *shape), bool), lengths)
    if buffer is not None and buffer.items():
        given = _ragged(buffer, shape)
        found = given.lengths
        if len(found) != len(lengths) or ((found != lengths) & (found > 0)).any():
            raise Misfit(f"expected lengths {lengths}, found {found}").within(where)
        flags.values[np.repeat(found > 0, lengths)] = given.values
    return flags


def _floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()} if metrics else {}


def _metrics_of(batch: Any) -> dict[str, Any]:
    return {
        name: (int(metric.count), float(metric.sum), float(metric.min), float(metric.max))
        for name, metric in batch.metrics.items()
    }
