"""A stand-in for entity-gym's `ParallelEnvList`, which can also spread a `VecEnv` over workers."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import entity_gym.env as entity_gym
import numpy as np

from rollout._data.batch import Batch
from rollout._pool import arguments
from rollout._pool.arguments import count
from rollout._pool.pool import Pool
from rollout._protocol.seeds import Seed
from rollout._tree import Ragged
from rollout.drivers.entity_drivers import parts_of
from rollout.drivers.entity_gym import listing_flags
from rollout.drivers.entity_rows import GLOBAL, SELECT, Schema
from rollout.errors import Misfit, UsageError


class VecEnv(entity_gym.VecEnv):
    """`num_envs` envs from `create_env`, on `num_processes` workers, which need not divide them.

    `seed` seeds the global generators that entity envs draw from, differently in each worker.
    """

    def __init__(
        self,
        create_env: Callable[[], Any],
        num_envs: int,
        num_processes: int | None = None,
        start_method: str | None = None,
        *,
        seed: Seed = None,
    ) -> None:
        factory = partial(listing_flags, create_env)
        method = arguments.start_method(start_method)
        pool = Pool(factory, num_envs, num_workers=num_processes, start_method=method, seed=seed)
        self._adopt(pool, num_envs)

    @classmethod
    def hosting(
        cls,
        create_vec_env: Callable[[int, int], Any],
        num_envs: int,
        num_processes: int,
        *,
        agents_per_game: int = 1,
        seed: Seed = None,
    ) -> "VecEnv":
        """Each worker hosts one `create_vec_env(count, first_env_index)`, such as a Rust env.

        A `VecEnv` counts each agent as an env. With `agents_per_game`, no game is split.

        Indices count from 0, so the shares play the games of one env of that size. They count
        agents, so pass `first_env_index // agents_per_game` on to Rust.
        """
        games, rest = divmod(count("num_envs", num_envs), count("agents_per_game", agents_per_game))
        if rest:
            raise ValueError(
                f"expected num_envs to be a multiple of {agents_per_game} agents, found {num_envs}"
            )
        hosts = min(max(count("num_processes", num_processes, 0), 1), games)
        bounds = [games * host // hosts * agents_per_game for host in range(hosts + 1)]
        factories = [
            partial(listing_flags, create_vec_env, stop - first, first)
            for first, stop in pairwise(bounds)
        ]
        envs = cls.__new__(cls)
        envs._adopt(Pool(factories, num_workers=num_processes, seed=seed), num_envs, bounds[:-1])
        return envs

    def _adopt(self, pool: Pool, num_envs: int, firsts: list[int] | None = None) -> None:
        self.pool = pool
        self._firsts = firsts  # of each host's envs
        try:
            if pool.num_envs != num_envs:
                raise ValueError(f"expected {num_envs} envs in all, found {pool.num_envs}")
            (self._obs_space,) = pool.call("obs_space", env_ids=0)
            (self._action_space,) = pool.call("action_space", env_ids=0)
        except BaseException:
            pool.close()
            raise
        self._schema = Schema(self._obs_space, self._action_space)
        self._size = num_envs
        self._offers: Mapping[str, Any] | None = None  # who may act, as of the last observations

    def obs_space(self) -> Any:
        return self._obs_space

    def action_space(self) -> dict[str, Any]:
        return self._action_space

    def __len__(self) -> int:
        return self._size

    def reset(self, obs_space: Any) -> Any:
        self._check_filter(obs_space)
        self._offers = None
        self.pool.reset()
        batch = self.pool.recv(wait_all=True)
        return self._observed(batch, np.zeros(self._size, np.float32), np.zeros(self._size, bool))

    def act(self, actions: Mapping[str, Any], obs_space: Any) -> Any:
        self._check_filter(obs_space)
        if self._offers is None:
            raise UsageError("call reset() before the first act(), and after an interrupted one")
        kinds = self._schema.kinds
        if not actions.keys() <= kinds.keys():
            raise Misfit(f"expected actions among {list(kinds)}, found {list(actions)}")
        self.pool.send(
            {name: self._choices(name, actions.get(name), self._offers) for name in kinds}
        )
        self._offers = None
        batch = self.pool.recv(wait_all=True)
        outcomes = batch.outcomes
        return self._observed(batch, outcomes.reward.astype(np.float32), outcomes.terminated)

    def render(self, **kwargs: Any) -> np.ndarray:
        frames = self.pool.call("render", env_ids=self._firsts, **kwargs)
        return np.stack(frames) if self._firsts is None else np.concatenate(frames)

    def close(self) -> None:
        self.pool.close()

    def _check_filter(self, obs_space: Any) -> None:
        if obs_space is not self._obs_space and obs_space != self._obs_space:
            raise ValueError(f"expected the envs' own {self._obs_space}, found {obs_space}")

    def _choices(self, name: str, buffer: Any, offers: Mapping[str, Any]) -> Any:
        """Checked here, since an env that gets a wrong action has failed for good."""
        kind, actors = self._schema.kinds[name], offers[name]["actors"]
        if buffer is None:
            choices, found = np.empty(0, np.int64), np.zeros(self._size, np.int64)
        else:
            choices, found = buffer.as_array().reshape(-1), buffer.size1()
        expected = actors.offsets[1:] - actors.offsets[:-1]
        if found.tobytes() != expected.tobytes():
            problem = f"expected {expected} choices, one per actor, found {found}"
            raise Misfit(problem).within(f"actions[{name!r}]")
        if kind == SELECT:
            limits = np.repeat(offers[name]["actees"].lengths, expected)
            if (beyond := choices >= limits).any():
                at = beyond.argmax()
                problem = f"expected an index into {limits[at]} actees, found {choices[at]}"
                raise Misfit(problem).within(f"actions[{name!r}]")
        if kind != GLOBAL:
            return Ragged(choices, actors.offsets)
        each = np.zeros(self._size, np.int64)
        each[expected > 0] = choices
        return each

    def _observed(self, batch: Batch, reward: np.ndarray, done: np.ndarray) -> Any:
        self._offers = batch.obs["actions"]
        given: set[Any] = set()
        metrics = {}
        if any(batch.infos.blobs) or any(batch.outcomes.infos.blobs):
            given.update(*batch.infos.values("given", ()))
            metrics = {name: entity_gym.Metric(*each) for name, each in batch.metrics.items()}
        return entity_gym.VecObs(*parts_of(batch.obs, self._schema, given), reward, done, metrics)
