"""The caller's side of what the Gymnasium and SB3 adapters share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rollout.errors import EnvError, SpacesDiffer
from rollout.pool import Pool


def start_pool(build: Callable[..., Any], env_fns: Sequence[Any], **settings: Any) -> Pool:
    """A pool whose workers call `build(env_fn)` for each env."""
    for env_fn in env_fns:
        if not callable(env_fn):
            raise TypeError(f"expected functions that build an env, found {env_fn!r}")
    factories = {id(env_fn): partial(build, env_fn) for env_fn in env_fns}  # each is pickled once
    with own_errors:
        try:
            return Pool([factories[id(env_fn)] for env_fn in env_fns], **settings)
        except SpacesDiffer as error:  # whose advice does not apply here
            raise RuntimeError(error.clash) from None


class OwnErrors:
    """Raises an env's own exception, caused by the `EnvError` that has the worker's traceback."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, EnvError) and isinstance(own := error.__cause__, Exception):
            error.__cause__ = None  # or each would be the other's cause
            raise own from error


own_errors = OwnErrors()
