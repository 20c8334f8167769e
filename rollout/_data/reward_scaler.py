"""`RewardScaler`: divides rewards by the deviation of the discounted return along each life."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from rollout._codec import fit
from rollout._data.links import accumulate
from rollout._data.moments import Moments, deviation, float_type, positive, scaled
from rollout._data.running import continue_lives, keep_lives, life_table
from rollout._data.transitions import Rollout
from rollout.errors import Misfit, UsageError

_MOST_ABSENT_LIVES = 2**16  # those of a closed pool or a removed env never come back


class RewardScaler:
    """Scales rewards as SB3's `VecNormalize` does; see docs/recipes/normalising.md.

    It divides them by the standard deviation of each life's discounted return so far. Each
    component of a vector reward has its own.

    Args:
        gamma: The learner's discount.
        clip: The greatest magnitude of a result, or None.
        epsilon: Added to the variance.
    """

    __module__ = "rollout"  # so that pickles name no private module

    def __init__(
        self, gamma: float = 0.99, *, clip: float | None = 10.0, epsilon: float = 1e-8
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"expected gamma from 0 to 1, found {gamma}")
        self.gamma = gamma
        self.clip = None if clip is None else positive("clip", clip)
        self.epsilon = positive("epsilon", epsilon)
        self._moments = Moments.initial(())
        # (life, next step, return) by (origin, env, agent), oldest first. A life that is cut
        # between calls shows no end, but the next one in its slot replaces it.
        self._open: dict[tuple[int, ...], tuple[int, int, list[float]]] = {}

    def __call__(self, rewards: Any) -> np.ndarray:
        """The scaled rewards of a rollout, or of an array. The statistics do not change.

        Raises:
            UsageError: There has been no `update`.
        """
        rewards = self._checked(rewards.reward if isinstance(rewards, Rollout) else rewards)
        dtype = float_type(rewards)
        if not rewards.size:
            return rewards.astype(dtype)
        if not self._moments.rows:
            raise UsageError("the RewardScaler has no statistics: call its update(data) first")
        std = deviation(self._moments.var, self.epsilon).astype(dtype)
        return scaled(rewards.astype(dtype, copy=False), std, self.clip)

    def update(self, data: Rollout) -> None:
        """Add the returns of a rollout. Give it each one once, in order.

        Raises:
            Misfit: A reward is no finite number, or has a new shape. Nothing has changed.
        """
        if not isinstance(data, Rollout):
            hint = ": make a RewardScaler for each role" if isinstance(data, Mapping) else ""
            raise TypeError(f"expected a Rollout, found {fit.describe(data)}{hint}")
        if not len(data):
            return
        rewards = self._checked(data.reward)
        moments = self._moments if self._moments.rows else Moments.initial(rewards.shape[1:])
        if rewards.shape != (expected := (len(data), *moments.mean.shape)):
            raise Misfit(f"expected shape {expected}, found {rewards.shape}").within("reward")
        table, returns = life_table(data), np.array(rewards, np.float64, order="C")
        by_row = returns.reshape(len(data), -1)
        previous, continued = continue_lives(table, by_row, self._open, self.gamma)
        accumulate(by_row, previous, np.full(len(data), self.gamma, np.float64))
        self._moments = moments.including(returns, "reward")

        for slot in continued:
            self._open.pop(slot, None)
        present = keep_lives(table, by_row, self._open)
        excess = len(self._open) - present - _MOST_ABSENT_LIVES
        for slot in list(islice(self._open, max(excess, 0))):
            del self._open[slot]

    def state_dict(self) -> dict[str, Any]:
        """The statistics and the returns under way, as plain lists for JSON or `torch.save`."""
        statistics = {name: array.tolist() for name, array in self._moments.named("").items()}
        return statistics | {"lives": [[*slot, *kept] for slot, kept in self._open.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        _, mean, _, lives = fit.fields(state, ("count", "mean", "var", "lives"), False)
        moments = Moments.loaded(state, "", np.shape(mean))
        self._open = {tuple(slot): (life, step, total) for *slot, life, step, total in lives}
        self._moments = moments

    def _checked(self, rewards: Any) -> np.ndarray:
        array, shape = fit.as_array(rewards), self._moments.mean.shape
        if array.dtype.kind not in "biuf":
            raise Misfit(f"expected numbers, found {fit.describe(rewards)}").within("reward")
        if shape and array.size and array.shape[-len(shape) :] != shape:
            raise Misfit(f"expected rows of shape {shape}, found {array.shape}").within("reward")
        return array
