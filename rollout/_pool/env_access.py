"""The methods of `Pool` that run a function in its envs."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, overload

from rollout._codec.pickling import Packed
from rollout._os.interrupts import Deferral
from rollout._pool import arguments
from rollout._pool.arguments import EnvIds, seconds
from rollout._pool.calls import Effect, Pending
from rollout._pool.core import Core
from rollout._protocol.messages import Job
from rollout._scheduler.state import EnvState
from rollout.drivers import attributes
from rollout.errors import UsageError

Jobs = Job | Sequence[Job]


class EnvAccess:
    core: Core

    @overload
    def apply(
        self, f: Jobs, env_ids: EnvIds = None, wait: Literal[True] = True, keep: bool = False
    ) -> list[Any]: ...
    @overload
    def apply(
        self, f: Jobs, env_ids: EnvIds = None, *, wait: Literal[False], keep: bool = False
    ) -> Pending: ...
    @overload
    def apply(self, f: Jobs, env_ids: EnvIds = None, wait: bool = ..., keep: bool = ...) -> Any: ...
    def apply(self, f: Jobs, env_ids: EnvIds = None, wait: bool = True, keep: bool = False) -> Any:
        """`f(env)` in the worker, after the commands already sent. A list gives a function per env.

        Returns one result per env or, unless `wait`, a `Pending` whose `result()` does. With
        `keep`, it runs again in each env that replaces one of these or, if these are all, joins.

        Raises:
            EnvError: `f` has raised, or its result cannot be sent. The pool stays usable.
        """
        first = f[0] if isinstance(f, list | tuple) and f else f
        pending = self._call(f, env_ids, Effect(f"apply({_name(first)})", bool(keep)))
        return pending.result() if wait else pending

    def call(
        self, name: str, *args: Any, env_ids: EnvIds = None, keep: bool = False, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each env. The results, errors and `keep` are as in `apply`."""
        method = partial(attributes.call, path=name, args=args, kwargs=kwargs)
        return self._call(method, env_ids, Effect(f"call({name!r})", bool(keep))).result()

    def get_attr(self, name: str, env_ids: EnvIds = None) -> list[Any]:
        """Read an attribute of each env, through its wrappers. `name` may be a dotted path."""
        return self._call(partial(attributes.get_attr, path=name), env_ids).result()

    def set_attr(self, name: str, value: Any, env_ids: EnvIds = None) -> None:
        """Give each env this one value, in the wrapper that defines it. The call is always kept."""
        setter = partial(attributes.set_attr, path=name, value=value)
        self._call(setter, env_ids, Effect(name, kept=True, overwrites=True)).result()

    def render(self, env_ids: EnvIds = None) -> list[Any]:
        """One frame per env."""
        return self._call(operator.methodcaller("render"), env_ids, on_driver=True).result()

    def _call(
        self, f: Any, env_ids: EnvIds, effect: Effect | None = None, on_driver: bool = False
    ) -> Pending:
        """Run a function, or each of a list, in these envs. A host runs its first env's, once."""
        core, ids = self.core, self.core.ids(env_ids)
        functions = arguments.one_each("functions", f, len(ids))
        jobs = arguments.each_once(functions, Packed if on_driver else _job)
        all_envs = len(set(ids)) == len(core.scheduler.envs)
        if effect and effect.kept and len(set(jobs)) == 1 and all_envs:
            effect = effect._replace(for_new_envs=True)
        with core.exclusive(), Deferral():
            envs = [core.scheduler.env(env_id) for env_id in ids]
            chosen: dict[EnvState, Packed] = {}
            for env, job in zip(envs, jobs, strict=True):
                if chosen.setdefault(env, job) is not job and not env.hosted:
                    raise UsageError(f"env {env.env_id} is listed twice")
            call = core.supervisor.calls.send(list(chosen.items()), effect)
            return Pending(call, envs, self._wait_while)

    def _wait_while(self, unfinished: Callable[[], object], timeout: float | None) -> bool:
        with self.core.exclusive():
            return self.core.supervisor.wait_while(unfinished, seconds("timeout", timeout))


def _job(function: Job) -> Packed:
    if not callable(function):
        raise TypeError(f"expected a function of an env, found {function!r}")
    return arguments.packed(partial(attributes.on_env, function), "the function")


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name} at {code.co_filename}:{code.co_firstlineno}" if code else name
