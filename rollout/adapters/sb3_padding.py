"""Keeps the padding of matches out of what SB3 learns and reports; see docs/replacements.md."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import currentframe
from traceback import walk_stack
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rollout.adapters.sb3_rows import AgentRows, EnvRows

Model = TypeVar("Model", bound=OnPolicyAlgorithm)


def skip_padding(model: Model) -> Model:
    """Give `model` a rollout buffer that leaves padding out, and return it.

    SB3's `VecMonitor` and `VecNormalize` around its env become those of this module.

    It takes PPO, A2C, TRPO, MaskablePPO and RecurrentPPO. Call it again after `load`.
    `num_timesteps` still counts every row.
    """
    if not isinstance(model, OnPolicyAlgorithm):
        found = type(model).__name__
        raise TypeError(f"expected a model with a rollout buffer, such as PPO, found {found}")
    _rows_of(model.env)
    buffer: Any = model.rollout_buffer
    if not isinstance(buffer, AgentRolloutBuffer):
        # In place, since RecurrentPPO takes no rollout_buffer_class, and `save` would store it.
        buffer.__class__ = _for_agents(buffer.__class__)
    buffer.model = model
    _replace_wrappers(model.env)
    return model


def protect_learner(env: Any) -> None:
    """If a model is resetting `env` to learn, skip padding for it, or else refuse padding."""
    rows = env._rows
    rows.padding = True
    for frame, _ in walk_stack(currentframe()):
        model = frame.f_locals.get("self") if frame.f_code.co_name == "_setup_learn" else None
        if isinstance(model, BaseAlgorithm) and getattr(model.env, "unwrapped", None) is env:
            if isinstance(model, OnPolicyAlgorithm):
                skip_padding(model)
            else:
                rows.padding = False
            return


class AgentRolloutBuffer(RolloutBuffer):
    """Mixed into a model's own kind of buffer, whose minibatches then hold only agents' rows."""

    model: OnPolicyAlgorithm
    active: np.ndarray  # by step and row

    def reset(self) -> None:
        super().reset()
        self.active = np.zeros((self.buffer_size, self.n_envs), bool)
        _replace_wrappers(self.model.env)  # `set_env` may have brought new ones
        self._expect_step()

    def add(self, *args: Any, **kwargs: Any) -> None:
        super().add(*args, **kwargs)
        if not self.full:
            self._expect_step()

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        if self.active.all():
            yield from super().get(batch_size)
            return
        (kept,) = self.active.T.ravel().nonzero()  # in SB3's order: by row, then by step
        if not self.generator_ready:
            next(super().get(1))  # which flattens whatever columns this kind of buffer has
            self._keep(kept)
        if hasattr(self, "hidden_state_shape"):  # recurrent, so runs of steps stay in order
            order = np.roll(np.arange(len(kept)), np.random.randint(len(kept)))
            run_starts = (np.diff(kept, prepend=-2) > 1) | (kept % self.buffer_size == 0)
            more: list[Any] = [run_starts[:, None]]
        else:
            order, more = np.random.permutation(len(kept)), []
        # Of even sizes, since normalizing the advantages of a lone last row gives NaN.
        batches = min(-(-len(kept) // (batch_size or len(kept))), max(len(kept) // 2, 1))
        for indices in np.array_split(order, batches):
            yield self._get_samples(indices, *more)

    def _expect_step(self) -> None:
        rows = _rows_of(self.model.env)
        self.active[self.pos] = rows.active
        rows.padding_expected = True

    def _keep(self, kept: np.ndarray) -> None:
        """In the columns themselves, since SB3 computes the explained variance from those."""
        observations: Any = self.observations
        for columns in (vars(self), observations if isinstance(observations, dict) else {}):
            for name, column in columns.items():
                if isinstance(column, np.ndarray) and column.shape[:1] == (self.active.size,):
                    columns[name] = column[kept]


class VecMonitor(vec_env.VecMonitor):
    """SB3's, which counts no episode for padding, and writes none to its file."""

    def step_wait(self) -> Any:
        venv, padded = self.venv, ~_rows_of(self).active
        observations, rewards, dones, infos = venv.step_wait()
        shown = observations, rewards, dones & ~padded, infos
        self.venv = SimpleNamespace(step_wait=lambda: shown)  # type: ignore[assignment]
        try:
            *_, infos = super().step_wait()
        finally:
            self.venv = venv
        self.episode_returns[padded] = self.episode_lengths[padded] = 0
        return observations, rewards, dones, infos


class VecNormalize(vec_env.VecNormalize):
    """SB3's, whose means and variances are those of the agents' rows."""

    def reset(self) -> Any:
        with self._agents_only():
            return super().reset()

    def step_wait(self) -> Any:
        with self._agents_only():
            return super().step_wait()

    @contextmanager
    def _agents_only(self) -> Iterator[None]:
        rows = _rows_of(self)
        acted = rows.active
        observed: Any = self.obs_rms if self.norm_obs else {}
        masks = {self.ret_rms: lambda: acted}
        for moments in observed.values() if isinstance(observed, dict) else [observed]:
            masks[moments] = lambda: rows.active
        for moments, mask in masks.items():
            vars(moments)["update"] = partial(_update_rows, moments.update, mask)
        try:
            yield
        finally:
            for moments in masks:
                del vars(moments)["update"]


def _update_rows(update: Callable[[Any], None], mask: Callable[[], Any], values: Any) -> None:
    update(values[mask()])


@cache
def _for_agents(kind: type) -> type:
    if kind is RolloutBuffer:
        return AgentRolloutBuffer
    return type(f"Agent{kind.__name__}", (AgentRolloutBuffer, kind), {})


def _replace_wrappers(env: Any) -> None:
    ours: dict[type, type] = {vec_env.VecMonitor: VecMonitor, vec_env.VecNormalize: VecNormalize}
    while isinstance(env, vec_env.VecEnvWrapper):
        env.__class__ = ours.get(type(env), type(env))
        env = env.venv


def _rows_of(env: Any) -> AgentRows | EnvRows:
    innermost = getattr(env, "unwrapped", env)
    rows = getattr(innermost, "_rows", None)
    if not isinstance(rows, AgentRows | EnvRows):
        raise TypeError(f"expected rollout's VecEnv, found {type(innermost).__name__}")
    if env.num_envs != len(rows.active):
        found = f"{env.num_envs} for {len(rows.active)}"
        raise ValueError(f"expected wrappers that keep the VecEnv's rows, found {found}")
    return rows
