"""Calls a `TensorDictModule` as TorchRL's collectors do. It never imports tensordict first."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollout._collect.act import Act
from rollout._tree import Tree, leaves
from rollout.errors import Misfit


def is_keyed(module: Any) -> bool:
    library = sys.modules.get("tensordict.nn")
    return library is not None and isinstance(module, library.TensorDictModuleBase)


def context(module: Any, first: Callable[[], np.ndarray]) -> dict[str, Any]:
    """Its inputs beside the batch's. It samples unless the caller has chosen otherwise."""
    library = sys.modules["tensordict.nn"].probabilistic
    inputs = {"interaction": library.interaction_type() or library.InteractionType.RANDOM}
    return inputs | {"first": first()} if "is_init" in module.in_keys else inputs


def call(module: Any, method: Callable[[Any], Any], inputs: Mapping[str, Tree]) -> Act:
    """What it writes under "next" is its state. Its other results beside "action" are extras."""
    from tensordict import TensorDict
    from tensordict.nn import set_interaction_type

    obs, given = _keyed(inputs["obs"]), {**inputs.get("infos", {}), **inputs.get("state", {})}
    if "first" in inputs:
        given["is_init"] = inputs["first"].unsqueeze(1)
    if not isinstance(inputs["obs"], Mapping):
        obs = {_observation_key(module, given): obs}
    data = TensorDict({**obs, **given}, [len(leaves(obs)[0])])
    with set_interaction_type(inputs["interaction"], thread_local=True):
        data = method(data)
    if "action" not in data.keys():  # noqa: SIM118  # iterating it gives its rows
        raise Misfit(f"expected the module to write 'action', found out_keys {module.out_keys}")
    written = data.select(*module.out_keys, strict=False).exclude("action", "next", *obs)
    extras = written.to_dict()
    if (state := data.get("next", None)) is not None:
        state = state.to_dict()
        for key, after in state.items():  # a loss runs the module again from these
            extras[key] = given[key] if key in given else after.new_zeros(after.shape)
    action = data["action"]
    return Act(action.to_dict() if isinstance(action, TensorDict) else action, extras, state)


def _keyed(tree: Tree) -> Tree:
    """With the keys that `to_tensordict` gives."""
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    return {str(k): _keyed(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree


def _observation_key(module: Any, given: Mapping[str, Any]) -> Any:
    """The one key that nothing else fills, or else TorchRL's usual one."""
    recurrent = {key[-1] for key in module.out_keys if key[0] == "next"}
    missing = [key for key in module.in_keys if key not in given and key not in recurrent]
    return missing[0] if len(missing) == 1 and isinstance(missing[0], str) else "observation"
