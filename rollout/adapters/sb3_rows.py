"""Between a pool's batches and SB3's fixed rows: one for each env, or for each agent slot."""

from collections.abc import Sequence
from copy import copy
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout import _tree as tree
from rollout._codec.values import load_dicts
from rollout._data.batch import Batch, Outcomes
from rollout._data.rows import Rows
from rollout._pool.arguments import count
from rollout._pool.pool import Pool
from rollout.adapters import lockstep_jobs
from rollout.adapters.sb3_masks import AgentMasks
from rollout.errors import UsageError

Info = dict[str, Any]
Step = tuple[Any, np.ndarray, np.ndarray, list[Info]]

_EVALUATORS = "stable_baselines3.common.evaluation", "sb3_contrib.common.maskable.evaluation"


class PaddingInfo(dict[str, Any]):
    """It takes no "episode", which SB3's `VecMonitor` adds to a copy for each row that is done."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "episode":
            super().__setitem__(key, value)

    def copy(self) -> "PaddingInfo":
        return PaddingInfo(self)


class EnvRows:
    """Gymnasium envs, whose rows are the pool's own."""

    padding_expected = False  # as for matches, and without effect

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.send, self.receive = pool.send, pool.core.receive_step
        [self.spaces] = pool.apply(lockstep_jobs.spaces, 0)
        self.env_ids = np.arange(pool.num_envs)
        self.active = np.ones(pool.num_envs, bool)

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        keywords = [
            {"seed": seed, "options": each} if each else {"seed": seed}
            for seed, each in zip(seeds, options, strict=True)
        ]
        self._pool.reset(options=keywords)

    def read_reset(self, batch: Batch) -> tuple[Any, list[Info]]:
        return batch.obs, list(batch.infos)

    def read_step(self, received: tuple[Any, Rows, Rows], reset_infos: list[Info]) -> Step:
        obs, acting, outcomes = received
        dones = outcomes.column("episode_over")
        ended = dones.nonzero()[0].tolist()
        if ended:
            for row, info in zip(ended, load_dicts(acting.take(ended).blobs("info")), strict=True):
                reset_infos[row] = info
        return obs, outcomes.rewards().astype(np.float32), dones, _step_infos(outcomes, ended)


