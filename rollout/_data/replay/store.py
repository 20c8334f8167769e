"""The data of a replay buffer, in the shapes of its first rollout."""

from typing import Any, NamedTuple

import numpy as np

from rollout import _tree as tree
from rollout._codec.fit import as_array
from rollout._data.replay.fields import Field, FrameStack
from rollout._data.replay.ring import Draws, Ring, successor_places
from rollout._data.transitions import Rollout
from rollout._tree import Tree


class Sample(NamedTuple):
    """The target of a row is `reward + discount * value(next_obs)`.

    Attributes:
        obs: Before the first step.
        action: That of the first step.
        reward: The discounted sum over the steps taken, in float64.
        next_obs: After the last of them.
        discount: Gamma to the steps taken, or 0 after termination.
    """

    obs: Any
    action: Any
    reward: np.ndarray
    next_obs: Any
    discount: np.ndarray


class SampleWithGlobalState(NamedTuple):
    """The fields of a `Sample`, and then `global_state` and `next_global_state`."""

    obs: Any
    action: Any
    reward: np.ndarray
    next_obs: Any
    discount: np.ndarray
    global_state: Any
    next_global_state: Any


class Store:
    def __init__(
        self,
        capacity: int,
        frame_stack: FrameStack,
        *,
        reward_shape: tuple[int, ...],
        obs: Tree,
        action: Tree,
        global_state: Tree,
    ) -> None:
        self._obs = Field("obs", obs, capacity, frame_stack)
        self._action = Field("action", action, capacity, None)
        self._global_state = Field("global_state", global_state, capacity, 1)
        self._columns = self._obs.columns + self._action.columns + self._global_state.columns
        self._ring = Ring(capacity, reward_shape)

    @classmethod
    def like(cls, data: Rollout, capacity: int, frame_stack: FrameStack) -> "Store":
        return cls(
            capacity,
            frame_stack,
            reward_shape=np.shape(data.reward)[1:],
            obs=data.obs,
            action=data.action,
            global_state=data._current("global_state"),
        )

    @classmethod
    def restored(cls, state: dict[str, Any], capacity: int, frame_stack: FrameStack) -> "Store":
        store = cls(capacity, frame_stack, **state["shapes"])
        store._ring.restore(state["ring"])
        for column, stored in zip(store._columns, state["columns"], strict=True):
            column.restore(store.size, stored)
        return store

    @property
    def size(self) -> int:
        return len(self._ring)

    def add(self, data: Rollout) -> None:
        rows = len(data)
        leaves = self._obs.accept(rows, data.obs, *_next_obs(data))
        leaves += self._action.accept(rows, data.action)
        if (states := data._current("global_state")) is not None or self._global_state.columns:
            successors = _listed(data._current("next_global_state"), rows)
            leaves += self._global_state.accept(rows, states, *successors)
        self._ring.add(data, leaves)

    def sample(self, n: int, draws: Draws, n_step: int, gamma: float) -> Any:
        reward, discount, firsts, lasts = self._ring.sample(n, draws, n_step, gamma, self._columns)
        obs, action = self._obs.nested(firsts), self._action.nested(firsts)
        sample = Sample(obs, action, reward, self._obs.nested(lasts), discount)
        if not self._global_state.columns:
            return sample
        return SampleWithGlobalState(*sample, *map(self._global_state.nested, (firsts, lasts)))

    def state(self) -> dict[str, Any]:
        fields = {
            field.name: field.empty for field in (self._obs, self._action, self._global_state)
        }
        return {
            "shapes": fields | {"reward_shape": self._ring.reward_shape},
            "ring": self._ring.state(),
            "columns": tuple(column.state(self.size) for column in self._columns),
        }


def _next_obs(data: Rollout) -> tuple[Tree, Tree, np.ndarray]:
    """As columns accept it, without building it."""
    if "next_obs" in vars(data):  # it may have been edited
        return _listed(data.next_obs, len(data))
    successors = data.successors
    return successors.obs, data._tail_obs, successor_places(successors.place, successors.tail)


def _listed(successors: Tree, rows: int) -> tuple[Tree, Tree, np.ndarray]:
    successors = tree.map_arrays(as_array, successors)
    return successors, tree.take(successors, slice(0)), np.arange(rows)
