"""What the Gymnasium and SB3 adapters have workers do to an env. It must not import SB3."""

from typing import Any

from rollout import attributes


def call_or_get(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def has_attr(path: str, env: Any) -> bool:
    try:
        attributes.get_attr(env, path)
    except (AttributeError, KeyError):
        return False
    return True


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
    if has_attr("possible_agents", env):
        return len(attributes.get_attr(env, "possible_agents"))
    if has_attr("_match.agents", env):  # rlgym_sim and RLGym 1
        return int(attributes.get_attr(env, "_match.agents"))
    return 0
