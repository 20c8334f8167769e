"""`Normalizer`: running statistics for the continuous leaves of an observation space."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from gymnasium import spaces

from rollout._codec import fit
from rollout._data.batch import Batch
from rollout._data.moments import Moments, deviation, float_type, names, positive, scaled
from rollout._data.transitions import Rollout
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit

_CALLS_BEFORE_WARNING = 10_000


class Leaf(NamedTuple):
    """A Box that has statistics."""

    path: str  # as errors show it
    prefix: str  # of its names in a state dict
    shape: tuple[int, ...]

    def check(self, values: Any) -> None:
        if values.shape[max(values.ndim - len(self.shape), 0) :] != self.shape:
            problem = f"expected rows of shape {self.shape}, found {tuple(values.shape)}"
            raise Misfit(problem).within(self.path)

    def array(self, values: Any) -> np.ndarray:
        array = fit.as_array(values.cpu() if hasattr(values, "cpu") else values)
        if array.dtype.kind not in "biuf":
            raise Misfit(f"expected numbers, found {fit.describe(values)}").within(self.path)
        self.check(array)
        return array


class Calls:
    """Not a plain attribute of a module, which a compiled policy would have to follow."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class BaseNormalizer:
    """All but how the statistics are stored. They are attributes, named as in the state dict."""

    def _configure(
        self, space: spaces.Space[Any], clip: float | None, epsilon: float, skip: Iterable[Any]
    ) -> dict[str, np.ndarray]:
        """Returns the initial statistics."""
        if not isinstance(space, spaces.Space):
            hint = ": make a Normalizer for each role" if isinstance(space, Mapping) else ""
            raise TypeError(f"expected a Gymnasium space, found {fit.describe(space)}{hint}")
        self.clip = None if clip is None else positive("clip", clip)
        self.epsilon = positive("epsilon", epsilon)
        self._leaves: list[Leaf] = []
        self._calls = Calls()
        skipped = dict.fromkeys([skip] if isinstance(skip, str) else skip, False)
        self._plan = _plan(space, (), skipped, self._leaves)
        if unknown := [key for key, found in skipped.items() if not found]:
            raise ValueError(f"expected skip to name keys of {space}, found {unknown}")
        return _named({leaf: Moments.initial(leaf.shape) for leaf in self._leaves})

    def update(self, obs: Tree | Rollout | Batch) -> None:
        """Add raw observations, or those of a rollout or batch, to the statistics.

        Raises:
            Misfit: They do not fit the space, or are not finite. Nothing has changed.
        """
        updated = {}

        def include(leaf: Leaf, values: Any) -> None:
            array = leaf.array(values)
            if array.size:
                rows = array.reshape(-1, *leaf.shape)
                updated[leaf] = self._moments(leaf).including(rows, leaf.path)

        _mapped(include, self._plan, obs.obs if isinstance(obs, Rollout | Batch) else obs)
        self._store(_named(updated))

    def _normalized(self, obs: Tree) -> Tree:
        if isinstance(obs, Rollout | Batch):
            raise TypeError(
                f"expected observations, found a {type(obs).__name__}: pass its obs, "
                "or call data.map_obs(normalizer)"
            )
        return _mapped(self._normalized_leaf, self._plan, obs)

    def _normalized_leaf(self, leaf: Leaf, values: Any) -> Any:
        array, (_, mean, var) = leaf.array(values), self._moments(leaf)
        dtype = float_type(array)
        std = deviation(var, self.epsilon).astype(dtype)
        return scaled(np.subtract(array, mean, dtype=dtype), std, self.clip)

    def _count_call(self) -> None:
        self._calls.count += 1
        if self._calls.count == _CALLS_BEFORE_WARNING:
            rows = [self._moments(leaf).rows for leaf in self._leaves]
            if rows and not any(rows):
                warnings.warn(
                    f"a Normalizer has been called {_CALLS_BEFORE_WARNING:,} times and has no "
                    "statistics: call its update(data) after each collect",
                    stacklevel=3,
                )

    def _moments(self, leaf: Leaf) -> Moments:
        return Moments(*[getattr(self, name) for name in names(leaf.prefix)])

    def _store(self, statistics: dict[str, np.ndarray]) -> None:
        vars(self).update(statistics)


