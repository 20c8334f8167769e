"""The default policy. A row's action is a hash of the seed, its life and its step.

So it depends neither on timing nor on which other rows share the batch.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout import _tree as tree
from rollout._codec.spaces import integer_range, layout_of
from rollout._collect.act import Policy
from rollout._data.batch import Batch
from rollout._pool.pool import Pool
from rollout._tree import Ragged
from rollout.drivers.entity_rows import is_entity_space, random_actions
from rollout.errors import ConfigError
from rollout.runs.hashed_random import derive, draw

Sampler = Callable[[np.ndarray], Any]  # from a key per row to a batch of values

_MASK = "action_mask"
_MOST_ITEMS = 8  # in a sequence, and of a graph's nodes and edges
_MOST_EXTRA_CHARACTERS = 256


def policy_for(observation_space: Any, action_space: Any, seed: int) -> Policy:
    """Uniformly random actions, among those that an "action_mask" allows."""
    if is_entity_space(observation_space):  # whose observations say which actions there are
        fractions = _Samplers(seed).of(spaces.Box(0, 1, (), np.float64))
        return partial(_entity_actions, action_space, fractions)
    sample = _Samplers(seed).of(action_space)
    if isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete):
        fractions = _Samplers(seed).of(spaces.Box(0, 1, action_space.shape, np.float64))
        in_obs = isinstance(observation_space, spaces.Dict) and _MASK in observation_space.spaces
        masks_of = _masks_in_obs if in_obs else _masks_in_infos
        return partial(_legal_actions, action_space, masks_of, sample, fractions)
    return lambda batch: sample(derive(batch.life, batch.step))


def _legal_actions(
    space: Any, masks_of: Callable[[Batch], Any], sample: Sampler, fractions: Sampler, batch: Batch
) -> np.ndarray:
    keys = derive(batch.life, batch.step)
    actions = sample(keys)
    rows, masks = masks_of(batch)
    if not len(rows):
        return actions
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    if masks.shape[1:] != (sizes.sum(),):
        problem = f"expected an {_MASK} of {sizes.sum()} flags for {space}, found {masks[0]!r:.200}"
        raise ConfigError(f"{problem}; set policy.factory")
    draws = fractions(keys[rows]).reshape(len(rows), -1).T
    parts = zip(np.split(masks != 0, sizes.cumsum()[:-1], 1), draws, strict=True)
    picks = np.column_stack([_pick(mask, fraction) for mask, fraction in parts])
    actions[rows] = picks.reshape(len(rows), *space.shape) + space.start
    return actions


def _pick(allowed: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """For each row, the allowed place that lies this far through them; 0 if there is none."""
    counts = allowed.cumsum(1)
    wanted = np.minimum(fractions * counts[:, -1], counts[:, -1] - 1)
    return (counts > wanted[:, None]).argmax(1)


def _masks_in_obs(batch: Batch) -> tuple[Any, Any]:
    parts = [np.reshape(part, (len(batch), -1)) for part in tree.leaves(batch.obs[_MASK])]
    return np.arange(len(batch)), np.hstack(parts)


def _masks_in_infos(batch: Batch) -> tuple[Any, Any]:
    """The rows that have a mask, and those masks, flat."""
    if not (hasattr(batch, "infos") and any(batch.infos.blobs)):
        return (), None
    found = batch.infos.values(_MASK, None)
    rows = [row for row, mask in enumerate(found) if mask is not None]
    return rows, tree.column([_flat(found[row]) for row in rows])


def _flat(mask: Any) -> np.ndarray:
    """Gymnasium has a tuple of masks for a MultiDiscrete, where others have them in one array."""
    return np.concatenate(mask, None) if isinstance(mask, tuple) else np.ravel(mask)


def _entity_actions(space: Any, fractions: Sampler, batch: Batch) -> Any:
    keys = derive(batch.life, batch.step)
    return random_actions(batch.obs, space, lambda rows, at: fractions(derive(keys[rows], at)))


class PoliciesByRole(Mapping[str, Policy]):
    """`policy_for` each role. It follows the pool, since a role may first appear in mid-run."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self._pool = pool
        self._seed = seed
        self._policies: dict[str, Policy] = {}

    def __getitem__(self, role: str) -> Policy:
        if role not in self._policies:
            pair = self._pool.observation_space[role], self._pool.action_space[role]
            self._policies[role] = policy_for(*pair, self._seed)
        return self._policies[role]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pool.action_space)

    def __len__(self) -> int:
        return len(self._pool.action_space)


