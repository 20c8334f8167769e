"""Checks and tidies what callers pass, with errors that name the argument."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from rollout._codec.pickling import Packed
from rollout._data.counts import count as count
from rollout._inheritance import registry

T = TypeVar("T")
Factory = str | Callable[[], Any]
EnvIds = int | Iterable[int] | None


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"expected {name} to be a number of seconds, found {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"expected {name} to be 0 or more seconds, found {value}")
    return float(value)


def one_of(name: str, value: T, choices: Sequence[T]) -> T:
    if value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"expected {name} to be {listed}, found {value!r}")
    return value


def start_method(context: str | None) -> Any:
    """Ours for one of multiprocessing's. Its "forkserver" does not copy the caller either."""
    multiprocessing.get_context(context)  # refuses an unknown one
    return {None: "auto", "fork": "fork"}.get(context, "spawn")


def restart_limit(on_failure: Any, max_restarts: Any) -> int | None:
    """None when failures are raised."""
    one_of("on_failure", on_failure, ("raise", "restart"))
    limit = count("max_restarts", max_restarts, 0)
    return limit if on_failure == "restart" else None


def policies(policy: Any, has_roles: bool) -> Mapping[Any, Any]:
    """By role, whose one name is None if there are none."""
    by_role = policy if isinstance(policy, Mapping) else {None: policy}
    if isinstance(policy, Mapping) != has_roles or not all(map(callable, by_role.values())):
        expected = "a dict of functions by role" if has_roles else "a function of a batch"
        raise TypeError(f"expected the policy to be {expected}, found {policy!r}")
    return by_role


def id_list(env_ids: Any) -> list[int]:
    ids = np.ravel(list(env_ids) if isinstance(env_ids, set | Iterator) else env_ids)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"expected env ids to be integers, found {ids.dtype} in {env_ids!r}")
    return ids.tolist()


def one_each(what: str, given: Any, envs: int) -> list[Any]:
    """A list as it is, and anything else once per env."""
    if not isinstance(given, list | tuple):
        return [given] * envs
    if len(given) != envs:
        raise ValueError(f"expected a list of {envs} {what}, found {len(given)}")
    return list(given)


def packed(value: Any, what: str, kind: Callable[[Any], Packed] = Packed) -> Packed:
    try:
        return kind(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for the workers: {error}") from error


def each_once(values: list[Any], convert: Callable[[Any], T]) -> list[T]:
    """Each distinct object is converted once."""
    distinct = {id(value): value for value in values}
    converted = {key: convert(value) for key, value in distinct.items()}
    return [converted[id(value)] for value in values]


def factories(env: Factory | Sequence[Factory], envs: int) -> list[Callable[[], Any]]:
    def checked(factory: Any) -> Callable[[], Any]:
        if isinstance(factory, str):
            return partial(registry.make, factory)
        if not callable(factory):
            raise TypeError(
                f"expected an env id or a function that builds an env, found {factory!r}"
            )
        return factory

    return each_once(one_each("envs", env, envs), checked)
