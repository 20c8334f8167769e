"""The successor of each life's last row in a rollout, and `Rollout.bootstrap`, a batch of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.values import dump, load_dicts
from rollout._data.batch import REQUIRED, Batch, Infos
from rollout._data.episodes import Columns
from rollout._data.snapshots import Containers, form, restored
from rollout._data.table import lazy
from rollout._tree import Tree
from rollout.errors import UsageError

_NO_STATE = (
    "bootstrap.state is unknown: the rollout is a selection that leaves out the successor of one "
    "of its rows, or holds states of different shapes. Bootstrap from the rollout that collect() "
    "returned, or store the state in extras"
)
_NO_INFOS = (
    "{} is unknown: the rollout is a selection that leaves out the successor of one of its rows, "
    "and only the keys in the Collector's info_keys are stored for every row"
)


@dataclass(eq=False)
class Tails(Columns):
    """The successors that are in no row: one for each row whose `next_row` is -1, in row order."""

    obs: Any
    state: Any  # the policy's recurrent state in plain dicts and tuples, or None
    infos: Infos
    agent_ids: np.ndarray
    origin: Any = 0  # names the pool, since pools with one seed have the same life ids
    # Neither is stored per row, so a selection loses those of a successor that it leaves out.
    state_lost: Any = False
    infos_lost: Any = False

    def __post_init__(self) -> None:
        self.origin = np.full(len(self), self.origin, np.int64)
        self.state_lost = np.full(len(self), self.state_lost, bool)
        self.infos_lost = np.full(len(self), self.infos_lost, bool)

    def __len__(self) -> int:
        return len(self.agent_ids)

    @classmethod
    def join(cls, parts: Sequence["Tails"]) -> "Tails":
        joined = super().join([replace(part, state=None) for part in parts])
        joined.state, misfits = join_states([(len(part), part.state) for part in parts])
        joined.state_lost |= misfits
        return joined

    def of_lives(self, numbers: np.ndarray, obs: Any, earlier: np.ndarray) -> "Tails":
        """Tails with `obs` for the lives of these, which stop at an `earlier` step or the same."""
        state = None
        if not (len(earlier) and earlier.all()):
            state = tree.select(self.state, numbers)
            for leaf in tree.leaves(state) if earlier.any() else ():
                leaf[earlier] = 0
        pairs = zip(numbers.tolist(), earlier.tolist(), strict=True)
        return Tails(
            obs,
            state,
            Infos([b"" if lost else self.infos.blobs[number] for number, lost in pairs]),
            tree.select(self.agent_ids, numbers),
            self.origin[numbers],
            self.state_lost[numbers] | (earlier & (self.state is not None)),
            self.infos_lost[numbers] | earlier,
        )


def join_states(parts: Sequence[tuple[int, Tree]]) -> tuple[Tree, np.ndarray]:
    """Join states of so many rows each, in the form of the last; None stands for zeros.

    Also returns which rows had a state of another form, as from another policy, and lost it.
    """
    model = latest_state(parts)
    fits = [state is not None and form(state) == form(model) for _, state in parts]
    lost = [state is not None and not fit for (_, state), fit in zip(parts, fits, strict=True)]
    states = [
        state if fit else tree.map_leaves(partial(zero_rows, rows=rows), model)
        for (rows, state), fit in zip(parts, fits, strict=True)
    ]
    return tree.join(states or [None]), np.repeat(
        np.array(lost, bool), np.array([n for n, _ in parts], int)
    )


def latest_state(parts: Sequence[tuple[int, Tree]]) -> Tree:
    """The last that has rows, or else the last that is not None."""
    given = sorted((part for part in parts if part[1] is not None), key=lambda part: part[0] > 0)
    return given[-1][1] if given else None


def zero_rows(like: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), like.dtype)


class NotInBootstrap(UsageError, AttributeError):
    """An attribute that only a pool's batches have."""


def _refused(kind: type[UsageError], message: str) -> Any:
    def refuse(_: Any) -> None:
        raise kind(message)

    return lazy(refuse)


def _never_stored(name: str) -> Any:
    return _refused(NotInBootstrap, f"bootstrap has no {name}: a Rollout does not store them")


class Bootstrap(Batch):
    """What the rollout does not hold is an error. An instance may have `state` and `infos`."""

    state = _refused(UsageError, _NO_STATE)
    infos = _refused(UsageError, _NO_INFOS.format("bootstrap.infos"))
    outcomes = _never_stored("outcomes")
    cut = _never_stored("cut lives")
    unplayed = _never_stored("unplayed lives")
    probes = _never_stored("probes")
    metrics = _never_stored("metrics")

    @classmethod
    def of_tails(
        cls, tails: Tails, containers: Containers, step_infos: dict[str, Any], **columns: Any
    ) -> "Bootstrap":
        """`step_infos` are the info columns of the steps that led to the tails."""
        batch = cls.of(**columns, obs=tails.obs, agent_ids=tails.agent_ids.tolist())
        batch.first = np.zeros(len(tails), bool)
        if not tails.state_lost.any():
            batch.state = restored(containers, tails.state)
        if not tails.infos_lost.any():
            batch.infos = tails.infos
        elif step_infos:
            blobs = list(tails.infos.blobs)
            for row in np.flatnonzero(tails.infos_lost).tolist():
                blobs[row] = dump(tree.take(step_infos, row))
            batch.infos = PartialInfos(blobs, tails.infos_lost, list(step_infos))
        return batch


class PartialInfos(Infos):
    """The `incomplete` rows have only the `keys`; whether they had any other is unknown."""

    def __init__(self, blobs: list[bytes], incomplete: np.ndarray, keys: list[str]) -> None:
        super().__init__(blobs)
        self._incomplete = incomplete
        self._keys = keys

    @lazy
    def _dicts(self) -> list[dict[str, Any]]:
        pairs = zip(load_dicts(self.blobs), self._incomplete, strict=True)
        return [_PartialInfo(info) if incomplete else info for info, incomplete in pairs]

    def take(self, rows: Any) -> Infos:
        return PartialInfos(super().take(rows).blobs, self._incomplete[rows], self._keys)

    def values(self, key: str, default: Any = REQUIRED) -> list[Any]:
        if self._incomplete.any():
            _need(key, self._keys)
        return super().values(key, default)


class _PartialInfo(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        _need(key, ())

    def __contains__(self, key: object) -> bool:
        _need(key, self.keys())
        return True

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


def _need(key: object, known: Collection[str]) -> None:
    if key not in known:
        raise UsageError(_NO_INFOS.format(f"the info {key!r} in bootstrap"))
