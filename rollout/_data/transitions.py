"""`Rollout`: one flat table of transitions, and how to select from it and join several."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, overload

import cloudpickle
import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Batch
from rollout._data.ends import match_episodes
from rollout._data.episodes import Episodes
from rollout._data.global_states import GlobalStates
from rollout._data.map_obs import map_obs
from rollout._data.next_obs import Successors
from rollout._data.sequences import Sequences, sequences
from rollout._data.snapshots import Containers
from rollout._data.table import lazy, lazy_columns
from rollout._data.tails import Bootstrap, Tails, latest_state
from rollout._os.pages import copy_on_write
from rollout._tree import Tree

_BESIDE_OBS = (
    *("action", "reward", "terminated", "truncated", "env_id", "agent", "t", "life", "step"),
    *("extras", "infos"),
)
_STORED = ("obs", *_BESIDE_OBS[:-2], "next_row", *_BESIDE_OBS[-2:])
_DERIVED = (
    "next_obs",
    "global_state",
    "next_global_state",
)  # built when read, and stored if edited


def new_clock() -> int:
    return int.from_bytes(os.urandom(16), "big")


@dataclass(eq=False, repr=False, kw_only=True)
class Rollout:
    """A table of transitions, ordered by (`t`, `env_id`, `agent`); see docs/rollouts.md.

    With a fixed number of agents, the columns of `collect(steps=T)` reshape to `[T, rows, ...]`.

    Attributes:
        obs: What the policy saw, nested as the space is.
        action: What it chose.
        reward: What that earned.
        terminated: Whether the task ended there.
        truncated: Whether the life was stopped or cut there.
        env_id: The row's env.
        agent: The life's slot in that env.
        t: The env's steps within the call. It is negative for a move of an earlier call.
        life: The life's id.
        step: The life's steps so far, across calls.
        next_row: The same life's next transition here, or -1.
        extras: What the policy returned as `Act.extras`.
        infos: A column for each of the collector's `info_keys`, from the info beside `next_obs`.
        moves: By env id, the moves that turn-based envs made, the open ones included.
    """

    __module__ = "rollout"  # so that pickles name no private module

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
    ends: tuple[Tails, Episodes]
    #: Equal for rollouts whose `t` counts from the same start.
    clock: int = field(default_factory=new_clock)
    #: Those of the policy's state.
    containers: Containers = None
    moves: dict[int, int] = field(default_factory=dict)
    global_states: GlobalStates | None = None
    #: By default, what `obs[next_row]` is now.
    successors: Successors = None  # type: ignore[assignment]
    _rows: ClassVar[Any]  # in a small one from a `Collector`: builds each column when it is read

    def __post_init__(self) -> None:
        if self.successors is None:
            self.obs, self.successors = Successors.among(self.obs, self.next_row)
        self._episode_numbers, self.episodes.row = match_episodes(self, self.episodes)

    def __len__(self) -> int:
        return len(self.next_row)

    def __repr__(self) -> str:
        return f"<Rollout of {len(self)} transitions>"

    def __getstate__(self) -> dict[str, Any]:
        data = self._with_current_ends()
        state = {name: getattr(data, name) for name in _STORED} | data._underivable()
        if data.global_states is not None:
            state |= data.global_states.to_columns()
        if data.moves:
            state["moves"] = data.moves
        containers = data.containers and cloudpickle.dumps(data.containers)  # of local classes too
        return state | {"ends": data.ends, "clock": data.clock, "containers": containers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        edited = {name: state.pop(name) for name in _DERIVED if name in state}
        state["global_states"] = GlobalStates.pop_from(state)
        if (env_next_obs := state.pop("env_next_obs", None)) is not None:
            linked = np.flatnonzero(state["next_row"] >= 0)
            inner = tree.select(env_next_obs, linked)
            state["successors"] = Successors.listed(inner, linked, state["next_row"])
        if state.get("containers"):
            state["containers"] = cloudpickle.loads(state["containers"])
        Rollout.__init__(self, **state)
        vars(self).update(edited)

    @lazy
    def tails(self) -> Tails:
        return self._rows.tails()

    @lazy
    def episodes(self) -> Episodes:
        """The lives that ended by themselves on one of these rows, then those with no move."""
        return self._rows.episodes()

    @lazy
    def _episode_numbers(self) -> np.ndarray:
        """For each tail, the number of its episode or -1."""
        return self._rows.episode_numbers()

    @property
    def origin(self) -> np.ndarray:
        """For each row, a random number that names its pool, since pools may share life ids."""
        if "tails" not in vars(self):
            return self._rows.origins(len(self))
        return self.tails.origin.take(self.successors.tail)

    @property
    def _tail_obs(self) -> Tree:
        """Without building the rest of `tails`."""
        return self.tails.obs if "tails" in vars(self) else self._rows.tail_obs

    @lazy
    def next_obs(self) -> Any:
        """The true successors, as the envs gave them, whatever has been done to `obs`."""
        return self._env_next_obs(np.arange(len(self)))

    @lazy
    def global_state(self) -> Any:
        """The env's `state()` beside `obs`; None unless the pool has `global_state=True`."""
        return self._env_column("global_state", np.arange(len(self)))

    @lazy
    def next_global_state(self) -> Any:
        """The same for `next_obs`."""
        return self._env_column("next_global_state", np.arange(len(self)))

    @lazy
    def bootstrap_rows(self) -> np.ndarray:
        """The rows that have no next row and did not terminate."""
        return np.flatnonzero((self.next_row < 0) & np.logical_not(self.terminated))

    @lazy
    def bootstrap(self) -> Batch:
        """The successors of `bootstrap_rows`, as a policy would get them."""
        rows = self.bootstrap_rows
        return Bootstrap.of_tails(
            self._tails_of(rows),
            self.containers,
            tree.take(self.infos, rows),
            env_id=self.env_id[rows],
            agent=self.agent[rows],
            life=self.life[rows],
            step=self.step[rows] + 1,
            global_state=self._env_column("next_global_state", rows),
        )

    def __getitem__(self, selection: Any) -> "Rollout":
        """A copy of the rows that an index, slice, index array or mask selects, linked anew."""
        rows = tree.row_numbers(selection, len(self))
        next_row = _find(self.next_row[rows], rows)
        last, linked = rows[next_row < 0], np.flatnonzero(next_row >= 0)
        numbers = self._episodes_of(last)
        episodes = self.episodes[numbers[numbers >= 0]]
        if isinstance(selection, slice) and selection == slice(None):
            episodes = episodes.with_unplayed([self.episodes])
        selected = Rollout(
            **{name: tree.select(getattr(self, name), rows) for name in _BESIDE_OBS},
            **_linked(lambda: tree.take(self.obs, rows), next_row, [(self, rows[linked], linked)]),
            ends=(self._tails_of(last), episodes),
            clock=self.clock,
            containers=self.containers,
            moves=self.moves,
            global_states=self.global_states and self.global_states[rows],
        )
        for name in vars(self).keys() & _DERIVED:  # they may have been edited
            setattr(selected, name, tree.select(getattr(self, name), rows))
        return selected

    def sequences(self, length: int, burn_in: int = 0) -> Sequences:
        """Each row in one sequence of up to `length` rows of its life, after `burn_in` others.

        The burn-in repeats the life's earlier rows, to warm up a recurrent state. Where the rollout
        has too few, it is padded at the front. If states were kept, sequences start only at those,
        so with a burn-in a life's first one may be short.
        """
        return sequences(self, length, burn_in)

    def map_obs(self, function: Callable[[Any], Any]) -> "Rollout":
        """A rollout whose `obs`, `next_obs` and `bootstrap.obs` all went through `function`.

        It gets batches of arrays, with each observation once, and may return another dtype, shape
        or nesting.
        """
        return map_obs(self, function)

    def _env_column(self, name: str, rows: np.ndarray) -> Tree:
        """One of `_DERIVED`, as the envs gave it."""
        if name == "next_obs":
            return self._env_next_obs(rows)
        return self.global_states and self.global_states.column(name, rows)

    def _env_next_obs(self, rows: np.ndarray) -> Tree:
        return self.successors.of(rows, self._tail_obs)

    def _leads_to(self, rows: np.ndarray, obs: Tree, at: np.ndarray) -> bool:
        return self.successors.equal(rows, self.tails.obs, obs, at)

    def _tails_of(self, rows: np.ndarray) -> Tails:
        earlier = self.successors.place[rows] >= 0
        return self.tails.of_lives(self.successors.tail[rows], self._env_next_obs(rows), earlier)

    def _episodes_of(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the number of the episode that it ends, or -1."""
        last = self.successors.place[rows] < 0
        return np.where(last, self._episode_numbers[self.successors.tail[rows]], -1)

    def _has_edited(self, name: str) -> bool:
        if (column := vars(self).get(name)) is None:
            return False
        if name == "next_obs":
            return not self._leads_to(np.arange(len(self)), column, np.arange(len(self)))
        return not (self.global_states and self.global_states.equal(name, column))

    def _current(self, name: str) -> Tree:
        """One of `_DERIVED`, without keeping it."""
        if name in vars(self):
            return getattr(self, name)
        if name != "next_obs" and self.global_states is None:
            return None
        return self._env_column(name, np.arange(len(self)))

    def _underivable(self) -> dict[str, Tree]:
        """The columns that, after an edit, no longer follow from `obs` and the tails."""
        columns = {}
        linked = np.flatnonzero((self.next_row >= 0) & (self.successors.tail >= 0))
        if not self._leads_to(linked, self.obs, self.next_row[linked]):
            columns["env_next_obs"] = self._env_next_obs(np.arange(len(self)))
        return columns | {name: getattr(self, name) for name in _DERIVED if self._has_edited(name)}

    def _with_current_ends(self) -> "Rollout":
        """The same rows, with a tail wherever `next_row` is -1, even if that has been edited."""
        return self if np.array_equal(self.next_row < 0, self.successors.place < 0) else self[:]

    def _with_clock(self, clock: int, t: np.ndarray, moves: dict[int, int]) -> "Rollout":
        view = Rollout.__new__(Rollout)
        vars(view).update(vars(self), clock=clock, t=t, moves=moves)
        return view

    def _set_ends(self, ends: tuple[Tails, Episodes]) -> None:
        self.tails, self.episodes = ends


Rollout.ends = property(attrgetter("tails", "episodes"), Rollout._set_ends)  # type: ignore[assignment]
lazy_columns(Rollout, *_BESIDE_OBS[1:-2], "next_row", "successors")


@overload
def concat(rollouts: Iterable[Rollout]) -> Rollout: ...
@overload
def concat(rollouts: Iterable[Mapping[str, Rollout]]) -> dict[str, Rollout]: ...
def concat(rollouts: Iterable[Any]) -> Any:
    """Join rollouts, or dicts of them by role, and link the lives that go on from one to another.

    An env's `t` goes on counting, so consecutive calls join into what one longer call gives.

    Raises:
        ValueError: There are none, their `extras` or `infos` have different keys, or only some
            have a global state.
    """
    parts = list(rollouts)
    if not parts:
        raise ValueError("expected at least one rollout, found none")
    if isinstance(parts[0], Mapping):
        return {role: concat(each) for role, each in _on_one_clock(parts).items()}
    clocks, moves = _continued_clocks(parts)
    all_episodes = [part.episodes for part in parts]
    parts = [part for part in parts if len(part)] or parts[:1]
    for name in ("extras", "infos"):
        keys = [list(getattr(part, name).keys()) for part in parts]
        if any(set(found) != set(keys[0]) for found in keys):
            raise ValueError(f"expected the same {name} in every rollout, found {keys}")
    columns = {name: tree.join([getattr(part, name) for part in parts]) for name in _BESIDE_OBS}
    starts = np.cumsum([0] + [len(part) for part in parts])
    links = zip(parts, starts[:-1], strict=True)
    next_row = tree.join([np.where(p.next_row < 0, -1, p.next_row + start) for p, start in links])
    _relink(next_row, columns, tree.join([part.origin for part in parts]))
    columns["t"] = np.concatenate(clocks)
    order = np.lexsort((columns["agent"], columns["env_id"], columns["t"]))
    moved_to, in_order = np.argsort(order), not (np.diff(order) < 0).any()

    def ordered(column: Tree) -> Tree:
        return column if in_order else tree.take(column, order)

    def rows_by_part(mask: np.ndarray) -> list[_Source]:
        pieces = zip(parts, starts[:-1], np.split(mask, starts[1:-1]), strict=True)
        found = [(part, np.flatnonzero(piece), start) for part, start, piece in pieces]
        return [(part, rows, moved_to[rows + start]) for part, rows, start in found]

    for name in columns:  # one at a time, to hold no more than one twice
        columns[name] = tree.detached(ordered(columns[name]))
    joined = Rollout(
        **columns,
        **_linked(
            lambda: ordered(tree.join([part.obs for part in parts])),
            ordered(np.append(moved_to, -1)[next_row]),
            rows_by_part(next_row >= 0),
        ),
        **_joined_ends(rows_by_part(next_row < 0), all_episodes),
        moves=moves,
        global_states=GlobalStates.join([part.global_states for part in parts], order),
    )
    for name in _DERIVED:
        if any(part._has_edited(name) for part in parts):
            column = tree.join([part._current(name) for part in parts])
            setattr(joined, name, tree.detached(ordered(column)))
    return joined


_Source = tuple[Rollout, np.ndarray, np.ndarray]  # some of its rows, and which rows they become


def _linked(gather: Callable[[], Tree], next_row: np.ndarray, sources: list[_Source]) -> Any:
    """`obs` from `gather`, and successors from the `sources` of the rows that have a next row."""
    linked = np.concatenate([new for _, _, new in sources])
    if 2 * len(linked) < len(next_row):  # as in a minibatch: too few to be worth sharing
        obs = tree.detached(gather())
    else:
        with copy_on_write():
            obs = gather()
        obs, successors = Successors.among(tree.detached(obs), next_row)
        if all(data._leads_to(rows, obs, next_row[new]) for data, rows, new in sources):
            return {"obs": obs, "next_row": next_row, "successors": successors}
    inner = [data._env_next_obs(rows) for data, rows, _ in sources]
    successors = Successors.listed(tree.join(inner), linked, next_row)
    return {"obs": obs, "next_row": next_row, "successors": successors}


def _joined_ends(sources: list[_Source], all_episodes: list[Episodes]) -> Any:
    """The ends of a rollout whose rows without a next row come from the `sources`."""
    tails = [data._tails_of(rows) for data, rows, _ in sources]
    episodes, finals = [], []
    for data, rows, new in sources:
        numbers = data._episodes_of(rows)
        episodes.append(data.episodes[numbers[numbers >= 0]])
        finals.append(new[numbers >= 0])
    ends = (
        Tails.join(tails)[np.argsort(np.concatenate([new for _, _, new in sources]))],
        Episodes.join(episodes)[np.argsort(np.concatenate(finals))].with_unplayed(all_episodes),
    )
    state = latest_state([(len(each), each.state) for each in tails])
    owner = next(data for (data, _, _), t in zip(sources, tails, strict=True) if t.state is state)
    return {"ends": ends, "containers": owner.containers}


def _relink(next_row: np.ndarray, columns: dict[str, Any], origin: np.ndarray) -> None:
    ended = np.logical_or(columns["terminated"], columns["truncated"])
    loose = np.flatnonzero((next_row < 0) & ~ended)
    unlinked = columns["step"] > 0
    unlinked[next_row[next_row >= 0]] = False
    heads = np.flatnonzero(unlinked)

    def keys(rows: np.ndarray, ahead: int) -> np.ndarray:
        triples = origin[rows], columns["life"][rows], columns["step"][rows] + ahead
        return np.column_stack(triples).astype(np.int64).view("V24").ravel()

    next_row[loose] = np.append(heads, -1)[_find(keys(loose, 1), keys(heads, 0))]


def _on_one_clock(parts: list[Mapping[Any, Rollout]]) -> dict[Any, list[Rollout]]:
    """Each role's rollouts, with `t` continued over all roles: one may miss an env's last steps."""
    roles = [role for part in parts for role in part]
    flat = [
        data._with_clock(min(other.clock for other in part.values()), data.t, data.moves)
        for part in parts
        for data in part.values()
    ]
    clocks, moves = _continued_clocks(flat)
    by_role: dict[Any, list[Rollout]] = {}
    for role, each, t in zip(roles, flat, clocks, strict=True):
        by_role.setdefault(role, []).append(each._with_clock(0, t, moves))
    return by_role


def _continued_clocks(parts: list[Rollout]) -> tuple[list[np.ndarray], dict[int, int]]:
    """Each part's `t`, and the `moves` of them all."""
    turn_based = np.array(sorted({env for part in parts for env in part.moves}), np.int64)
    envs = np.unique(np.concatenate([turn_based, *(part.env_id for part in parts)]))
    reached = np.zeros(len(envs), np.int64)
    shifts: dict[int, np.ndarray] = {}
    clocks = []
    for part in parts:
        shift, index = shifts.setdefault(part.clock, reached.copy()), envs.searchsorted(part.env_id)
        clocks.append(part.t + shift[index])
        np.maximum.at(reached, index, clocks[-1] + 1)
        if part.moves:
            index = envs.searchsorted(list(part.moves))
            reached[index] = np.maximum(reached[index], shift[index] + list(part.moves.values()))
    moves = reached[envs.searchsorted(turn_based)]
    return clocks, dict(zip(turn_based.tolist(), moves.tolist(), strict=True))


def _find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of `wanted` is in `among`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among)
    found = order[np.searchsorted(among, wanted, sorter=order) % len(among)]
    return np.where(among[found] == wanted, found, -1)
