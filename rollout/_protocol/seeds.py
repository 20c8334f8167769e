"""Seeds and life ids, derived from (seed, env id, restart count)."""

import os
import random
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

Seed = int | Sequence[int | None] | np.ndarray | np.random.SeedSequence | None

_SEED_BITS = 31  # many simulators take a signed 32-bit seed
_STRIDE = 0x9E3779B1  # odd, so that no two envs of a pool share a seed
_LIVES_PER_ENV = 2**40


class Seeds:
    """A list gives the first seed of each of `env_ids`; everything else is derived."""

    def __init__(self, seed: Seed, env_ids: Sequence[int]) -> None:
        self._given: dict[int, int | None] = {}
        entropy: Any = seed
        if isinstance(seed, np.random.SeedSequence):
            entropy = seed.generate_state(4)
        elif isinstance(seed, Sequence | np.ndarray) and not isinstance(seed, str):
            if len(seed) != len(env_ids):
                raise ValueError(
                    f"expected a seed for each of {len(env_ids)} envs, found {len(seed)}"
                )
            self._given = dict(zip(env_ids, map(_checked, seed), strict=True))
            entropy = None if None in self._given.values() else list(self._given.values())
        else:
            entropy = _checked(seed)
        self._root = np.random.SeedSequence(entropy).generate_state(4)
        self._bases: dict[int, list[int]] = {}
        self._spawned = self._resumes = 0
        #: Tells this pool's lives from those of another pool with the same seed.
        self.origin = _new_origin()

    def state_dict(self) -> dict[str, Any]:
        return {
            "root": self._root.tolist(),
            "spawned": self._spawned,
            "resumes": self._resumes,
            "origin": self.origin,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from there, with seeds and life ids that have not been given out."""
        self._root, self._spawned = np.array(state["root"], np.uint32), state["spawned"]
        self._resumes = max(self._resumes, state["resumes"]) + 1
        self._given, self._bases, self.origin = {}, {}, _new_origin()

    def spawn(self) -> np.random.SeedSequence:
        """A seed for all envs that has not been used before."""
        self._spawned += 1
        return np.random.SeedSequence(self._root, spawn_key=[0, self._spawned])

    def for_env(self, env_id: int, restarts: int = 0) -> int | None:
        if not restarts and env_id in self._given:
            return self._given[env_id]
        return (self._base(restarts)[0] + env_id * _STRIDE) % 2**_SEED_BITS

    def for_worker(self, first_env_id: int, restarts: int) -> int:
        return (self._base(restarts)[1] + first_env_id * _STRIDE) % 2**32

    def first_life(self, env_id: int, restarts: int) -> int:
        """Lives count up from here. The start differs with the seed and at each restart."""
        return (self._base(restarts)[2] + env_id * _LIVES_PER_ENV) % 2**63

    def _base(self, restarts: int) -> list[int]:
        if restarts not in self._bases:
            key = [1, self._resumes, restarts] if self._resumes else [restarts]
            sequence = np.random.SeedSequence(self._root, spawn_key=key)
            self._bases[restarts] = sequence.generate_state(3, np.uint64).tolist()
        return self._bases[restarts]


def seed_global_generators(seed: int | None) -> None:
    """For envs that draw from `random` and `numpy.random`."""
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)


def seed_generators(seed: int) -> None:
    """For a policy: the same, and torch's if it has been imported."""
    seed_global_generators(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _new_origin() -> int:
    return int.from_bytes(os.urandom(8), "little") >> 1


def _checked(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral):
        raise TypeError(f"expected an integer seed, found {seed!r}")
    if int(seed) < 0:
        raise ValueError(f"expected a seed of 0 or more, found {seed}")
    return int(seed)
