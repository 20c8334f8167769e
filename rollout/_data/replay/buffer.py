"""`Replay`: keeps the latest transitions, and samples n-step ones."""

import copy
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollout._data.counts import count
from rollout._data.replay import file
from rollout._data.replay.fields import FrameStack
from rollout._data.replay.ring import Draws
from rollout._data.replay.store import Sample, Store
from rollout._data.transitions import Rollout
from rollout.errors import UsageError


class Replay:
    """A buffer of the latest `capacity` transitions; see docs/recipes/off-policy.md.

    Observations and actions may nest and be ragged, and each observation is stored once. Rows of
    different rollouts are linked, in whatever order they come, if they have the same `origin` and
    `life`, consecutive steps and the same observation between them.

    Args:
        n_step: The steps that a sample spans. It has fewer only where its life ends, or the later
            rows have not come.
        frame_stack: How many frames each observation stacks, or a dict of that for some of its
            keys. Each frame is then stored once. They may lie along any axis, oldest first.
        seed: For `sample`.
    """

    __module__ = "rollout"  # so that pickles name no private module

    def __init__(
        self,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: FrameStack = None,
        seed: int | None = None,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"expected gamma from 0 to 1, found {gamma}")
        self._capacity = count("capacity", capacity)
        self._n_step, self._gamma = count("n_step", n_step), float(gamma)
        self._frame_stack = 1 if frame_stack is None else _depths(frame_stack)
        self._draws = Draws(int(np.random.default_rng(seed).integers(2**63)))
        self._store: Store | None = None  # the first rollout gives it its shapes

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def n_step(self) -> int:
        return self._n_step

    @property
    def gamma(self) -> float:
        return self._gamma

    def __len__(self) -> int:
        return 0 if self._store is None else self._store.size

    def __repr__(self) -> str:
        return f"<Replay of {len(self)} transitions, with room for {self.capacity}>"

    def add(self, data: Rollout | Iterable[Rollout]) -> None:
        """Copy the rows of a rollout, or of each in a dataset, over the oldest ones.

        Raises:
            ValueError: A rollout's columns are unlike the first one's, or its observations are no
                stacks of `frame_stack` frames. None of its rows has been added.
        """
        for each in (data,) if isinstance(data, Rollout) else _several(data):
            if not isinstance(each, Rollout):
                raise _not_a_rollout(each)
            if len(each):
                store = self._store or Store.like(each, self._capacity, self._frame_stack)
                store.add(each)
                self._store = store

    def sample(self, n: int) -> Sample | Any:
        """`n` transitions, drawn uniformly and with replacement. Their arrays are the caller's.

        If the rollouts have a global state, `global_state` and `next_global_state` follow the rest.
        """
        if self._store is None:
            raise UsageError("the Replay is empty: add() a rollout before sample()")
        return self._store.sample(count("n", n, least=0), self._draws, self._n_step, self._gamma)

    def state_dict(self) -> dict[str, Any]:
        """A copy of its rows and its generator, as plain data for a checkpoint.

        A buffer that fills much of the memory needs `save`, which makes no copy.
        """
        return {"npz": file.pieces(self.__getstate__())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace its rows and its generator. It keeps its own `n_step` and `gamma`.

        A state may hold pickles, so load only your own.

        Raises:
            ValueError: It is no such state, or has another `capacity` or `frame_stack`.
        """
        if not isinstance(state, Mapping) or "npz" not in state:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"expected what a Replay's state_dict() gave, found {found}")
        saved = file.read(io.BytesIO(b"".join(state["npz"])), "the state", True, self._restored)
        for name in "capacity", "frame_stack":
            if (own := getattr(self, f"_{name}")) != (other := getattr(saved, f"_{name}")):
                raise ValueError(f"expected the state of a Replay with {name} {own}, found {other}")
        self._store, self._draws = saved._store, saved._draws

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all of it to one file, which replaces an older one only once it is whole."""
        file.write(Path(path), self.__getstate__())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> "Replay":
        """The buffer that `save` wrote. It goes on as that would have, with the same samples.

        Python objects among the observations or actions need `allow_pickle`, which lets the file
        run code.

        Raises:
            ValueError: The file is damaged, of another kind or version, or needs `allow_pickle`.
        """
        with Path(path).open("rb") as opened:
            return file.read(opened, path, allow_pickle, cls._restored)

    @classmethod
    def _restored(cls, state: dict[str, Any]) -> "Replay":
        replay = cls.__new__(cls)
        replay.__setstate__(state)
        return replay

    def __getstate__(self) -> dict[str, Any]:
        names = "capacity", "n_step", "gamma", "frame_stack"
        return {
            "settings": {name: getattr(self, f"_{name}") for name in names},
            "draws": self._draws.state,
            "store": self._store and self._store.state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Replay.__init__(self, **state["settings"])
        self._draws.state = state["draws"]
        if stored := state["store"]:
            self._store = Store.restored(stored, self._capacity, self._frame_stack)

    def __copy__(self) -> "Replay":
        return copy.deepcopy(self)  # two buffers cannot share their frames


def _several(data: Any) -> Iterable[Any]:
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise _not_a_rollout(data)
    return data


def _not_a_rollout(found: Any) -> TypeError:
    advice = "; with roles, keep a Replay for each" if isinstance(found, Mapping) else ""
    return TypeError(f"expected a Rollout, found {type(found).__name__}{advice}")


def _depths(frame_stack: Any) -> Any:
    if isinstance(frame_stack, Mapping):
        return {key: _depths(depth) for key, depth in frame_stack.items()}
    return count("frame_stack", frame_stack)