class _Samplers:
    """Builds a sampler per part of a space, each with a salt of its own."""

    def __init__(self, seed: int) -> None:
        self._salts = np.random.PCG64(seed)

    def of(self, space: Any) -> Sampler:
        match space:
            case spaces.Box():
                return self._box(space)
            case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
                return self._integers(*integer_range(space), space.shape, space.dtype)
            case spaces.Dict():
                fields = {key: self.of(part) for key, part in space.spaces.items()}
                return lambda keys: {key: sample(keys) for key, sample in fields.items()}
            case spaces.Tuple():
                parts = [self.of(part) for part in space.spaces]
                return lambda keys: tuple(sample(keys) for sample in parts)
            case spaces.Sequence():
                lengths, item = self._integers(0, _MOST_ITEMS), self.of(space.feature_space)
                return lambda keys: _ragged(item, keys, lengths(keys))
            case spaces.Graph():
                return self._graph(space)
            case spaces.Text():
                return self._text(space)
            case spaces.OneOf():
                return self._one_of(space)
            case spaces.Space() if type(space).sample is not spaces.Space.sample:
                seeds, own = self._integers(0, 2**32 - 1), copy.deepcopy(space)
                return lambda keys: tree.objects(_sample(own, s) for s in seeds(keys).tolist())
        raise ConfigError(f"there are no random actions for {space!r}; set policy.factory")

    def _integers(self, low: Any, high: Any, shape: Any = (), dtype: Any = np.int64) -> Sampler:
        return self._draws(np.int64, low, high, shape, dtype)

    def _draws(self, wide: Any, low: Any, high: Any, shape: Any, dtype: Any) -> Sampler:
        low, high = (np.broadcast_to(b, shape).astype(wide, order="C") for b in (low, high))
        sample = partial(draw, self._salts.random_raw(), low, high)
        return sample if dtype == wide else lambda keys: sample(keys).astype(dtype)

    def _box(self, space: spaces.Box) -> Sampler:
        if np.issubdtype(space.dtype, np.floating):
            return self._draws(np.float64, space.low, space.high, space.shape, space.dtype)
        # An integer Box keeps an infinite bound as its type's extreme, which no env expects.
        low, high = space.low.astype(object), space.high.astype(object)
        near_low = np.maximum(low, np.where(space.bounded_above, high, 0) - _MOST_ITEMS)
        near_high = np.minimum(high, np.where(space.bounded_below, low, 0) + _MOST_ITEMS)
        low = np.where(space.bounded_below, low, near_low).astype(space.dtype)
        high = np.where(space.bounded_above, high, near_high).astype(space.dtype)
        return self._integers(low, high, space.shape, space.dtype)

    def _graph(self, space: spaces.Graph) -> Sampler:
        sizes, node = self._integers([1, 0], _MOST_ITEMS, (2,)), self.of(space.node_space)
        if space.edge_space is None:
            return lambda keys: {"nodes": _ragged(node, keys, sizes(keys)[:, 0])}
        edge, link = self.of(space.edge_space), self._integers(0, 2**31 - 1, (2,), np.int32)

        def sample(keys: np.ndarray) -> dict[str, Ragged]:
            nodes, edges = sizes(keys).T
            links = _ragged(link, keys, edges)
            links.values %= np.repeat(nodes, edges)[:, None]
            parts = {"nodes": _ragged(node, keys, nodes), "edges": _ragged(edge, keys, edges)}
            return parts | {"edge_links": links}

        return sample

    def _text(self, space: spaces.Text) -> Sampler:
        codes = np.array(sorted(set(map(ord, space.character_set)) - {0}), np.uint32)
        most = min(space.max_length, space.min_length + _MOST_EXTRA_CHARACTERS)
        width = max(most, 1)
        lengths = self._integers(space.min_length, most, (1,))
        picks = self._integers(0, len(codes) - 1, (width,))

        def sample(keys: np.ndarray) -> np.ndarray:
            padded = codes[picks(keys)] * (np.arange(width) < lengths(keys))
            return padded.view(f"U{width}")[:, 0].astype(object)

        return sample

    def _one_of(self, space: spaces.OneOf) -> Sampler:
        choices = self._integers(0, len(space.spaces) - 1)
        options = [(self.of(option), layout_of(option)) for option in space.spaces]

        def sample(keys: np.ndarray) -> np.ndarray:
            chosen, actions = choices(keys), np.empty(len(keys), object)
            for index, (option, layout) in enumerate(options):
                rows = np.flatnonzero(chosen == index)
                values = layout.unstack(option(keys[rows]), len(rows))
                actions[rows] = tree.objects((np.int64(index), value) for value in values)
            return actions

        return sample


def _ragged(item: Sampler, keys: np.ndarray, lengths: np.ndarray) -> Ragged:
    ragged = Ragged.from_lengths(None, lengths)
    places = np.arange(ragged.offsets[-1]) - np.repeat(ragged.offsets[:-1], lengths)
    ragged.values = item(derive(np.repeat(keys, lengths), places))
    return ragged


def _sample(space: spaces.Space, seed: int) -> Any:
    space.seed(seed)
    return space.sample()
