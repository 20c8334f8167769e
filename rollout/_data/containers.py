"""Puts a tree of plain dicts and tuples back into the containers that a policy chose."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rollout._data.columns import holds_arrays
from rollout._tree import Tree

Containers = Callable[[Tree], Any] | None  # None leaves the tree as it is


def containers_of(value: Any) -> Containers:
    """A function that gives a tree the container types of `value`. It holds none of its data."""
    if isinstance(value, Mapping):
        inner: Any = {key: containers_of(value[key]) for key in value.keys()}  # noqa: SIM118
        plain = type(value) is dict and not any(inner.values())
        return None if plain else partial(_mapping, mapping_maker(value), inner)
    if isinstance(value, tuple) or holds_arrays(value):
        inner = [containers_of(part) for part in value]
        plain = type(value) is tuple and not any(inner)
        return None if plain else partial(_sequence, type(value), inner)
    return None


def mapping_maker(value: Mapping[Any, Any]) -> Callable[[dict[Any, Any]], Any]:
    if isinstance(value, defaultdict):
        return partial(type(value), value.default_factory)
    if hasattr(value, "batch_size") and hasattr(value, "batch_dims"):
        return partial(_tensor_dict, type(value), tuple(value.batch_size))
    try:
        takes_dict = list(type(value)(dict(value))) == list(value)  # type: ignore[call-arg]
    except (TypeError, ValueError, AttributeError):
        takes_dict = False
    return type(value) if takes_dict else partial(_by_keywords, type(value))


def _by_keywords(kind: Any, parts: dict[Any, Any]) -> Any:
    return kind(**parts)


def _tensor_dict(kind: Any, batch_size: tuple[int, ...], parts: Any) -> Any:
    rows = [len(part) for part in parts.values() if len(getattr(part, "shape", ()))]
    return kind(parts, batch_size=batch_size and (*rows[:1], *batch_size[1:]))


def _mapping(make: Callable[..., Any], inner: dict[Any, Containers], parts: Tree) -> Any:
    return make({key: restored(each, parts[key]) for key, each in inner.items()})


def _sequence(kind: Any, inner: list[Containers], parts: Tree) -> Any:
    return getattr(kind, "_make", kind)(list(map(restored, inner, parts)))


def restored(containers: Containers, plain: Tree) -> Any:
    return plain if containers is None or plain is None else containers(plain)
