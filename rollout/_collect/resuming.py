"""What a collector holds of the episodes under way: their last rows, states and open moves."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rollout import _tree as tree
from rollout._codec.pickling import dumps
from rollout._codec.values import load_dicts
from rollout._collect.policy_runner import PolicyRunner
from rollout._collect.recorder import OpenMoves
from rollout._data.rows import Rows
from rollout._pool.core import Core


class UnderWay:
    """Lives are named by their ids, since another pool may hold their rows in another order."""

    def __init__(self, pickled: bytes) -> None:
        self.rows, self._waited, self._states, self._open_moves = pickle.loads(pickled)

    @staticmethod
    def save(core: Core, runners: list[PolicyRunner], open_moves: dict[int, OpenMoves]) -> bytes:
        rows: dict[int, dict[int, Any]] = defaultdict(dict)  # by env and life
        waited, states = {}, {}
        for runner, acting, idle in zip(runners, *_tables(core), strict=True):
            for table in acting, idle:
                for env_id, life, *row in _rows(table):
                    rows[core.scheduler.envs[env_id].env_id][life] = runner.role, *row
            envs = [core.scheduler.envs[env_id] for env_id in idle.column("env_id").tolist()]
            for env, life, t in zip(envs, _lives(idle), idle.column("t").tolist(), strict=True):
                waited[life] = env.t - t
            if runner.states.arrays is not None:
                kept = [
                    (_lives(t), runner.states.read(t, ahead)) for t, ahead in _kept(acting, idle)
                ]
                states[runner.role] = runner.states.containers, kept
        moves = {core.roles[number]: tuple(each) for number, each in open_moves.items()}
        return dumps((dict(rows), waited, states, moves))

    def restore(self, core: Core, runners: list[PolicyRunner]) -> dict[int, OpenMoves]:
        """Once the envs have shown all their rows again. Returns the open moves."""
        core.scheduler.make_idle(self._waited)
        for runner, acting, idle in zip(runners, *_tables(core), strict=True):
            runner.states.forget()
            containers, kept = self._states.get(runner.role, (None, ()))
            for (table, ahead), (lives, state) in zip(_kept(acting, idle), kept, strict=False):
                number = {life: at for at, life in enumerate(lives)}
                table = table.take([at for at, life in enumerate(_lives(table)) if life in number])
                order = tree.row_numbers([number[life] for life in _lives(table)], len(lives))
                runner.states.load(table, tree.take(state, order), containers, ahead)
        moves = self._open_moves
        return {n: OpenMoves(*moves[role]) for n, role in enumerate(core.roles) if role in moves}


def _tables(core: Core) -> tuple[list[Rows], list[Rows]]:
    return core.scheduler.peek_living().acting, core.scheduler.peek_idle().acting


def _kept(acting: Rows, idle: Rows) -> list[tuple[Rows, int]]:
    """An idle agent has a state for the row that it acted on, and one for its next."""
    return [(acting, 0), (idle, 0), (idle, 1)]


def _lives(table: Rows) -> list[int]:
    return table.column("life").tolist()


def _rows(table: Rows) -> Iterator[tuple[Any, ...]]:
    rows, layouts = len(table), table.format
    if not rows:
        return iter(())
    states = layouts.global_state and layouts.global_state.unstack(table.global_states(), rows)
    return zip(
        table.column("env_id").tolist(),
        _lives(table),
        layouts.observations.unstack(table.observations(), rows),
        load_dicts(table.blobs("info")),
        states or [None] * rows,
        strict=True,
    )
