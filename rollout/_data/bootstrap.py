"""The `Batch` of a rollout's last successors. What the rollout does not hold is an error."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.values import dump, load_dicts
from rollout._data.batch import REQUIRED, Batch, Infos
from rollout._data.containers import Containers, restored
from rollout._data.ends import Tails
from rollout._data.table import lazy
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


class NotInBootstrap(UsageError, AttributeError):
    """An attribute that only a pool's batches have."""


def _refused(kind: type[UsageError], message: str) -> Any:
    def refuse(_: Any) -> None:
        raise kind(message)

    return lazy(refuse)


def _never_stored(name: str) -> Any:
    return _refused(NotInBootstrap, f"bootstrap has no {name}: a Rollout does not store them")


class Bootstrap(Batch):
    """An instance has its own `state` and `infos` if they are known."""

    state = _refused(UsageError, _NO_STATE)
    infos = _refused(UsageError, _NO_INFOS.format("bootstrap.infos"))
    outcomes = _never_stored("outcomes")
    cut = _never_stored("cut lives")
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
    """The rows in `partial` have only the `keys`; whether they had any other is unknown."""

    def __init__(self, blobs: list[bytes], partial: np.ndarray, keys: list[str]) -> None:
        super().__init__(blobs)
        self._partial = partial
        self._keys = keys

    @lazy
    def _dicts(self) -> list[dict[str, Any]]:
        pairs = zip(load_dicts(self.blobs), self._partial, strict=True)
        return [_PartialInfo(info) if partial else info for info, partial in pairs]

    def take(self, rows: Any) -> Infos:
        return PartialInfos(super().take(rows).blobs, self._partial[rows], self._keys)

    def values(self, key: str, default: Any = REQUIRED) -> list[Any]:
        if self._partial.any():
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
