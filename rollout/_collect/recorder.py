"""Builds one role's `Rollout` from the batches of a call."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.layout import Layout
from rollout._codec.values import load, place_of
from rollout._collect.recurrent import States
from rollout._collect.store import Store, permute
from rollout._data.batch import REQUIRED, Batch, Infos, Outcomes, pick_path
from rollout._data.episodes import Episodes
from rollout._data.rows import Rows
from rollout._data.snapshots import Containers, form
from rollout._data.tails import Tails, join_states
from rollout._data.transitions import Rollout
from rollout._tree import Tree
from rollout.errors import AbsentInfo, Misfit, UsageError

_MOST_RESERVED_BYTES = 2**32


class Recorder:
    def __init__(
        self,
        layouts: tuple[Layout, Layout],
        states: States,
        info_keys: Mapping[str, Any],
        lives: int,
        expected_steps: int,
    ) -> None:
        rows = lives * expected_steps
        if rows * max(layouts[0].least_bytes, 64) > _MOST_RESERVED_BYTES:
            rows = lives  # the call may be meant to be interrupted, so they grow as they come
        self.store = Store(layouts[0], rows, lives)
        self._action_layout = layouts[1]
        self._states = states
        self._info_keys = info_keys
        self._infos: dict[str, list[Any]] = {key: [] for key in info_keys}
        self._actions: list[Tree] = []
        self._extras: list[Tree] = []
        self._extras_form: Any = None
        self._tail_states: list[tuple[int, Tree]] = []
        self._containers: Containers = None
        self._tails_seen = 0
        self._pid = os.getpid()

    def check(self, extras: Tree) -> None:
        found = form(extras) if extras else {}
        if self._extras and found != self._extras_form:
            problem = f"expected rows of {self._extras_form} as before, found {found}"
            raise Misfit(problem).within("extras")
        self._extras_form = found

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
        if delivery.has_cuts:
            self.store.close(delivery.cut(batch._role), True)
        if self.store.tail_count > self._tails_seen:
            self._keep_tail_states()
        return problem

    def finish(self, living: Rows, origin: int) -> Rollout:
        if os.getpid() != self._pid:  # a forked child would sort its parent's observations
            raise UsageError("the rows belong to the process that collected them")
        store = self.store
        store.close(living, False)
        self._keep_tail_states()
        everything = store.order()
        order = everything[: store.settled]
        columns = store.columns(order)
        tail_of, outcome_of = columns.pop("tail"), columns.pop("outcome")
        last = np.flatnonzero(columns["next_row"] < 0)
        if (tail_of[last] < 0).any():
            raise UsageError("the pool was stepped by hand while the collector held rows of it")
        if store.object_rewards:
            numbers = zip(order.tolist(), columns["reward"].tolist(), strict=True)
            blobs = store.object_rewards
            columns["reward"] = tree.objects(
                load(blobs[n]) if n in blobs else r for n, r in numbers
            )

        observations, tail_observations = store.finish()
        names = tree.objects(load(name) if name else 0 for name in store.tail_names)
        state, lost = join_states(self._tail_states)
        tails = Tails(None, state, Infos(store.tail_infos), names, origin, lost)[tail_of[last]]
        tails.obs = _reordered(tail_observations, tail_of[last], len(last))
        ends = store.tail_table()[tail_of[last]]
        finals = Outcomes.of(
            **{name: columns[name][last] for name in ("env_id", "agent", "life", "terminated")},
            returns=ends["total"],
            step=ends["step"],
            infos=tails.infos,
            _monitored=ends["monitored"].astype(bool),
        )
        return Rollout(
            **columns,  # type: ignore[arg-type]
            obs=_reordered(observations, everything, len(order)),
            action=tree.take(tree.join(self._actions or [self._action_layout.stack([])]), order),
            extras=tree.take(tree.join(self._extras or [{}]), order),
            infos={key: _info_column(found, outcome_of) for key, found in self._infos.items()},
            ends=(tails, Episodes.of(finals, np.flatnonzero(ends["ended"]))),
            containers=self._containers,
        )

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
            if count or not self._tail_states:
                self._containers = self._states.containers
        self._tail_states.append((count, state))
        self._tails_seen += count


def _info_column(values: list[Any], rows: np.ndarray) -> np.ndarray:
    # Detached, since a default is one object for all rows and rollouts.
    return tree.detached(tree.column(tree.objects(values)[rows].tolist()))


def _reordered(observations: Tree, order: np.ndarray, rows: int) -> Tree:
    """The first `rows` in this order. Arrays are sorted in place, since they may be large."""

    def reorder(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf[order[:rows]]
        permute(leaf, order)
        return leaf if rows == len(leaf) else leaf[:rows]

    return tree.map_leaves(reorder, observations)
