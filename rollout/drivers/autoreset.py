"""When a vector env that does not say so resets its envs."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from rollout._codec.spaces import layout_of
from rollout.errors import Misfit


class NextStepCheck:
    """Holds a host that gives no final observations to Gymnasium's default, a reset step.

    Such a step pays nothing and ends nothing. Since a real step may look the same, it counts as
    evidence only if no real step has yet, or if it brings back the env's first observation.
    """

    def __init__(self, space: Any, size: int) -> None:
        self._layout, self._size = layout_of(space), size
        self.confirmed = self._unpaid_step = self._moved = False

    def reset(self, observations: Any) -> None:
        self._ended = np.zeros(self._size, bool)
        self._first = self._layout.unstack(observations, self._size)

    def step(self, observations: Any, rewards: Any, ended: np.ndarray) -> None:
        resetting, self._ended = self._ended, ended
        unpaid = np.asarray(rewards) == 0
        if (resetting & (ended | ~unpaid)).any():
            raise _undeclared("it went on playing in the step after an episode's end")
        if self.confirmed:
            return
        self._unpaid_step |= bool((unpaid & ~resetting).any())
        if self._moved and not (resetting | ended).any():
            return
        rows = self._layout.unstack(observations, self._size)
        at_start = np.array(list(map(partial(data_equivalence, exact=True), rows, self._first)))
        self._moved |= not at_start.all()
        if resetting.any():
            if self._unpaid_step and not (self._moved and at_start[resetting].all()):
                raise _undeclared("its steps do not show when it resets")
            self.confirmed = True
        elif self._moved and at_start[ended].any():
            raise _undeclared("an episode ended on its first observation")


def _undeclared(finding: str) -> Misfit:
    return Misfit(
        f"expected the vector env to declare metadata['autoreset_mode'], since {finding}; "
        "if it resets in the same step, its infos must also have the final_obs"
    )