class Normalizer(BaseNormalizer):
    """Shifts and scales observations by running statistics; see docs/recipes/normalising.md.

    Each element of each Box has its own float64 statistics. All items of a `Sequence` or `Graph`
    share theirs. These pass through unchanged:

    - every space that is no Box;
    - masks: a Box of booleans or of integers from 0 to 1, or under a key that ends in "mask" or
      "masks";
    - indices: a `Sequence` of single integers.

    Args:
        space: That of one observation.
        clip: The greatest magnitude of a result, or None.
        epsilon: Added to the variance.
        skip: More keys to leave alone, at any depth.
    """

    __module__ = "rollout"  # so that pickles name no private module

    def __init__(
        self,
        space: spaces.Space[Any],
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        skip: Iterable[Any] = (),
    ) -> None:
        self._store(self._configure(space, clip, epsilon, skip))

    def __call__(self, obs: Tree) -> Tree:
        """`(obs - mean) / sqrt(var + epsilon)`, clipped. The statistics do not change.

        Rows may have any leading axes, and integers become float32. Before the first `update`, the
        mean is 0 and the variance 1; after 10,000 such calls, it warns.
        """
        self._count_call()
        return self._normalized(obs)

    def state_dict(self) -> dict[str, Any]:
        """Each leaf's count, mean and variance, as plain lists that JSON and `torch.load` take."""
        statistics = _named({leaf: self._moments(leaf) for leaf in self._leaves})
        return {name: array.tolist() for name, array in statistics.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load that of a NumPy or torch normaliser for the same space."""
        fit.fields(state, tuple(n for leaf in self._leaves for n in names(leaf.prefix)), False)
        loaded = {leaf: Moments.loaded(state, leaf.prefix, leaf.shape) for leaf in self._leaves}
        self._store(_named(loaded))


Plan = Leaf | dict[Any, "Plan"]  # the parts of a space that lead to a leaf, by key or place


def _plan(space: Any, keys: tuple[Any, ...], skipped: dict[Any, bool], leaves: list[Leaf]) -> Plan:
    """Adds to `leaves`, and notes in `skipped` the keys that it meets."""
    if keys and keys[-1] in skipped:
        skipped[keys[-1]] = True
        return {}
    parts: dict[Any, Any] = {}
    match space:
        case spaces.Box() if not _is_mask(space, keys):
            # Torch takes no dot in the name of a buffer.
            prefix = "".join(quote(str(key), safe="").replace(".", "%2E") + "/" for key in keys)
            leaves.append(Leaf("obs" + "".join(f"[{key!r}]" for key in keys), prefix, space.shape))
            return leaves[-1]
        case spaces.Sequence() if not _is_index(space.feature_space):
            return _plan(space.feature_space, keys, skipped, leaves)
        case spaces.Dict():
            parts = dict(space.spaces)
        case spaces.Tuple():
            parts = dict(enumerate(space.spaces))
        case spaces.Graph():
            parts = {"nodes": space.node_space, "edges": space.edge_space}
    plans = {key: _plan(part, (*keys, key), skipped, leaves) for key, part in parts.items()}
    return {key: plan for key, plan in plans.items() if plan}


def _is_mask(box: spaces.Box, keys: tuple[Any, ...]) -> bool:
    if any(str(key).lower().endswith(("mask", "masks")) for key in keys):
        return True
    return np.dtype(box.dtype).kind != "f" and bool((box.low >= 0).all() and (box.high <= 1).all())


def _is_index(item: Any) -> bool:
    """As in the lists of actors of an entity env."""
    return isinstance(item, spaces.Box) and not item.shape and np.dtype(item.dtype).kind in "iu"


def _mapped(function: Callable[[Leaf, Any], Any], plan: Plan, obs: Tree) -> Tree:
    if isinstance(obs, Ragged):
        return Ragged(_mapped(function, plan, obs.values), obs.offsets)
    if isinstance(plan, Leaf):
        return function(plan, obs)
    if not plan:
        return obs
    listed = isinstance(obs, tuple | list)
    parts = dict(enumerate(obs) if listed else obs.items() if isinstance(obs, Mapping) else ())
    if not plan.keys() <= parts.keys():
        raise Misfit(f"expected observations with parts {list(plan)}, found {fit.describe(obs)}")
    for key, part in plan.items():
        parts[key] = _mapped(function, part, parts[key])
    return tuple(parts.values()) if listed else parts


def _named(moments: dict[Leaf, Moments]) -> dict[str, np.ndarray]:
    return {n: a for leaf, each in moments.items() for n, a in each.named(leaf.prefix).items()}
