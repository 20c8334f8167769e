"""Checks and tidies what callers pass, with errors that name the argument."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from rollout import registry
from rollout.messages import Packed

Factory = str | Callable[[], Any]
EnvIds = int | Iterable[int] | None


def count(name: str, value: Any, least: int = 1, most: float = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"expected {name} to be an integer, found {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"expected {name} to be {bound}, found {value}")
    return int(value)


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"expected {name} to be a number of seconds, found {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"expected {name} to be 0 or more seconds, found {value}")
    return float(value)


def restart_limit(on_failure: Any, max_restarts: Any) -> int | None:
    """None when failures are raised."""
    if on_failure not in ("raise", "restart"):
        raise ValueError(f"expected on_failure to be 'raise' or 'restart', found {on_failure!r}")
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


def packed(value: Any, what: str, kind: type[Packed] = Packed) -> Packed:
    try:
        return kind(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for the workers: {error}") from error


def each_packed(values: list[Any], pack: Callable[[Any], Packed]) -> list[Packed]:
    """Each distinct object is pickled once."""
    distinct = {id(value): value for value in values}
    packs = {key: pack(value) for key, value in distinct.items()}
    return [packs[id(value)] for value in values]


def factories(env: Factory | Sequence[Factory], envs: int, kind: type[Packed]) -> list[Packed]:
    def pack(factory: Any) -> Packed:
        if isinstance(factory, str):
            factory = partial(registry.make, factory)
        elif not callable(factory):
            raise TypeError(
                f"expected an env id or a function that builds an env, found {factory!r}"
            )
        return packed(factory, "the env factory", kind)

    return each_packed(one_each("envs", env, envs), pack)
