"""What `Pool.recv` returns: who must act now, and what the earlier actions led to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, SupportsIndex, TypeVar, overload

import numpy as np

from rollout import _tree as tree
from rollout._codec.values import dump, load, load_dicts, pick, place_of
from rollout._data.metrics import Metric, merged
from rollout._data.rows import Rows
from rollout._data.table import OverRows, lazy
from rollout.errors import AbsentInfo

T = TypeVar("T", bound="Table")
InfoKeys = Iterable[str] | Mapping[str, Any]  # names, or names with their defaults
REQUIRED: Any = object()  # as a default: the key must be there


class Tables(Protocol):
    """What batches are made from: the rows of each role."""

    @property
    def acting(self) -> list[Rows]: ...
    @property
    def outcomes(self) -> list[Rows]: ...
    @property
    def has_cuts(self) -> bool: ...
    def cut(self, role: int) -> Rows: ...
    @property
    def has_unplayed(self) -> bool: ...
    def unplayed(self, role: int) -> Rows: ...


def key_defaults(info_keys: InfoKeys) -> dict[str, Any]:
    """Each key with its default; `REQUIRED` for those that are given as a list."""
    if isinstance(info_keys, str):
        raise TypeError("expected info_keys to be a list of names, found a str")
    return dict(info_keys) if isinstance(info_keys, Mapping) else dict.fromkeys(info_keys, REQUIRED)


def pick_path(blobs: list[bytes], path: str, default: Any) -> list[Any]:
    """A key that has dots itself, such as "TimeLimit.truncated", comes before a nested one."""
    if "." not in path:
        return pick(blobs, path, default)
    values = pick(blobs, path, REQUIRED)
    for head, rest in _splits(path):
        for row, parent in enumerate(pick(blobs, head, None)):
            if parent is not None and values[row] is REQUIRED:
                values[row] = _nested(parent, rest)
    return [default if value is REQUIRED else value for value in values]


def _nested(parent: Any, path: str) -> Any:
    if not isinstance(parent, Mapping):
        return REQUIRED
    deeper = (_nested(parent.get(head), rest) for head, rest in _splits(path))
    return (
        parent[path] if path in parent else next((v for v in deeper if v is not REQUIRED), REQUIRED)
    )


def _splits(path: str) -> list[tuple[str, str]]:
    return [(path[:at], path[at + 1 :]) for at, letter in enumerate(path) if letter == "."]


def _column(name: str) -> "lazy[np.ndarray]":
    return lazy(name)


class Infos(Sequence[dict[str, Any]]):
    """A dict per row, as `infos[i]`. They stay encoded until asked for; `column` builds none."""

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

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._dicts[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._dicts)

    def __repr__(self) -> str:
        return f"Infos({self._dicts!r})"

    def take(self, rows: Any) -> "Infos":
        return Infos([self.blobs[row] for row in tree.row_numbers(rows, len(self)).tolist()])

    def values(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """Each row's value for a key or a path like "episode.r". Else `default` or `KeyError`."""
        values = pick_path(self.blobs, key, default)
        if (row := place_of(REQUIRED, values)) >= 0:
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
        """Each row's info."""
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


class Standings(Table):
    """How lives stand. `env_id`, `agent`, `life` and `step` are as in a `Batch`.

    Attributes:
        terminated: Whether the task has ended for the agent.
        truncated: Whether the env has stopped the life, as at a time limit.
        episode_over: Whether the episode has ended for the whole env.
    """

    terminated = _column("terminated")
    truncated = _column("truncated")
    episode_over = _column("episode_over")
    _monitored = _column("monitored")
    _mid_game = _column("mid_game")

    @lazy
    def returns(self) -> np.ndarray:
        """Of the life so far."""
        return self._rows.returns()


class Outcomes(Standings):
    """What actions led to. It has the columns of `Standings`, whose `step` counts this one too.

    Attributes:
        next_global_state: The global state that goes with `next_obs`, or None.
    """

    next_global_state = lazy(lambda table: table._rows.global_states())

    @lazy
    def reward(self) -> np.ndarray:
        """In float64."""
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
    """Lives that a restart, reset or removal ended with no final step.

    `env_id`, `agent`, `life`, `step` and `global_state` are as in a `Batch`.
    """

    global_state = lazy(lambda table: table._rows.global_states())

    @lazy
    def obs(self) -> Any:
        """The last observation of each."""
        return self._rows.observations()

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.env_id.tolist(), self.agent.tolist(), strict=True)


class Batch(Table):
    """The rows that must act now. An env appears at most once, with all its acting agents.

    Everything in it belongs to the caller: it is writable, never overwritten, and valid after the
    pool has closed. Read `outcomes` first, then `cut`, then the new rows.

    Attributes:
        obs: Arrays of the shape `[rows, ...]`, nested as the space is.
        env_id: Each row's env.
        agent: The life's slot in its env. A new life takes the lowest free one, so it is no
            identity.
        life: The life's id, which derives from the seed. A pool never reuses one.
        step: The life's steps so far.
        first: Whether the row starts its life.
        state: What a `Collector`'s policy returned at the life's last step. It is zeros where
            `first`, and None until the policy has returned some.
    """

    __module__ = "rollout"  # so that pickles name no private module

    first = _column("first")
    state: Any = None

    def __init__(self, delivery: Tables, role: int) -> None:
        self._delivery = delivery
        self._role = role
        self._rows = rows = delivery.acting[role]
        self.obs = rows.observations()

    @lazy
    def global_state(self) -> Any:
        """The env's `state()` for each row, or None unless the pool has `global_state=True`."""
        return self._rows.global_states()

    @lazy
    def unplayed(self) -> Standings:
        """Lives of turn-based envs that ended before their first move."""
        return Standings(self._delivery.unplayed(self._role))

    @lazy
    def outcomes(self) -> Outcomes:
        """What earlier actions led to. In a turn-based game, a move may be many batches old."""
        return Outcomes(self._delivery.outcomes[self._role])

    @lazy
    def cut(self) -> Cut:
        """Lives that a restart, reset or removal ended with no final step."""
        return Cut(self._delivery.cut(self._role))

    @lazy
    def probes(self) -> dict[int, Any]:
        """By env id, the probe's latest result."""
        return self.outcomes.probes | self._probes()

    @lazy
    def metrics(self) -> dict[str, Metric]:
        """By name, a summary of what the envs reported in `info["metrics"]`.

        An env reports a dict such as `{"goals": 1}`. A value may also be (count, sum, min, max).
        """
        # A row that is not first shares its info with its outcome.
        infos = self.outcomes.infos.blobs + self.infos.take(self._rows.column("first")).blobs
        return merged(pick(infos, "metrics", None))
