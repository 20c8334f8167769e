"""A stand-in for MushroomRL's `MultiprocessEnvironment`."""

from functools import partial
from typing import Any

import numpy as np
from mushroom_rl import core

from rollout._codec import fit
from rollout._data.batch import Batch
from rollout._os.cpus import usable_cpus
from rollout._pool.pool import Pool
from rollout.drivers.mushroom import MushroomDriver, seed_env

_ABSORBING = "rollout.absorbing"


class _Vectorized(core.Environment):
    """Release 1.10 has no `VectorizedEnvironment`."""

    def __init__(self, mdp_info: Any, n_envs: int) -> None:
        super().__init__(mdp_info)
        self.number = n_envs


_Base: Any = getattr(core, "VectorizedEnvironment", _Vectorized)


class MultiprocessEnvironment(_Base):
    """`n_envs` of `env_class(*args, **kwargs)`, by default one per usable CPU.

    Their seeds come from NumPy's global generator. Each has a process of its own, unless
    `num_workers` is given.
    """

    def __init__(
        self,
        env_class: Any,
        *args: Any,
        n_envs: int = -1,
        use_generator: bool = False,
        num_workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not callable(env_class):
            raise TypeError(f"expected a class of env, found {env_class!r}")
        create = partial(env_class.generate if use_generator else env_class, *args, **kwargs)
        self.pool = Pool(
            partial(_OpenEnded.of, create),
            usable_cpus() if n_envs == -1 else n_envs,
            num_workers=num_workers,
            seed=np.random.randint(2**31),
            autoreset=False,
        )
        try:
            super().__init__(self.pool.get_attr("info", 0)[0], self.pool.num_envs)
            self._states = self.pool.recv(wait_all=True).obs.astype(float)
        except BaseException:
            self.pool.close()
            raise

    @staticmethod
    def generate(env: Any, *args: Any, n_envs: int = -1, **kwargs: Any) -> Any:
        """The same, through `env.generate` if there is one."""
        use_generator = hasattr(env, "generate")
        return MultiprocessEnvironment(
            env, *args, n_envs=n_envs, use_generator=use_generator, **kwargs
        )

    def reset_all(self, env_mask: Any, state: Any = None) -> tuple[np.ndarray, list[Any]]:
        """`state` has a row for every env, or is one state for all that are selected."""
        ids = self._selected(env_mask)
        if not len(ids):
            return self._states.copy(), self._spread([], ids)
        if state is None:
            self.pool.reset(ids)
        else:
            has_rows = np.ndim(state) >= self._states.ndim
            states = self._rows(state, "a state") if has_rows else [state] * self.number
            for env_id in ids:
                self.pool.set_state(env_id, states[env_id])
        infos = list(self._receive().infos)
        return self._states.copy(), self._spread(infos, ids)

    def step_all(self, env_mask: Any, action: Any) -> tuple[Any, Any, Any, list[Any]]:
        ids = self._selected(env_mask)
        rewards, absorbing = np.zeros(self.number), np.zeros(self.number, bool)
        infos = []
        if len(ids):
            self.pool.send(self._rows(action, "an action").take(ids, axis=0), ids)
            batch = self._receive()
            rewards[ids], infos = batch.outcomes.reward, list(batch.infos)
            if any(infos):
                absorbing[ids] = [info.pop(_ABSORBING, False) for info in infos]
        return self._states.copy(), rewards, absorbing, self._spread(infos, ids)

    def render_all(self, env_mask: Any, record: bool = False) -> np.ndarray:
        """A frame for every env, black where it is not selected; None where there is no frame."""
        ids = self._selected(env_mask)
        shown = self.pool.call("render", record=record, env_ids=ids)
        if not shown or shown[0] is None:
            return np.full(self.number, None)
        frames = np.zeros((self.number, *np.shape(shown[0])), np.asarray(shown[0]).dtype)
        frames[ids] = shown
        return frames

    def seed(self, seed: int) -> None:
        """Env `i` gets `seed + i`."""
        self.pool.apply([partial(seed_env, seed=int(seed) + i) for i in range(self.number)])

    def stop(self) -> None:
        """MushroomRL calls this after every run, so the workers go on."""
        self.pool.call("stop")

    def close_all(self) -> None:
        self.pool.close()

    def _selected(self, env_mask: Any) -> np.ndarray:
        if self.pool.in_flight:  # Ctrl-C has left the last call's results behind
            self._receive()
        return fit.cast(env_mask, np.dtype(bool), (self.number,)).nonzero()[0]

    def _rows(self, values: Any, what: str) -> np.ndarray:
        rows = fit.as_array(values)
        if rows.shape[:1] != (self.number,):
            found = fit.describe(rows)
            raise ValueError(f"expected {what} for each of {self.number} envs, found {found}")
        return rows

    def _receive(self) -> Batch:
        batch = self.pool.recv(wait_all=True)
        self._states[batch.env_id] = batch.obs
        return batch

    def _spread(self, infos: list[Any], ids: np.ndarray) -> list[Any]:
        """An info for every env, from those of the selected ones."""
        if len(ids) == self.number:
            return infos
        spread: list[Any] = [{} for _ in range(self.number)]
        for env_id, info in zip(ids.tolist(), infos, strict=True):
            spread[env_id] = info
        return spread


class _OpenEnded(MushroomDriver):
    """MushroomRL's loop decides when an episode is over, so to the pool none ever is."""

    shares_unchecked = False

    @classmethod
    def of(cls, create: Any) -> "_OpenEnded":
        return cls(create())

    def step(self, action: Any) -> Any:
        state, reward, absorbing, info = self.env.step(action)
        if absorbing:
            info = {**(info or {}), _ABSORBING: True}
        return state, reward, False, False, info
