"""An env's attributes along dotted paths, and what its methods take, through its wrappers."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from inspect import getattr_static, signature
from typing import Any

ANY_KEYWORD = "**"
_ABSENT = object()


def get_attr(env: Any, path: str) -> Any:
    """The value at `path`, such as "sim.config.gravity", from the outermost wrapper that has it."""
    first, *rest = path.split(".")
    value = getattr(next((layer for layer in layers(env) if hasattr(layer, first)), env), first)
    for name in rest:
        value = value[name] if isinstance(value, Mapping) else getattr(value, name)
    return value


def has_attr(env: Any, path: str) -> bool:
    try:
        get_attr(env, path)
    except (AttributeError, KeyError):
        return False
    return True


def set_attr(env: Any, path: str, value: Any) -> None:
    """Set `path` where it is defined. A new attribute goes to the innermost env."""
    parent, _, name = path.rpartition(".")
    if parent:
        owner = get_attr(env, parent)
    else:
        # A static look-up, since some wrappers forward reads but not writes.
        chain = list(layers(env))
        owners = (layer for layer in chain if getattr_static(layer, name, _ABSENT) is not _ABSENT)
        owner = next(owners, chain[-1])
    if isinstance(owner, MutableMapping):
        owner[name] = value
    else:
        setattr(owner, name, value)


def call(env: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return get_attr(env, path)(*args, **kwargs)


def on_env(function: Callable[[Any], Any], driver: Any) -> Any:
    return function(driver.env)


def layers(env: Any) -> Iterator[Any]:
    """`env` and what it wraps, from the outside in."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        env = getattr(env, "env", None)


def parameters(method: Callable[..., Any]) -> list[str]:
    """Their names, with `ANY_KEYWORD` for `**kwargs`, and without `*args`."""
    try:
        found = signature(method).parameters.values()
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
