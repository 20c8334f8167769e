"""What `Pool.recv` returns: who must act now, and what the earlier actions led to."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rollout import tree
from rollout._delivery import Delivery
from rollout._rows import Rows
from rollout._table import OverRows, lazy
from rollout._values import dump, load, load_dicts, pick
from rollout.errors import AbsentInfo

T = TypeVar("T", bound="Table")
REQUIRED: Any = object()  # as a default: the key must be there


def _column(name: str) -> "lazy[np.ndarray]":
    return lazy(lambda table: table._rows.column(name))


class Infos(Sequence[dict[str, Any]]):
    """A dict per row. They stay encoded until asked for; `column` builds none of them."""

    def __init__(self, blobs: list[bytes]) -> None:
        self.blobs = blobs

    @classmethod
    def of(cls, infos: Iterable[dict[str, Any]]) -> "Infos":
        return cls([dump(info) if info else b"" for info in infos])

    @lazy
    def _dicts(self) -> list[dict[str, Any]]:
        return load_dicts(self.blobs)

    def __len__(self) -> int:
        return len(self.blobs)

    def __getitem__(self, index: Any) -> Any:
        return self._dicts[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._dicts)

    def __repr__(self) -> str:
        return f"Infos({self._dicts!r})"

    def take(self, rows: Any) -> "Infos":
        return Infos(tree.objects(self.blobs)[rows].tolist())

    def values(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """One key's value in each row, exactly as the env gave it."""
        values = pick(self.blobs, key, default)
        if default is REQUIRED:
            for row, value in enumerate(values):
                if value is REQUIRED:
                    raise AbsentInfo(f"the info of row {row} has no {key!r}; pass a default for it")
        return values

    def column(self, key: str, default: Any = REQUIRED) -> np.ndarray:
        """The same as one array. It holds objects if the values are not numbers of one shape."""
        values = self.values(key, default)
        if np.isscalar(default) and default is not REQUIRED:
            shape = next((v.shape for v in values if isinstance(v, np.ndarray)), ())
            filler = np.full(shape, default) if shape else default
            values = [filler if value is default else value for value in values]
        return tree.column(values)


class Metric(NamedTuple):
    count: int  # type: ignore[assignment]
    sum: float
    min: float
    max: float


class Table(OverRows):
    """Columns that have a row each, built from the workers' records when first asked for."""

    env_id = _column("env_id")
    agent = _column("agent")
    life = _column("life")
    step = _column("step")

    @classmethod
    def of(cls: type[T], **columns: Any) -> T:
        """A table of ready-made columns."""
        table = cls.__new__(cls)
        table._rows = range(len(columns["env_id"]))
        vars(table).update(columns)
        return table

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"

    def __reduce__(self) -> tuple[Any, ...]:
        names = dir(self) if isinstance(self._rows, Rows) else vars(self)
        columns = {name: getattr(self, name) for name in names if name[0] != "_" and name != "of"}
        return partial(self.of, **columns), ()

    @lazy
    def infos(self) -> Infos:
        return Infos(self._rows.blobs("info"))

    @lazy
    def agent_ids(self) -> list[Any]:
        """The env's own names for its agents; 0 where it has one."""
        return [load(blob) if blob else 0 for blob in self._rows.blobs("name")]

    def _probes(self) -> dict[int, Any]:
        blobs = dict(
            zip(self._rows.column("env_id").tolist(), self._rows.blobs("probe"), strict=True)
        )
        return {env_id: load(blob) for env_id, blob in blobs.items() if blob}


class Outcomes(Table):
    """What actions led to. `step` counts the steps of the life, this one included."""

    terminated = _column("terminated")
    truncated = _column("truncated")
    episode_over = _column("episode_over")  # for the whole env, not just this agent
    returns = _column("total")  # of the life so far

    @lazy
    def reward(self) -> np.ndarray:
        return self._rows.rewards()

    @lazy
    def next_obs(self) -> Any:
        """The true successor, also at an episode's end."""
        return self._rows.observations()

    @lazy
    def probes(self) -> dict[int, Any]:
        """By env id, the probe's result after the step and before any reset."""
        return self._probes()


class Cut(Table):
    """Lives that a restart, reset or removal ended with no final step."""

    @lazy
    def obs(self) -> Any:
        """The last observation of each."""
        return self._rows.observations()

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.env_id.tolist(), self.agent.tolist(), strict=True)


class Batch(Table):
    """The rows that must act now. Everything in it belongs to the caller."""

    first = _column("first")
    state: Any = None

    def __init__(self, delivery: Delivery, role: int) -> None:
        self._delivery = delivery
        self._role = role
        self._rows = rows = delivery.acting[role]
        self.obs = rows.observations()

    @lazy
    def outcomes(self) -> Outcomes:
        return Outcomes(self._delivery.outcomes[self._role])

    @lazy
    def cut(self) -> Cut:
        return Cut(self._delivery.cut(self._role))

    @lazy
    def probes(self) -> dict[int, Any]:
        """By env id, the probe's latest result."""
        return self.outcomes.probes | self._probes()

    @lazy
    def metrics(self) -> dict[str, Metric]:
        """What the envs reported in `info["metrics"]`: numbers, or (count, sum, min, max)."""
        # A row that is not first shares its info with its outcome.
        infos = self.outcomes.infos.blobs + self.infos.take(self._rows.column("first")).blobs
        merged: dict[str, Metric] = {}
        for reported in pick(infos, "metrics", None):
            for name, value in reported.items() if isinstance(reported, Mapping) else ():
                if isinstance(value, Real | np.bool_):
                    value = 1, value, value, value
                elif not isinstance(value, tuple) or len(value) != 4:
                    continue
                count, total, least, most = merged.get(name, (0, 0.0, math.inf, -math.inf))
                merged[name] = Metric(
                    count + int(value[0]),
                    total + float(value[1]),
                    min(least, float(value[2])),
                    max(most, float(value[3])),
                )
        return merged
