"""From a space to the layout of its rows. What is not a standard Gymnasium space is opaque."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._codec import fit
from rollout._codec.layout import Checked, Layout, Loose, Tensor
from rollout._codec.nested import Fields, Graph, Sequence
from rollout.errors import Misfit

MAX_DEPTH = 32
ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def layout_of(space: Any, *, action: bool = False, depth: int = 0) -> Layout:
    """The layout of `space`.

    An observation may have integers that a float Box rounds, and keys that a Dict leaves out.
    An `action` may not, and its discrete values must be in range.
    """
    if depth > MAX_DEPTH:
        raise Misfit(f"a space may nest {MAX_DEPTH} levels deep, found more")
    part = partial(layout_of, action=action, depth=depth + 1)
    match space:
        case spaces.Space() if getattr(space, "loose", False):  # a description, not a promise
            return Loose(space.dtype, space.shape)
        case spaces.Box():
            return Tensor(space.dtype, space.shape, not action)
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            low, high = integer_range(space) if action else (None, None)
            scalar = isinstance(space, spaces.Discrete)
            return Tensor(space.dtype, space.shape, not action, scalar, low, high)
        case spaces.Dict():
            return Fields({key: part(value) for key, value in space.spaces.items()}, not action)
        case spaces.Tuple():
            return Fields(tuple(part(value) for value in space.spaces))
        case spaces.Sequence():
            return Sequence(part(space.feature_space), space.stack)
        case spaces.Graph():
            parts = {"nodes": part(space.node_space)}
            if space.edge_space is not None:
                parts |= {"edges": part(space.edge_space), "edge_links": Tensor(np.int32, (2,))}
            sequences = {key: Sequence(item, True) for key, item in parts.items()}
            return Graph(sequences, spaces.GraphInstance)
        case spaces.Text():
            return Checked(_text)
        case spaces.OneOf():
            return Checked(partial(_choice, [part(value) for value in space.spaces]))
    return Layout()


def integer_range(space: Any) -> tuple[Any, Any]:
    """The least and greatest values of a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)


def same(one: Any, other: Any) -> bool:
    """Whether two spaces agree, also where their class defines no equality."""
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Tuple | tuple | list) and type(one) is type(other):
        return len(one) == len(other) and all(map(same, one, other))
    if type(one).__eq__ is object.__eq__:
        return type(one).__name__ == type(other).__name__
    return one is other or bool(np.all(one == other))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise Misfit(f"expected text, found {fit.describe(value)}")
    return str(value)


def _choice(options: list[Layout], value: Any) -> tuple[np.int64, Any]:
    index, chosen = fit.fields(value, (0, 1), as_tuple=True)
    if not isinstance(index, int | np.integer) or not 0 <= index < len(options):
        raise Misfit(f"expected an index from 0 to {len(options) - 1}, found {fit.describe(index)}")
    layout = options[index]
    return np.int64(index), layout.unstack(layout.stack([chosen]), 1)[0]
