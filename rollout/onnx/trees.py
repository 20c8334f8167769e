"""Between nested data and the flat inputs and outputs of a graph."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import numpy as np

from rollout._collect.act import Act
from rollout._data.snapshots import holds_arrays, mapping_maker
from rollout._tree import Tree

Path = tuple[Any, ...]


def flatten(tree: Tree, path: Path = ()) -> dict[Path, Any]:
    """Each leaf by the keys and indices that lead to it."""
    if (parts := _parts(tree)) is None:
        return {} if tree is None else {path: tree}
    found = {}
    for key, part in parts.items():
        found.update(flatten(part, (*path, key)))
    return found


def builder(
    tree: Tree, leaf: Callable[[Path, Any], Callable[[], Any]], path: Path = ()
) -> Callable[[], Tree]:
    """A function that builds such a tree anew. `leaf` gives the one that builds each leaf."""
    if (parts := _parts(tree)) is None:
        return (lambda: None) if tree is None else leaf(path, tree)
    items = [(key, builder(part, leaf, (*path, key))) for key, part in parts.items()]
    if isinstance(tree, Act):
        action, extras, state = (build for _, build in items)
        return lambda: Act(action(), extras(), state())
    if type(tree) is dict:
        return lambda: {key: build() for key, build in items}
    if isinstance(tree, Mapping):
        make_mapping = mapping_maker(tree)
        return lambda: make_mapping({key: build() for key, build in items})
    make = getattr(type(tree), "_make", type(tree))
    return lambda: make([build() for _, build in items])


def replaced(tree: Tree, leaf: Callable[[Path, Any], Any]) -> Tree:
    return builder(tree, partial(partial, leaf))()


def nested(leaves: Mapping[Path, Any], tuples: Container[Path], path: Path = ()) -> Tree:
    """The tree with these leaves, whose containers are dicts but for those at `tuples`."""
    if path in leaves:
        return leaves[path]
    keys = dict.fromkeys(each[len(path)] for each in leaves if each[: len(path)] == path)
    parts = {key: nested(leaves, tuples, (*path, key)) for key in keys}
    return tuple(parts.values()) if path in tuples else parts


def filled(skeleton: Tree, leaves: Mapping[str, Any]) -> Tree:
    """What `nested` made of names, with the leaves that have those names."""
    if type(skeleton) is str:
        return leaves[skeleton]
    if type(skeleton) is dict:
        return {key: filled(part, leaves) for key, part in skeleton.items()}
    return tuple(filled(part, leaves) for part in skeleton)


def sequences(tree: Tree, path: Path = ()) -> list[Path]:
    """Where it has tuples or lists."""
    inner = (sequences(part, (*path, key)) for key, part in (_parts(tree) or {}).items())
    return [path] * isinstance(tree, tuple | list) + [each for found in inner for each in found]


def path_text(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _parts(tree: Tree) -> dict[Any, Tree] | None:
    if type(tree) is np.ndarray:  # the tests below are slow
        return None
    if isinstance(tree, Act):
        return {"action": tree.action, "extras": tree.extras, "state": tree.state}
    if isinstance(tree, tuple) or holds_arrays(tree):
        return dict(enumerate(tree))
    if isinstance(tree, dict | Mapping):
        return {key: tree[key] for key in tree.keys()}  # noqa: SIM118  # a TensorDict yields rows
    return None
