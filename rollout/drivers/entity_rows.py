"""The row of an entity env: its spaces, and what can be worked out from a batch of such rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._tree import Ragged

CATEGORICAL, GLOBAL, SELECT = "categorical", "global", "select"
_KINDS = {
    "CategoricalActionSpace": CATEGORICAL,
    "GlobalCategoricalActionSpace": GLOBAL,
    "SelectEntityActionSpace": SELECT,
}
_MOST_ACTEES = 2**31 - 1


def row(
    global_features: Any, entities: dict[str, Any], visible: dict[str, Any], offers: dict[str, Any]
) -> dict[str, Any]:
    """The one definition of how a row nests, whether its leaves are spaces, arrays or batches."""
    actions = {
        name: {"actors": actors, "actees": actees, "mask": mask}
        for name, (actors, actees, mask) in offers.items()
    }
    return {"global": global_features, "entities": entities, "visible": visible, "actions": actions}


class Schema:
    """An env's declarations, in its own order, which gives entities their indices."""

    def __init__(self, obs_space: Any, action_space: Mapping[str, Any]) -> None:
        self.global_width = len(obs_space.global_features)
        self.widths = {name: len(entity.features) for name, entity in obs_space.entities.items()}
        self.kinds = {name: _kind_of(name, space) for name, space in action_space.items()}
        self.labels = {
            name: space.index_to_label
            for name, space in action_space.items()
            if self.kinds[name] != SELECT
        }
        #: Whether entity-gym's batches have a "__global__" entity, which follows all others.
        self.has_global = self.global_width > 0 or GLOBAL in self.kinds.values()

    def mask_shape(self, action: str) -> tuple[int, ...]:
        """Of one item: a flag per choice for each actor, or one flag for each (actor, actee)."""
        return () if self.kinds[action] == SELECT else (len(self.labels[action]),)

    def spaces(self) -> tuple[spaces.Dict, spaces.Dict]:
        indices = _ragged(spaces.Box(0, _MOST_ACTEES, (), np.int64))
        space = row(
            _features(self.global_width),
            {name: _ragged(_features(width)) for name, width in self.widths.items()},
            {name: _flags(()) for name in self.widths},
            {name: (indices, indices, _flags(self.mask_shape(name))) for name in self.kinds},
        )
        return _in_order(space), _in_order({name: self._choice(name) for name in self.kinds})

    def _choice(self, action: str) -> Any:
        if self.kinds[action] == SELECT:
            return _ragged(spaces.Discrete(_MOST_ACTEES))
        choice: Any = spaces.Discrete(len(self.labels[action]))
        return choice if self.kinds[action] == GLOBAL else _ragged(choice)


def is_entity_space(space: Any) -> bool:
    """Whether this is the observation space of an entity env."""
    return isinstance(space, spaces.Dict) and list(space) == list(row(None, {}, {}, {}))


def random_actions(
    obs: Mapping[str, Any], action_space: Any, uniform: Callable[[np.ndarray, np.ndarray], Any]
) -> dict[str, Any]:
    """For each actor in a batch, one of the choices that its mask allows, all equally likely.

    `uniform(rows, draws)` returns a number in [0, 1) for each pair of a row's index and the
    number of a draw within that row. An actor that is allowed nothing picks among all choices.

    `lambda rows, draws: rng.random(len(rows))` will do.
    """
    actions: dict[str, Any] = {}
    for number, (name, offer) in enumerate(obs["actions"].items()):
        actors, mask = offer["actors"], offer["mask"].values
        rows = np.repeat(np.arange(len(actors)), actors.lengths)
        places = np.arange(len(rows)) - actors.offsets[rows]
        widths = (
            np.full(len(rows), mask.shape[1]) if mask.ndim > 1 else offer["actees"].lengths[rows]
        )
        fractions = uniform(rows, places * len(obs["actions"]) + number)
        choices = _pick(Ragged.from_lengths(mask.ravel(), widths), fractions)
        if isinstance(action_space[name], spaces.Discrete):
            actions[name] = np.zeros(len(actors), np.int64)
            actions[name][rows] = choices
        else:
            actions[name] = Ragged(choices, actors.offsets.copy())
    return actions


def _pick(flags: Ragged, fractions: np.ndarray) -> np.ndarray:
    """In each row, the place of the true flag that lies that fraction along the true ones."""
    allowed = np.flatnonzero(flags.values)
    bounds = np.searchsorted(allowed, flags.offsets)
    counts = np.diff(bounds)
    picks = (fractions * np.where(counts, counts, flags.lengths)).astype(np.int64)
    some = counts > 0
    picks[some] = allowed[(bounds[:-1] + picks)[some]] - flags.offsets[:-1][some]
    return picks


def _kind_of(name: str, space: Any) -> str:
    for base in type(space).__mro__:
        if base.__name__ in _KINDS:
            return _KINDS[base.__name__]
    raise TypeError(f"expected action {name!r} to have one of {list(_KINDS)}, found {space!r}")


def _features(width: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (width,), np.float32)


def _flags(shape: tuple[int, ...]) -> spaces.Sequence:
    return _ragged(spaces.Box(0, 1, shape, np.bool_))  # type: ignore[arg-type]


def _ragged(item: Any) -> spaces.Sequence:
    return spaces.Sequence(item, stack=True)


def _in_order(parts: Any) -> Any:
    if not isinstance(parts, dict):
        return parts
    return spaces.Dict([(key, _in_order(part)) for key, part in parts.items()])
