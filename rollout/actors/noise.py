"""Seeds the generators that a policy draws from, so that its copies explore differently."""

import gc
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from rollout._protocol.seeds import seed_generators

# Their globals hold none of the user's generators, and lead to most of the process.
_LIBRARIES = sys.stdlib_module_names | {
    *("gymnasium", "jax", "jaxlib", "numpy", "onnxruntime", "ray", "rollout", "torch")
}


def reseed(policy: Any, seed: np.random.SeedSequence) -> None:
    """The global generators, and each one that the policy holds or its code names."""
    numbers = np.random.default_rng(seed)
    seed_generators(int(numbers.integers(2**32)))
    torch = sys.modules.get("torch")
    seedable = (random.Random, torch.Generator) if torch else random.Random
    for found in _reachable(policy):
        if issubclass(type(found), np.random.BitGenerator):
            found.__init__(int(numbers.integers(2**63)))  # unlike `state`, also renews `spawn`
        elif issubclass(type(found), np.random.RandomState):
            found.set_state(found.get_state(legacy=False) | {"has_gauss": 0})  # one drawn ahead
        elif issubclass(type(found), seedable):
            seed_with = found.seed if isinstance(found, random.Random) else found.manual_seed
            seed_with(int(numbers.integers(2**63)))


def _reachable(root: Any) -> Iterator[Any]:
    seen, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _parts(value)


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)  # `isinstance` would wake up lazy proxies
    if kind is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return own if _is_library(value) else [*own, *_named_globals(value)]
    if issubclass(kind, type):
        return () if _is_library(value) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, ModuleType | FrameType):
        return ()
    if kind is np.ndarray:
        return value.ravel().tolist() if value.dtype.hasobject else ()
    return gc.get_referents(value)


def _is_library(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def _named_globals(function: FunctionType) -> Iterator[Any]:
    """Also those of other modules, such as `utils.rng`."""
    names, scopes, seen = list(_names(function.__code__)), [function.__globals__], set()
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not issubclass(type(value), ModuleType):
                yield value
            elif id(value) not in seen and value.__name__.partition(".")[0] not in _LIBRARIES:
                seen.add(id(value))
                scopes.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
