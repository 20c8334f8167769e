"""Builds one role's `Rollout` from the batches of a call."""

cimport cython

from rollout._collect.sorting cimport Sorted

from collections import namedtuple

import numpy as np

from rollout import _tree as tree
from rollout._codec.values import place_of
from rollout._data.batch import REQUIRED as _REQUIRED, Standings, pick_path
from rollout._data.episodes import Episodes
from rollout._data.snapshots import form
from rollout._data.tails import join_states
from rollout.errors import AbsentInfo, Misfit

cdef double MOST_RESERVED_BYTES = 2**32
_OTHER_EXTRAS = (
    ". Moves of the last call await their outcomes with their own extras; "
    "to give them up, call flush() and pool.reset()"
)

# The moves of turn-based envs that had no outcome when their call ended.
# `numbers` says, by life and step, where each one's action and extras are.
OpenMoves = namedtuple("OpenMoves", "numbers actions extras", module=__name__)


@cython.final
cdef class Recorder:
    def __cinit__(
        self,
        RowFormat format not None,
        Layout action_layout not None,
        states,
        dict info_keys not None,
        Py_ssize_t lives,
        Py_ssize_t expected_steps,
    ):
        cdef double rows = <double>lives * expected_steps
        if rows * max(format.observations.least_bytes, <size_t>64) > MOST_RESERVED_BYTES:
            rows = 2 * lives  # the call may be meant to be interrupted, so they grow later
        self.store = Store(format, <Py_ssize_t>rows, lives)
        self.format, self.action_layout, self.states = format, action_layout, states
        self.info_keys, self.infos = info_keys, {key: [] for key in info_keys}
        self.actions, self.extras, self.vectors, self.unplayed = [], [], [], []
        self.tail_states = []

    cdef int check(self, extras) except -1:
        found = form(extras) if extras else {}
        if self.extras and found != self.extras_form:
            problem = f"expected rows of {self.extras_form} as before, found {found}"
            raise Misfit(problem + _OTHER_EXTRAS * self.only_reopened).within("extras")
        self.extras_form, self.only_reopened = found, False
        return 0

    cdef int reopen(self, Rows idle, moves) except -1:
        """Take over an earlier call's moves, if these agents still wait for their outcomes."""
        numbers = np.array([moves.numbers.get(key, -1) for key in _keys(idle)], np.int64)
        if len(rows := np.flatnonzero(numbers >= 0)):
            actions, extras = tree.take((moves.actions, moves.extras), numbers[rows])
            self.check(extras)
            self.add_actions(idle.take(rows), actions, extras)
            self.only_reopened = True
        return 0

    cdef int add_actions(self, Rows rows, actions, extras) except -1:
        self.store.open(rows)
        self.actions.append(actions)
        self.extras.append(extras)
        return 0

    cdef add_outcomes(self, Delivery delivery, Py_ssize_t role):
        """Returns what was wrong with the infos, for the caller to raise once all is stored."""
        outcomes, problem = <Rows>delivery.outcomes[role], None
        self.store.settle(outcomes)
        if self.info_keys:
            problem = self._add_infos(outcomes)
        if self.format.reward_size > 1:
            self.vectors.append((outcomes.rewards(), outcomes.returns()))
        if delivery.unplayed_lives is not None and len(unplayed := delivery.unplayed(role)):
            self.unplayed.append(Episodes.of(Standings(unplayed), np.arange(len(unplayed))))
        if delivery.cuts is not None:
            self.store.close(delivery.cut(role), True)
        if self.store.tail_count > self.tails_seen:
            self._keep_tail_states()
        return problem

    cdef tuple finish(self, Rows living, Rows idle, origin):
        """The `Rollout`, but for its `clock` and `moves`, and the `OpenMoves` or None."""
        store, open_moves = self.store, None
        if idle is not None and idle.count:
            open_moves = self._open_moves(idle)
        store.close(living, False)
        if idle is not None:
            store.close(idle, False)
        cdef Sorted rows = Sorted(store, origin)
        data = rows.rollout()
        data.action = rows.joined(self.actions or [self.action_layout.stack([])])
        data.extras = rows.joined(self.extras or [{}])
        data.infos = {key: _info_column(each, rows.outcomes()) for key, each in self.infos.items()}
        if self.states.arrays is not None or self.has_states:
            self._keep_tail_states()
            state, lost = join_states(self.tail_states)
            data.tails.state, data.tails.state_lost = tree.select((state, lost), rows.tail_order)
            data.containers = self.containers
        if self.format.reward_size > 1:
            data.reward, returns = tree.take(self._joined_vectors(), rows.outcomes())
            data.episodes = rows.episodes(returns)
        if self.unplayed:
            data.episodes = data.episodes.with_unplayed(list(map(self._widened, self.unplayed)))
        return data, open_moves

    def _open_moves(self, idle):
        steps = self.store.open_steps(idle)
        if not len(rows := np.flatnonzero(steps >= 0)):
            return None
        numbers = {key: number for number, key in enumerate(_keys(idle.take(rows)))}
        logged = tree.join(self.actions), tree.join(self.extras)
        return OpenMoves(numbers, *tree.take(logged, steps[rows]))

    def _joined_vectors(self):
        """The rewards and returns of all outcomes. Those before the first vector were zeros."""
        earlier = self.store.outcomes - sum(len(rewards) for rewards, _ in self.vectors)
        zeros = np.zeros((earlier, self.format.reward_size))
        return tree.join([(zeros, zeros), *self.vectors])

    def _widened(self, episodes):
        """Those that ended before the first vector reward had plain zeros."""
        if episodes.returns.ndim == 1 and self.format.reward_size > 1:
            episodes.returns, episodes.scores = np.zeros(
                (2, len(episodes), self.format.reward_size)
            )
        return episodes

    def _add_infos(self, outcomes):
        blobs, problem = outcomes.blobs("info"), None
        for key, default in self.info_keys.items():
            try:
                values = pick_path(blobs, key, default)
            except Exception as error:  # a value that cannot be unpickled
                values, problem = [None] * len(blobs), error
            if (row := place_of(_REQUIRED, values)) >= 0:
                values = [None if value is _REQUIRED else value for value in values]
                problem = AbsentInfo(
                    f"env {outcomes.column('env_id')[row]} gave no info {key!r}; "
                    "give info_keys as a dict of defaults for keys that come and go"
                )
            self.infos[key] += values
        return problem

    def _keep_tail_states(self):
        """Copy them now, since the agent's next life writes over them."""
        state, count = None, self.store.tail_count - self.tails_seen
        if self.states.arrays is not None:
            state = self.states.at(self.store.tail_places(self.states.places, self.tails_seen))
            self.has_states = True
            if count or not self.tail_states:
                self.containers = self.states.containers
        self.tail_states.append((count, state))
        self.tails_seen += count


def _keys(rows):
    return list(zip(rows.column("life").tolist(), rows.column("step").tolist(), strict=True))


def _info_column(values, rows):
    # Detached, since a default is one object for all rows and rollouts.
    return tree.detached(tree.column(tree.objects(values)[rows].tolist()))
