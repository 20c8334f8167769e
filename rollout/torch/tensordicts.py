"""A rollout in TorchRL's layout."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rollout import _tree as tree
from rollout._codec.fit import describe
from rollout._data.transitions import Rollout
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit
from rollout.torch.tensors import to_tensors

if TYPE_CHECKING:
    from tensordict import TensorDict

_FLAGS = "done", "terminated", "truncated"


def to_tensordict(
    data: Rollout, dtype: torch.dtype | None = None, *, max_items: int | None = None
) -> "TensorDict":
    """A copy with one batch dimension, life after life, for TorchRL's losses and buffers.

    A life that goes on past the rollout ends as truncated, so estimators bootstrap it there.

    - Observations are under "observation", or a Dict's own keys, and the same under "next". So is
      "global_state".
    - Extras are at the top, where PPO wants "action_log_prob". Infos are under "next".
    - "is_init" marks each life's first row here.
    - "collector" has "traj_ids", "env_id", "agent" and the original "row".
    - A `Ragged` becomes padded "values" and a "mask".

    Args:
        data: With roles, that of one role.
        dtype: For all floats. By default rewards are float32, and the others keep theirs.
        max_items: The width to which a `Ragged` is padded. By default that of its longest row.

    Raises:
        Misfit: Two columns have one name, or a row has more than `max_items`.
    """
    from tensordict import NonTensorStack, TensorDict

    if not isinstance(data, Rollout):
        hint = ": convert the rollout of each role" if isinstance(data, Mapping) else ""
        raise TypeError(f"expected a Rollout, found {describe(data)}{hint}")
    rows = np.lexsort((_narrow(data.step), _narrow(data.successors.tail)))
    done = data.next_row[rows] != np.append(rows[1:], len(rows))
    terminated = np.asarray(data.terminated[rows], bool)
    truncated = np.logical_or(data.truncated[rows], done & ~terminated)
    done |= terminated | truncated

    def stored(name: str) -> Tree:
        """A column that is built on demand is not built and kept for this."""
        return (
            _select(vars(data)[name], rows) if name in vars(data) else data._env_column(name, rows)
        )

    def column(name: str) -> Tree:
        return _dense([stored(name)], max_items)[0]

    obs, next_obs = _dense([stored("obs"), stored("next_obs")], max_items)
    if not isinstance(data.obs, Mapping):  # as in TorchRL's envs, a dict's keys are at the top
        obs, next_obs = {"observation": obs}, {"observation": next_obs}
    states = _dense([stored("global_state"), stored("next_global_state")], max_items)
    state, next_state = ({} if each is None else {"global_state": each} for each in states)

    def markers(ends: np.ndarray, is_init: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        names = *_FLAGS, "is_init", "step_count"
        columns = *ends, is_init, steps.astype(np.int64, copy=False)
        return {name: each[:, None] for name, each in zip(names, columns, strict=True)}

    def converted(value: Tree) -> Any:
        if isinstance(value, dict):
            parts = {str(key): converted(part) for key, part in value.items()}
            return TensorDict(parts, [len(rows)])
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            return NonTensorStack(*value)
        return to_tensors(value, dtype=dtype) if dtype else torch.as_tensor(value)

    reward, step, never = data.reward[rows], data.step[rows], np.zeros((4, len(rows)), bool)
    if dtype is None and not reward.dtype.hasobject:
        reward = reward.astype(np.float32)
    after = _merged(
        next_obs,
        next_state,
        markers(np.stack([done, terminated, truncated]), never[3], step + 1),
        {"reward": reward[:, None] if reward.ndim == 1 else reward},
        column("infos"),
    )
    if reward.ndim > 1:  # TorchRL's estimators want a flag for each component
        for name in _FLAGS:
            after[name] = after[name].repeat(reward.shape[1], 1)
    ids = {"env_id": data.env_id[rows], "agent": data.agent[rows], "row": rows}
    ids["traj_ids"] = (data.life ^ data.origin)[rows] & (2**63 - 1)  # pools may share life ids
    before = _merged(
        obs,
        state,
        markers(never[:3], np.append(done[-1:], done[:-1]), step),
        {"action": column("action"), "collector": ids, "next": after},
        column("extras"),
    )
    return converted(before)


def _narrow(numbers: np.ndarray) -> np.ndarray:
    """NumPy sorts those of up to 16 bits in linear time."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _select(values: Tree, rows: np.ndarray) -> Tree:
    """`take` is several times as quick as indexing where rows are short."""
    if isinstance(values, np.ndarray) and not values.dtype.hasobject:
        return values.take(rows, 0)
    return tree.select(values, rows)


def _merged(*groups: dict[Any, Any]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for group in groups:
        if shared := [key for key in group if key in merged]:
            raise Misfit(
                "expected observations, extras, infos and TorchRL's own entries to have "
                f"different keys, found {shared[0]!r} twice"
            )
        merged |= group
    return merged


def _dense(trees: list[Tree], max_items: int | None) -> list[Tree]:
    """Dicts for tuples, and padded values with a mask for a `Ragged`, equally wide in all trees."""
    first = trees[0]
    if isinstance(first, Ragged):
        longest = max(int(each.lengths.max(initial=0)) for each in trees)
        if max_items is not None and longest > max_items:
            raise Misfit(f"expected rows of up to max_items={max_items}, found one of {longest}")
        width = longest if max_items is None else max_items
        masks = [np.arange(width) < each.lengths[:, None] for each in trees]
        items = _dense([each.values for each in trees], max_items)
        return [
            {"values": _spread(*pair), "mask": pair[1]} for pair in zip(items, masks, strict=True)
        ]
    if not isinstance(first, Mapping | tuple):
        return trees
    keys = list(first.keys() if isinstance(first, Mapping) else range(len(first)))
    parts = {key: _dense([each[key] for each in trees], max_items) for key in keys}
    return [{key: parts[key][at] for key in keys} for at in range(len(trees))]


def _spread(items: Tree, mask: np.ndarray) -> Tree:
    def spread(values: np.ndarray) -> np.ndarray:
        padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
        padded[mask] = values
        return padded

    return tree.map_leaves(spread, items)
