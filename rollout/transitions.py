"""`Rollout`: one flat table of transitions, and how to select from it and join several."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from rollout import tree
from rollout._table import lazy
from rollout.batch import Batch, Infos

C = TypeVar("C", bound="Columns")


@dataclass(eq=False)
class Columns:
    """A dataclass whose fields all have one row each."""

    def __getitem__(self: C, rows: Any) -> C:
        columns = (getattr(self, f.name) for f in fields(self))
        return type(self)(
            *(c.take(rows) if isinstance(c, Infos) else tree.take(c, rows) for c in columns)
        )

    @classmethod
    def join(cls: type[C], parts: Sequence[C]) -> C:
        def joined(columns: list[Any]) -> Any:
            if isinstance(columns[0], Infos):
                return Infos([blob for infos in columns for blob in infos.blobs])
            return None if any(column is None for column in columns) else tree.join(columns)

        parts = [part for part in parts if len(part)] or parts[:1]  # type: ignore[arg-type]
        return cls(*(joined([getattr(part, f.name) for part in parts]) for f in fields(cls)))


@dataclass(eq=False)
class Episodes(Columns):
    """One entry per life that ended by itself. Returns and lengths count all of the life."""

    env_id: np.ndarray
    agent: np.ndarray
    life: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    infos: Infos  # of the final step

    def __len__(self) -> int:
        return len(self.env_id)


@dataclass(eq=False)
class Tails(Columns):
    """The successors that are in no row: one for each row whose `next_row` is -1, in row order."""

    obs: Any
    state: Any  # the policy's recurrent state, or None
    infos: Infos
    agent_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.agent_ids)


_COLUMNS = (
    *("obs", "action", "reward", "terminated", "truncated", "env_id", "agent", "t"),
    *("life", "step", "extras", "infos"),
)


@dataclass(eq=False, repr=False, kw_only=True)
class Rollout:
    """Transitions, ordered by (`t`, `env_id`, `agent`); see docs/collector.md."""

    obs: Any
    action: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    env_id: np.ndarray
    agent: np.ndarray
    t: np.ndarray
    life: np.ndarray
    step: np.ndarray
    next_row: np.ndarray
    extras: dict[str, Any]
    infos: dict[str, np.ndarray]
    #: The tails and episodes, or a function that works them out, since a minibatch seldom asks.
    ends: tuple[Tails, Episodes] | Callable[[], tuple[Tails, Episodes]]
    #: Equal for rollouts whose `t` counts from the same start.
    clock: int = field(default_factory=lambda: uuid.uuid4().int)

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"<Rollout of {len(self)} transitions>"

    def __getstate__(self) -> dict[str, Any]:
        self._ends()
        return {f.name: getattr(self, f.name) for f in fields(self)}

    @property
    def tails(self) -> Tails:
        return self._ends()[0]

    @property
    def episodes(self) -> Episodes:
        return self._ends()[1]

    @lazy
    def next_obs(self) -> Any:
        return self._successors(np.arange(len(self)))

    @lazy
    def bootstrap_rows(self) -> np.ndarray:
        """The rows that have no next row and did not terminate."""
        return np.flatnonzero((self.next_row < 0) & ~self.terminated)

    @lazy
    def bootstrap(self) -> Batch:
        """The successors of `bootstrap_rows`, as a policy would get them."""
        rows = self.bootstrap_rows
        tails = self.tails[self._tail_of(rows)]
        return Batch.of(
            obs=tails.obs,
            state=tails.state,
            infos=tails.infos,
            agent_ids=tails.agent_ids.tolist(),
            env_id=self.env_id[rows],
            agent=self.agent[rows],
            life=self.life[rows],
            step=self.step[rows] + 1,
            first=np.zeros(len(rows), bool),
        )

    def __getitem__(self, selection: Any) -> "Rollout":
        """The rows that an index, slice, index array or mask selects, linked among themselves."""
        rows = np.atleast_1d(self._numbers[selection])
        next_row = _find(self.next_row[rows], rows)
        return Rollout(
            **{name: tree.take(getattr(self, name), rows) for name in _COLUMNS},
            next_row=next_row,
            ends=lambda: self._ends_of(rows[next_row < 0]),
            clock=self.clock,
        )

    @lazy
    def _numbers(self) -> np.ndarray:
        return np.arange(len(self))

    def _ends(self) -> tuple[Tails, Episodes]:
        if callable(self.ends):
            self.ends = self.ends()
        return self.ends

    def _tail_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.flatnonzero(self.next_row < 0), rows)

    def _successors(self, rows: np.ndarray) -> Any:
        last = self.next_row[rows] < 0
        inner, outer = self.next_row[rows], self._tail_of(rows[last])

        def gather(own: Any, tails: Any) -> Any:
            if isinstance(own, np.ndarray) and own.dtype == tails.dtype:
                successors = own[inner]
                successors[last] = tails[outer]
                return successors
            both = tree.join([own[inner[~last]], tails[outer]])
            return both[np.argsort(np.argsort(last, kind="stable"))]

        return tree.map_leaves(gather, self.obs, self.tails.obs)

    def _ends_of(self, last_rows: np.ndarray) -> tuple[Tails, Episodes]:
        known = self.next_row[last_rows] < 0
        if known.all():
            tails = self.tails[self._tail_of(last_rows)]
        else:  # the state and infos of a successor that was in a row have not been kept
            infos = np.full(len(last_rows), b"", object)
            infos[known] = self.tails.infos.take(self._tail_of(last_rows[known])).blobs
            names = self.tails.agent_ids[_find(self.life[last_rows], self.life[self.next_row < 0])]
            tails = Tails(self._successors(last_rows), None, Infos(infos.tolist()), names)
        return tails, _episodes_of(self.episodes, self.life[last_rows], self.step[last_rows])


def concat(rollouts: Iterable[Any]) -> Any:
    """Join rollouts, or dicts of them by role, and link the lives that go on from one to another.

    An env's `t` goes on counting, so consecutive calls join into what one longer call gives.
    """
    parts = list(rollouts)
    if not parts:
        raise ValueError("expected at least one rollout, found none")
    if isinstance(parts[0], Mapping):
        return {role: concat(each) for role, each in _on_one_clock(parts).items()}
    parts = [part for part in parts if len(part)] or parts[:1]
    for name in ("extras", "infos"):
        keys = [sorted(getattr(part, name)) for part in parts]
        if any(found != keys[0] for found in keys):
            raise ValueError(f"expected the same {name} in every rollout, found {keys}")
    columns = {name: tree.join([getattr(part, name) for part in parts]) for name in _COLUMNS}
    starts = np.cumsum([0] + [len(part) for part in parts])
    links = zip(parts, starts[:-1], strict=True)
    next_row = tree.join([np.where(p.next_row < 0, -1, p.next_row + start) for p, start in links])
    had_tail = np.flatnonzero(next_row < 0)
    _relink(next_row, columns)
    tails = Tails.join([part.tails for part in parts])
    columns["t"] = _continued_clocks(parts, columns["env_id"], starts)
    order = np.lexsort((columns["agent"], columns["env_id"], columns["t"]))
    if (np.diff(order) < 0).any():
        for name in columns:  # one at a time, to hold no more than one twice
            columns[name] = tree.take(columns[name], order)
        next_row = np.append(np.argsort(order), -1)[next_row[order]]
    last = next_row < 0
    tails = tails[np.searchsorted(had_tail, order[last])]
    episodes = Episodes.join([part.episodes for part in parts])
    ends = tails, _episodes_of(episodes, columns["life"][last], columns["step"][last])
    return Rollout(**columns, next_row=next_row, ends=ends)


def _relink(next_row: np.ndarray, columns: dict[str, Any]) -> None:
    loose = np.flatnonzero((next_row < 0) & ~columns["terminated"] & ~columns["truncated"])
    unlinked = columns["step"] > 0
    unlinked[next_row[next_row >= 0]] = False
    heads = np.flatnonzero(unlinked)
    life, step = columns["life"], columns["step"]
    found = _find(_keys(life[loose], step[loose] + 1), _keys(life[heads], step[heads]))
    next_row[loose] = np.append(heads, -1)[found]


def _on_one_clock(parts: list[Mapping[Any, Rollout]]) -> dict[Any, list[Rollout]]:
    """Each role's rollouts, with `t` continued over all roles: one may miss an env's last steps."""
    roles = [role for part in parts for role in part]
    flat = [replace(r, clock=min(o.clock for o in p.values())) for p in parts for r in p.values()]
    starts = np.cumsum([0] + [len(each) for each in flat])
    clocks = _continued_clocks(flat, np.concatenate([each.env_id for each in flat]), starts)
    by_role: dict[Any, list[Rollout]] = {}
    for role, each, t in zip(roles, flat, np.split(clocks, starts[1:-1]), strict=True):
        by_role.setdefault(role, []).append(replace(each, t=t, clock=0))
    return by_role


def _continued_clocks(parts: list[Rollout], env_id: np.ndarray, starts: np.ndarray) -> np.ndarray:
    envs, env_index = np.unique(env_id, return_inverse=True)
    reached = np.zeros(len(envs), np.int64)
    shifts: dict[int, np.ndarray] = {}
    clocks = []
    for part, start in zip(parts, starts[:-1], strict=True):
        index = env_index[start : start + len(part)]
        clocks.append(part.t + shifts.setdefault(part.clock, reached.copy())[index])
        np.maximum.at(reached, index, clocks[-1] + 1)
    return np.concatenate(clocks)


def _episodes_of(episodes: Episodes, life: np.ndarray, step: np.ndarray) -> Episodes:
    """Those whose final step is among these rows, in their order."""
    found = _find(_keys(life, step + 1), _keys(episodes.life, episodes.lengths))
    return episodes[found[found >= 0]]


def _keys(life: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.column_stack([life, step]).astype(np.int64).view("V16").ravel()


def _find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of `wanted` is in `among`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among)
    found = order[np.searchsorted(among, wanted, sorter=order) % len(among)]
    return np.where(among[found] == wanted, found, -1)
