"""What the Gymnasium and SB3 adapters have workers do to an env. It must not import SB3."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rollout.drivers import attributes, rendering
from rollout.drivers.protocols import from_gym

# What the host libraries read from every env, and older envs have in another form or not at all.
_AS_IN_GYMNASIUM: dict[str, Callable[[Any], Any]] = {
    "observation_space": lambda env: from_gym(attributes.get_attr(env, "observation_space")),
    "action_space": lambda env: from_gym(attributes.get_attr(env, "action_space")),
    "metadata": rendering.metadata,
    "render_mode": rendering.render_mode,
    "render": lambda env: partial(rendering.render, env),
}


def get_attr(path: str, env: Any) -> Any:
    if path in _AS_IN_GYMNASIUM:
        return _AS_IN_GYMNASIUM[path](env)
    return attributes.get_attr(env, path)


def spaces(env: Any) -> tuple[Any, Any]:
    return get_attr("observation_space", env), get_attr("action_space", env)


def rendering_of(env: Any) -> tuple[dict[str, Any], str | None]:
    return rendering.metadata(env), rendering.render_mode(env)


def call(path: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    return get_attr(path, env)(*args, **kwargs)


def call_or_get(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    own_way = hasattr(type(env), "get_wrapper_attr") and name not in _AS_IN_GYMNASIUM
    found = env.get_wrapper_attr(name) if own_way else get_attr(name, env)
    return found(*args, **kwargs) if callable(found) else found


def set_wrapper_attr(name: str, value: Any, env: Any) -> None:
    if hasattr(type(env), "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        attributes.set_attr(env, name, value)


def set_outermost(name: str, value: Any, env: Any) -> None:
    setattr(env, name, value)


def is_wrapped(module: str, name: str, env: Any) -> bool:
    """The class comes by name, since unpickling SB3's Monitor would import torch."""
    while hasattr(env, "env"):
        if any((kind.__module__, kind.__name__) == (module, name) for kind in type(env).__mro__):
            return True
        env = env.env
    return False


def most_agents(env: Any) -> int:
    """How many agents a match says that it can field, or 0."""
    if attributes.has_attr(env, "possible_agents"):
        return len(attributes.get_attr(env, "possible_agents"))
    if attributes.has_attr(env, "_match.agents"):  # rlgym_sim and RLGym 1
        return int(attributes.get_attr(env, "_match.agents"))
    return 0
