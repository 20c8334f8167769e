"""Carries gin's bindings to workers, where its functions would silently use their defaults."""

import pickle
import sys
from collections import UserDict
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

from rollout._codec import pickling
from rollout._inheritance.import_hooks import after_import


class Bindings(UserDict[str, Any]):
    """Those of one function. They are unpickled at its first call, when its module is whole."""

    def __init__(self, name: str, bindings: Any) -> None:
        self._payload: bytes | str  # their pickle, or why they have none
        try:
            self._payload = pickling.dumps(_by_name(dict(bindings)))
        except Exception as error:  # matters only if a worker calls this function
            self._payload = f"the gin bindings of {name} cannot be pickled: {error}"

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        if isinstance(self._payload, str):
            raise pickle.PicklingError(self._payload)
        return pickle.loads(self._payload)


class _Reference:
    """Unpickles as gin's own, which holds wrappers that have no pickle."""

    def __init__(self, reference: Any) -> None:
        module = reference.configurable.wrapped.__module__
        self._arguments = module, "/".join(filter(None, reference.config_key)), reference.evaluate

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, self._arguments


def _look_up(module: str, selector: str, evaluate: bool) -> Any:
    import_module(module)
    return import_module("gin.config").ConfigurableReference(selector, evaluate)


def _by_name(value: Any) -> Any:
    if type(value) is dict:
        return {_by_name(key): _by_name(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_by_name, value))
    if not isinstance(value, sys.modules["gin.config"].ConfigurableReference):
        return value
    is_constant = value.configurable.selector == "gin.constant"  # perhaps one of the script's
    return value.scoped_configurable_fn() if is_constant else _Reference(value)


def export() -> dict[tuple[str, str], Bindings]:
    """By scope and function. gin's public text form would make a worker import the learner."""
    bound = getattr(sys.modules.get("gin.config"), "_CONFIG", {})
    return {key: Bindings(key[1], bindings) for key, bindings in bound.items()}


def install(bound: dict[tuple[str, str], Bindings]) -> None:
    def bind(config: ModuleType) -> None:
        config._CONFIG.update(bound)

    if bound:
        after_import("gin.config", bind)
