"""Between entity-gym's batches (`VecObs`, `RaggedBuffer`) and batches of our rows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from entity_gym.env import VecCategoricalActionMask, VecSelectEntityActionMask
from ragged_buffer import RaggedBufferBool, RaggedBufferF32, RaggedBufferI64

from rollout._tree import Ragged
from rollout.drivers.entity_rows import GLOBAL, SELECT, Schema
from rollout.errors import Misfit

GLOBAL_ENTITY = "__global__"
Given = Collection[tuple[str, str]]  # ("visible", entity type) and ("mask", action)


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
        offers[name] = {"actors": actors, "actees": actees, "mask": mask}
    whole = features[GLOBAL_ENTITY].as_array() if schema.global_width else np.empty((size, 0))
    return {"global": whole, "entities": entities, "visible": visible, "actions": offers}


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
