"""Jobs that save and restore an env's place in a run. They get its slot, not only its driver."""

import io
import pickle
import random
import sys
from typing import Any, NamedTuple

import numpy as np

from rollout._codec.pickling import Pickler
from rollout._inheritance.import_hooks import after_import
from rollout._protocol.seeds import Seeds, seed_global_generators
from rollout.drivers.base import derives_from
from rollout.drivers.isolation import uses_process_wide_simulator


def seed_worker(seed: int, inline: bool = False) -> None:
    """Inline, torch's generator is the caller's."""
    seed_global_generators(seed)
    if not inline:
        after_import("torch", lambda torch: torch.manual_seed(seed))


class Reseed(NamedTuple):
    """Make the env's next reset like the first of a new worker."""

    seed: int | None
    first_life: int
    worker_seed: int
    inline: bool

    @classmethod
    def of(cls, seeds: Seeds, env_id: int, inline: bool) -> "Reseed":
        first_life, worker_seed = seeds.first_life(env_id, 0), seeds.for_worker(env_id, 0)
        return cls(seeds.for_env(env_id), first_life, worker_seed, inline)

    def on_slot(self, slot: Any) -> None:
        slot.seed, slot.next_life, slot.started = self.seed, self.first_life, False
        if slot.index == 0:
            seed_worker(self.worker_seed, self.inline)


class Save(NamedTuple):
    """Pickle the env in the middle of its episode."""

    inline: bool

    def on_slot(self, slot: Any) -> bytes:
        driver = slot.driver
        if uses_process_wide_simulator(driver.env):
            raise TypeError("its simulator keeps the world where no pickle reaches")
        file = io.BytesIO()
        pickler = _EnvPickler(file)
        pickler.driver = driver
        generators = _generators(self.inline) if slot.index == 0 else None
        try:
            pickler.dump((type(driver).__name__, vars(driver), slot.saved(), generators))
        except Exception as error:
            raise TypeError(f"{type(driver.env).__name__} cannot be pickled: {error}") from error
        return file.getvalue()


class Load(NamedTuple):
    """Unpickle it beside the env in use, which stays until every env has got this far."""

    pickled: bytes

    def on_slot(self, slot: Any) -> None:
        unpickler = _EnvUnpickler(io.BytesIO(self.pickled))
        unpickler.driver = slot.driver
        kind, *slot.loaded = unpickler.load()
        if kind != type(slot.driver).__name__:
            raise TypeError(f"expected the state of a {type(slot.driver).__name__}, found {kind}")


class GoOn(NamedTuple):
    """In place of a `set_state`'s state: put the loaded env in use, and show its rows again."""

    rows: dict[int, tuple[Any, ...]]  # by life: role, observation, info and global state

    def on_slot(self, slot: Any) -> None:
        (attributes, saved, generators), slot.loaded = slot.loaded, None
        slot.driver.close()
        slot.driver.__dict__ = attributes
        if generators is not None:
            _set_generators(*generators)
        slot.go_on(saved, self.rows)


class _EnvPickler(Pickler):
    driver: Any

    def persistent_id(self, obj: Any) -> str | None:
        return "driver" if obj is self.driver else None

    def reducer_override(self, obj: Any) -> Any:
        # These would pickle only their constructor's arguments, and come back as new envs.
        if derives_from(obj, "gymnasium", "EzPickle") or derives_from(obj, "gym", "EzPickle"):
            return object.__new__, (type(obj),), vars(obj), None, None, _set_attributes
        return super().reducer_override(obj)


class _EnvUnpickler(pickle.Unpickler):
    driver: Any

    def persistent_load(self, _: Any) -> Any:
        return self.driver


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def _generators(inline: bool) -> tuple[Any, ...]:
    torch = None if inline else sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()


def _set_generators(python: Any, numpy: Any, of_torch: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    if of_torch is not None:
        after_import("torch", lambda torch: torch.set_rng_state(torch.tensor(of_torch)))