class AgentRows:
    """Matches, each with a fixed run of rows. A row without an agent is padding: all zeros.

    Padding is done when its match ends or an agent takes its row, so that SB3 never takes
    an agent's first observation for the successor of padding.
    """

    def __init__(self, pool: Pool, max_agents: Any, padding: bool) -> None:
        self._pool = pool
        self.padding = padding
        self.padding_expected = False  # set for the next step, by a buffer that leaves it out
        batch = pool.recv(wait_all=True)
        fielded = np.bincount(batch.env_id, minlength=pool.num_envs)
        if max_agents is None:
            self._sizes = np.maximum(fielded, pool.apply(lockstep_jobs.most_agents))
        else:
            self._sizes = _given_sizes(max_agents, pool.num_envs)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._shifts: np.ndarray | None = None  # by match, after a reset by `evaluate_policy`
        self.spaces = pool.observation_space, pool.action_space
        self.env_ids = np.repeat(np.arange(pool.num_envs), self._sizes)
        self.masks = AgentMasks(pool, batch)
        self._observe(batch)
        self.active[:] = False  # until the caller's own reset

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        """Each match takes the seed and the options of its first row."""
        self._pool.reset(
            seed=[seeds[row] for row in self._starts],
            options=[options[row] or None for row in self._starts],
        )

    def is_evaluated(self) -> bool:
        """Whether `evaluate_policy` of SB3 or sb3-contrib is running on rows that may be padding.

        Neither tells its env, and under a `VecMonitor` they make no call that a learner does not.
        """
        return self.padding and any(
            frame.f_globals.get("__name__") in _EVALUATORS
            and frame.f_locals["env"].num_envs == len(self.env_ids)
            for frame, _ in walk_stack(currentframe())
        )

    def read_reset(self, batch: Batch) -> tuple[Any, list[Info]]:
        self._shifts = np.zeros_like(self._sizes) if self.is_evaluated() else None
        observations = self._observe(batch)
        infos: list[Info] = [{"padded": True} for _ in self.env_ids]
        _place(infos, self._acting, batch.infos)
        return observations, infos

    def send(self, actions: Any) -> None:
        if len(actions) != len(self.env_ids):
            raise ValueError(
                f"expected an action for each of {len(self.env_ids)} rows, found {len(actions)}"
            )
        expected, self.padding_expected = self.padding_expected, False
        if len(self._acting) < len(self.env_ids) and not (expected or self.padding):
            row = self.active.argmin()
            raise UsageError(
                f"row {row} is padding, since match {self.env_ids[row]} has no agent for it, and "
                "SB3 would take it for experience. Call rollout.adapters.sb3.skip_padding(model) "
                "before learn(): it gives the model an AgentRolloutBuffer, which leaves padding "
                "out. To evaluate, or to handle padding yourself, pass padding=True to VecEnv"
            )
        if isinstance(actions, np.ndarray) and actions.dtype != object:
            self._pool.send(actions[self._acting])
        else:
            self._pool.send(_by_leaf(self.spaces[1], [actions[row] for row in self._acting]))

    def receive(self) -> Batch:
        return self._pool.recv(wait_all=True)

    def read_step(self, batch: Batch, reset_infos: list[Info]) -> Step:
        outcomes, was_active = batch.outcomes, self.active
        acted = self._rows_of(outcomes)
        ended = outcomes.terminated | outcomes.truncated
        match_over = np.zeros(len(self._sizes), bool)
        match_over[outcomes.env_id[outcomes.episode_over]] = True
        if self._shifts is not None:
            # `evaluate_policy` waits for episodes from every row, so none may stay empty.
            fielded = np.bincount(batch.env_id, minlength=len(self._sizes))
            self._shifts += match_over & (fielded < self._sizes)
        observations = self._observe(batch)
        dones = self.active | match_over[self.env_ids]
        dones[acted] = ended

        infos: list[Any] = [None] * len(dones)
        last = ended.nonzero()[0].tolist()
        _place(infos, acted, _step_infos(outcomes._rows, last))
        for row in last:
            info, final = infos[acted[row]], tree.take(outcomes.next_obs, row)
            info["terminal_observation"] = tree.map_leaves(copy, final)
            if self._shifts is not None:  # in place of a `Monitor`
                info["episode"] = {"r": float(outcomes.returns[row]), "l": int(outcomes.step[row])}
        for row in np.flatnonzero(~was_active).tolist():
            infos[row] = PaddingInfo({"TimeLimit.truncated": False, "padded": True})
            if dones[row]:
                blank = tree.map_leaves(lambda leaf: np.zeros_like(leaf[:1])[0], observations)
                infos[row]["terminal_observation"] = blank
        if dones.any():
            for row in np.flatnonzero(dones).tolist():
                reset_infos[row] = {"padded": True}
            (born,) = batch.first.nonzero()
            _place(reset_infos, self._acting[born], batch.infos.take(born))
        return observations, self._padded(outcomes.reward.astype(np.float32), acted), dones, infos

    def action_masks(self) -> np.ndarray:
        """One for each row. Padding may take any action, since a policy must have a choice."""
        return ~self._padded(~self.masks.of(self._batch), self._acting)

    def _observe(self, batch: Batch) -> Any:
        self._acting = rows = self._rows_of(batch)  # in the pool's order, not always ascending
        self._batch = batch
        self.active = self._padded(np.ones(len(rows), bool), rows)
        return tree.map_leaves(lambda leaf: self._padded(leaf, rows), batch.obs)

    def _rows_of(self, table: Batch | Outcomes) -> np.ndarray:
        if (surplus := table.agent >= self._sizes[table.env_id]).any():
            match = table.env_id[surplus][0]
            raise UsageError(
                f"expected at most {self._sizes[match]} agents in match {match}, "
                f"found {np.count_nonzero(table.env_id == match)}; pass a larger max_agents"
            )
        slots = table.agent
        if self._shifts is not None:
            slots = (slots + self._shifts[table.env_id]) % self._sizes[table.env_id]
        return self._starts[table.env_id] + slots

    def _padded(self, column: np.ndarray, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(self.env_ids), *column.shape[1:]), column.dtype)
        padded[rows] = column
        return padded


def _step_infos(outcomes: Rows, ended: list[int]) -> list[Info]:
    infos = load_dicts(outcomes.blobs("info"))
    for info in infos:
        info["TimeLimit.truncated"] = False
    if ended:
        terminated = outcomes.column("terminated")
        for row in ended:
            infos[row]["TimeLimit.truncated"] = not terminated[row]
    return infos


def _place(target: list[Any], rows: np.ndarray, infos: Sequence[Info]) -> None:
    for row, info in zip(rows.tolist(), infos, strict=True):
        info["padded"] = False
        target[row] = info


def _by_leaf(space: Any, actions: list[Any]) -> Any:
    """Actions by row, nested as the pool takes them: a list at each leaf of the space."""
    if isinstance(space, spaces.Dict):
        return {key: _by_leaf(part, [a[key] for a in actions]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_by_leaf(part, [a[i] for a in actions]) for i, part in enumerate(space))
    return actions


def _given_sizes(max_agents: Any, matches: int) -> np.ndarray:
    sizes = list(max_agents) if np.ndim(max_agents) else [max_agents] * matches
    if len(sizes) != matches:
        raise ValueError(f"expected max_agents for each of {matches} matches, found {len(sizes)}")
    return np.array([count("max_agents", size) for size in sizes])
