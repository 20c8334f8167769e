"""What an env's methods take, which tells one generation of gym from another."""

import inspect
from collections.abc import Callable
from typing import Any

from rollout.drivers.attributes import layers

ANY_KEYWORD = "**"


def parameters(method: Callable[..., Any]) -> list[str]:
    """Their names, with `ANY_KEYWORD` for `**kwargs`, and without `*args`."""
    try:
        found = inspect.signature(method).parameters.values()
    except ValueError:  # a compiled method may have no signature
        return [ANY_KEYWORD]
    return [
        ANY_KEYWORD if each.kind is each.VAR_KEYWORD else each.name
        for each in found
        if each.kind is not each.VAR_POSITIONAL
    ]


def keywords(env: Any, method: str, wanted: str) -> set[str]:
    """What `method` takes. A wrapper with `**kwargs` and no `wanted` leaves it to its env."""
    names: set[str] = set()
    for layer in layers(env):
        if hasattr(layer, method):
            names = (names - {ANY_KEYWORD}) | set(parameters(getattr(layer, method)))
            if wanted in names or ANY_KEYWORD not in names:
                break
    return names


def reset_keywords(env: Any) -> set[str]:
    return keywords(env, "reset", "seed")


def takes_seed(env: Any) -> bool:
    return not reset_keywords(env).isdisjoint(("seed", ANY_KEYWORD))
