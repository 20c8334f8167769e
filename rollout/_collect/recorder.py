"""Builds one role's `Rollout` from the batches of a call."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollout import _tree as tree
from rollout._codec.layout import Layout
from rollout._codec.values import place_of
from rollout._collect.recurrent import States
from rollout._collect.sorting import Sorted
from rollout._collect.store import Store
from rollout._data.batch import REQUIRED, Batch, Standings, pick_path
from rollout._data.episodes import Episodes
from rollout._data.rows import RowFormat, Rows
from rollout._data.snapshots import Containers, form
from rollout._data.tails import join_states
from rollout._data.transitions import Rollout
from rollout._tree import Tree
from rollout.errors import AbsentInfo, Misfit, UsageError

_MOST_RESERVED_BYTES = 2**32
_OTHER_EXTRAS = (
    ". Moves of the last call await their outcomes with their own extras; "
    "to give them up, call flush() and pool.reset()"
)


class OpenMoves(NamedTuple):
    """The moves of turn-based envs that had no outcome when their call ended."""

    numbers: dict[tuple[int, int], int]  # by life and step: where its action and extras are
    actions: Tree
    extras: Tree


class Recorder:
    def __init__(
        self,
        layouts: tuple[RowFormat, Layout],
        states: States,
        info_keys: Mapping[str, Any],
        lives: int,
        expected_steps: int,
    ) -> None:
        rows = lives * expected_steps
        if rows * max(layouts[0].observations.least_bytes, 64) > _MOST_RESERVED_BYTES:
            rows = lives  # the call may be meant to be interrupted, so they grow as they come
        self.store = Store(layouts[0], rows, lives)
        self._format, self._action_layout = layouts
        self._states = states
        self._info_keys = info_keys
        self._infos: dict[str, list[Any]] = {key: [] for key in info_keys}
        self._actions: list[Tree] = []
        self._extras: list[Tree] = []
        self._extras_form: Any = None
        self._only_reopened = False
        self._vectors: list[tuple[np.ndarray, np.ndarray]] = []  # outcomes' rewards and returns
        self._unplayed: list[Episodes] = []
        self._tail_states: list[tuple[int, Tree]] = []
        self._has_states = False
        self._containers: Containers = None
        self._tails_seen = 0
        self._pid = os.getpid()

    def check(self, extras: Tree) -> None:
        found = form(extras) if extras else {}
        if self._extras and found != self._extras_form:
            problem = f"expected rows of {self._extras_form} as before, found {found}"
            raise Misfit(problem + _OTHER_EXTRAS * self._only_reopened).within("extras")
        self._extras_form, self._only_reopened = found, False

    def reopen(self, idle: Rows, moves: OpenMoves) -> None:
        """Take over an earlier call's moves, if these agents still wait for their outcomes."""
        numbers = np.array([moves.numbers.get(key, -1) for key in _keys(idle)], np.int64)
        if len(rows := np.flatnonzero(numbers >= 0)):
            actions, extras = tree.take((moves.actions, moves.extras), numbers[rows])
            self.check(extras)
            self.add_actions(idle.take(rows), actions, extras)
            self._only_reopened = True

    def add_actions(self, rows: Rows, actions: Tree, extras: Tree) -> None:
        self.store.open(rows)
        self._actions.append(actions)
        self._extras.append(extras)

    def add_outcomes(self, batch: Batch) -> Exception | None:
        """Returns what was wrong with the infos, for the caller to raise once all is stored."""
        delivery, problem = batch._delivery, None
        outcomes = delivery.outcomes[batch._role]
        self.store.settle(outcomes)
        if self._info_keys:
            problem = self._add_infos(outcomes)
        if self._format.reward_size > 1:
            self._vectors.append((outcomes.rewards(), outcomes.returns()))
        if delivery.has_unplayed and len(unplayed := delivery.unplayed(batch._role)):
            self._unplayed.append(Episodes.of(Standings(unplayed), np.arange(len(unplayed))))
        if delivery.has_cuts:
            self.store.close(delivery.cut(batch._role), True)
        if self.store.tail_count > self._tails_seen:
            self._keep_tail_states()
        return problem

    def finish(
        self, living: Rows, idle: Rows, origin: int, moves: dict[int, int]
    ) -> tuple[Rollout, OpenMoves | None]:
        if os.getpid() != self._pid:  # a forked child would sort its parent's observations
            raise UsageError("the rows belong to the process that collected them")
        store, open_moves = self.store, None
        if len(idle):
            open_moves = self._open_moves(idle)
        store.close(living, False)
        store.close(idle, False)
        rows = Sorted(store)
        columns, tails, returns, infos = rows.columns(), rows.tails(origin), None, {}
        if self._states.arrays is not None or self._has_states:
            self._keep_tail_states()
            state, lost = join_states(self._tail_states)
            tails.state, tails.state_lost = tree.select((state, lost), rows.tail_order)
        if self._format.reward_size > 1:
            columns["reward"], returns = tree.take(self._joined_vectors(), rows.outcomes())
        for key, values in self._infos.items():
            infos[key] = _info_column(values, rows.outcomes())
        episodes = rows.episodes(returns)
        if self._unplayed:
            episodes = episodes.with_unplayed(list(map(self._widened, self._unplayed)))
        data = Rollout(
            **columns,
            action=rows.column(self._actions or [self._action_layout.stack([])]),
            extras=rows.column(self._extras or [{}]),
            infos=infos,
            ends=(tails, episodes),
            containers=self._containers,
            moves=moves,
        )
        return data, open_moves

    def _open_moves(self, idle: Rows) -> OpenMoves | None:
        steps = self.store.open_steps(idle)
        if not len(rows := np.flatnonzero(steps >= 0)):
            return None
        numbers = {key: number for number, key in enumerate(_keys(idle.take(rows)))}
        logged = tree.join(self._actions), tree.join(self._extras)
        return OpenMoves(numbers, *tree.take(logged, steps[rows]))

    def _joined_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and returns of all outcomes. Those before the first vector were zeros."""
        earlier = self.store.outcomes - sum(len(rewards) for rewards, _ in self._vectors)
        zeros = np.zeros((earlier, self._format.reward_size))
        return tree.join([(zeros, zeros), *self._vectors])

    def _widened(self, episodes: Episodes) -> Episodes:
        """Those that ended before the first vector reward had plain zeros."""
        if episodes.returns.ndim == 1 and self._format.reward_size > 1:
            episodes.returns, episodes.scores = np.zeros(
                (2, len(episodes), self._format.reward_size)
            )
        return episodes

    def _add_infos(self, outcomes: Rows) -> Exception | None:
        blobs, problem = outcomes.blobs("info"), None
        for key, default in self._info_keys.items():
            try:
                values = pick_path(blobs, key, default)
            except Exception as error:  # a value that cannot be unpickled
                values, problem = [None] * len(blobs), error
            if (row := place_of(REQUIRED, values)) >= 0:
                values = [None if value is REQUIRED else value for value in values]
                problem = AbsentInfo(
                    f"env {outcomes.column('env_id')[row]} gave no info {key!r}; "
                    "give info_keys as a dict of defaults for keys that come and go"
                )
            self._infos[key] += values
        return problem

    def _keep_tail_states(self) -> None:
        """Copy them now, since the agent's next life writes over them."""
        state, count = None, self.store.tail_count - self._tails_seen
        if self._states.arrays is not None:
            state = self._states.at(self.store.tail_places(self._states.places, self._tails_seen))
            self._has_states = True
            if count or not self._tail_states:
                self._containers = self._states.containers
        self._tail_states.append((count, state))
        self._tails_seen += count


def _keys(rows: Rows) -> list[tuple[int, int]]:
    return list(zip(rows.column("life").tolist(), rows.column("step").tolist(), strict=True))


def _info_column(values: list[Any], rows: np.ndarray) -> np.ndarray:
    # Detached, since a default is one object for all rows and rollouts.
    return tree.detached(tree.column(tree.objects(values)[rows].tolist()))
