"""Whether an env can share its process with other envs."""

import dis
import gc
import sys
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rollout._inheritance.import_hooks import after_import
from rollout._inheritance.user_modules import is_users
from rollout.drivers.attributes import layers
from rollout.drivers.base import Driver

# Their envs and wrappers keep all state, random generators included, in the instance.
_CHECKED = (
    *("gymnasium.core", "gymnasium.utils.", "gymnasium.wrappers."),
    *(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "box2d", "mujoco")),
    *("stable_baselines3.common.monitor", "stable_baselines3.common.atari_wrappers"),
    *("ale_py.", "builtins", "typing", "abc", "numpy"),
)
# Their functions act on one world per process.
_ONE_PER_PROCESS = {
    *("pybullet", "libsumo", "libtraci", "traci", "retro", "stable_retro", "pyrep"),
    *("gfootball_engine", "pyswmm", "pyenergyplus", "neuron", "nest", "rospy"),
}


def needs_own_process(driver: Driver) -> bool:
    if driver.shares_unchecked:
        return uses_process_wide_simulator(driver.env)
    return not _keeps_to_itself(driver.env)


def refuse_late_simulators() -> None:
    """For a worker whose envs share it by default. Some import theirs only once they run."""

    def refuse(simulator: ModuleType) -> None:
        raise RuntimeError(
            f"{simulator.__name__} has one world per process, and is imported too late to give "
            "each env its own; import it where the env is defined, or pass num_workers"
        )

    for name in _ONE_PER_PROCESS - sys.modules.keys():
        after_import(name, refuse)


def _keeps_to_itself(env: Any) -> bool:
    """Whether the env and its wrappers are all of libraries that keep no shared state."""
    for layer in layers(env):
        kinds = type(layer).__mro__
        if not all(kind.__module__.startswith(_CHECKED) for kind in kinds):
            return False
        # A function that was passed in, or patched in, can keep anything.
        parts = [part for owner in (layer, *kinds) for part in _attributes(owner)]
        if not all(_home(part).startswith(_CHECKED) for part in parts if _is_function(part)):
            return False
    return getattr(env, "render_mode", None) != "human"  # pygame has one window


def uses_process_wide_simulator(env: Any) -> bool:
    """Whether the env's own code and attributes lead to one, which it may start only later."""
    if "pybullet" in sys.modules and sys.modules["pybullet"].isConnected():
        return True
    packages = {_package(kind.__module__) for x in layers(env) for kind in type(x).__mro__}
    packages -= {"builtins", "gymnasium", "gym", "typing", "abc"}

    def is_own(module: str) -> bool:
        return _package(module) in packages or is_users(sys.modules.get(module))

    found: list[Any] = [*layers(env)]
    seen = set(map(id, found))
    for each in found:  # the list grows as we go
        home = _home(each)
        names = set(_names(each.__code__)) if type(each) is FunctionType else set()
        if _package(home) in _ONE_PER_PROCESS:
            return True
        if is_own(home):
            if not _ONE_PER_PROCESS.isdisjoint(_imports(each, names)):
                return True
            new = {id(part): part for part in _parts(each, names) if id(part) not in seen}
            seen.update(new)
            found += new.values()
    return False


def _imports(function: Any, names: set[str]) -> Iterator[str]:
    if not _ONE_PER_PROCESS.isdisjoint(map(_package, names)):  # which is quicker to tell
        steps = dis.get_instructions(function)
        yield from (_package(step.argval) for step in steps if step.opname == "IMPORT_NAME")


def _parts(thing: Any, names: set[str]) -> list[Any]:
    """What this function, class, module or object refers to."""
    if type(thing) is FunctionType:
        used = [thing.__globals__[name] for name in names & thing.__globals__.keys()]
        return used + [sys.modules[name] for name in names & sys.modules.keys()]
    own = _attributes(thing)
    own = [part.__func__ if type(part) in (classmethod, staticmethod) else part for part in own]
    return own + list(thing.__bases__ if isinstance(thing, type) else [type(thing)])


def _attributes(thing: Any) -> list[Any]:
    """Their values. After `vars` of an instance, Python would be slower to reach them for good."""
    if isinstance(thing, type | ModuleType):
        return list(vars(thing).values())
    found = gc.get_referents(thing)
    return found + [value for each in found if type(each) is dict for value in each.values()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_function(thing: Any) -> bool:
    kind = type(thing)
    return kind in (FunctionType, MethodType, partial) or (
        callable(thing) and is_users(sys.modules.get(kind.__module__))
    )


def _home(thing: Any) -> str:
    """The name of the module that it is, or that defines it."""
    kind = type(thing)
    if kind is FunctionType:
        return thing.__globals__.get("__name__", "")  # `wraps` changes its __module__
    if kind in (MethodType, partial):
        return _home(thing.__func__ if kind is MethodType else thing.func)
    if kind is ModuleType:
        return thing.__name__
    named = issubclass(kind, type | BuiltinFunctionType)
    return str((thing if named else kind).__module__)


def _package(module: str) -> str:
    return module.partition(".")[0]
