"""Finds and calls what a config names. Workers import this, so it stays light."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from typing import Any, NamedTuple

from rollout.errors import ConfigError


class Named(NamedTuple):
    """A function as a config gives it: under `key`, as "module:name", with its arguments."""

    key: str
    name: str
    kwargs: dict[str, Any]
    args: Sequence[Any] = ()

    def find(self) -> Callable[..., Any]:
        module, _, path = self.name.partition(":")
        found: Any = _imported(self.key, module)
        for part in path.split("."):
            if not hasattr(found, part):
                raise ConfigError(f"{self.key}: {found!r} has no {part!r}{guess(part, dir(found))}")
            found = getattr(found, part)
        if not callable(found):
            raise ConfigError(f"{self.key}: expected {self.name} to be a function, found {found!r}")
        return found

    def call(self, *args: Any) -> Any:
        function = self.find()
        try:
            return function(*args, *self.args, **self.kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the function
                raise
            takes = self.name
            with suppress(ValueError):  # a compiled function may have no signature
                takes += str(inspect.signature(function))
            given = "args and kwargs" if self.key == "env.factory" else "kwargs"
            raise ConfigError(f"{self.key}: {error}; make the {given} fit {takes}") from None


def make_env(env: Named, wrappers: list[Named]) -> Any:
    built = _make_registered(env) if env.key == "env.id" else env.call()
    for wrapper in wrappers:
        built = wrapper.call(built)
    return built


def guess(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in get_close_matches(word, list(known), 1))


def _imported(key: str, module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # one that the module itself imports
            raise
        fix = "install it, or put it in the config's folder"
        raise ConfigError(f"{key}: there is no module {module!r}; {fix}") from None


def _make_registered(env: Named) -> Any:
    import gymnasium

    module, colon, _ = env.name.partition(":")
    if colon:
        _imported(env.key, module)
    try:
        return gymnasium.make(env.name, **env.kwargs)
    except (gymnasium.error.NamespaceNotFound, gymnasium.error.NameNotFound) as error:
        example = f"{'ale_py' if env.name.startswith('ALE/') else 'package'}:{env.name}"
        fix = "" if colon else f' If a package registers it, write id = "{example}".'
        raise ConfigError(f"{env.key}: {error}{fix}") from None
    except gymnasium.error.Error as error:
        raise ConfigError(f"{env.key}: {error}") from None
    except TypeError as error:
        if not any(f"unexpected keyword argument {key!r}" in str(error) for key in env.kwargs):
            raise
        raise ConfigError(f"env.kwargs: {error}") from None
