"""The caller's side of what the Gymnasium and SB3 adapters share."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rollout._pool import arguments
from rollout._pool.pool import Pool
from rollout.adapters.lockstep_drivers import isolated, taking_turns
from rollout.errors import EnvError, SpacesDiffer


def start_pool(
    build: Callable[..., Any], env_fns: Sequence[Any], at_once: int | None = None, **settings: Any
) -> Pool:
    """A pool whose workers call `build(env_fn)` for each env. At most `at_once` step at a time."""
    for env_fn in env_fns:
        if not callable(env_fn):
            raise TypeError(f"expected functions that build an env, found {env_fn!r}")
    factories = arguments.each_once(
        list(env_fns), lambda env_fn: partial(isolated, partial(build, env_fn))
    )
    with own_errors, ExitStack() as stack:
        if at_once is not None and at_once < len(factories):
            path = stack.enter_context(tempfile.NamedTemporaryFile()).name
            factories = [
                partial(taking_turns, factory, path, at * at_once // len(factories))
                for at, factory in enumerate(factories)
            ]
        try:
            return Pool(factories, **settings)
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
