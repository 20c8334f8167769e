"""An env's attributes, through its wrappers and along dotted paths."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from inspect import getattr_static
from typing import Any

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
