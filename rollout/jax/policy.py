"""Calls a jitted function on a batch, with a new key each time."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from rollout._codec.portable import PortableState
from rollout._collect.act import Act
from rollout._data.batch import Batch, InfoKeys, key_defaults
from rollout._tree import Tree
from rollout.jax.padding import Padding, unpadded

jax.tree_util.register_pytree_node(
    Act, lambda act: ((act.action, act.extras, act.state), None), lambda _, parts: Act(*parts)
)


class Policy:
    """Jits `act(params, key, obs)` or `act(params, key, obs, state)`, and returns arrays.

    Batches are padded to the size of the first, or to a half, a quarter or a sixteenth of it. One
    that is larger than all before adds a size at least twice as large. Padding repeats the last
    row, and its results are dropped. A `Ragged` gets empty rows, and its `values` are padded to a
    power of two of items per row. Text and objects are None.

    bfloat16 results are stored as float32. A pickled policy keeps its `params`, and its place in
    the sequence of keys.

    Args:
        act: It gets a padded batch, and returns actions or an `Act`. `state` is None until it
            has returned one.
        params: Any pytree of arrays. After an update, give the new ones to `set_weights`.
        seed: That of the keys. Each actor derives its own.
        info_keys: Keys of each row's info to pass as keywords, or a dict from keys to defaults.
    """

    def __init__(
        self,
        act: Callable[..., Any],
        params: Tree,
        seed: int | None = 0,
        *,
        info_keys: InfoKeys = (),
    ) -> None:
        self._act = act
        self._info_keys = key_defaults(info_keys)
        self._needs_state = not _takes(act, 3, self._info_keys)
        if self._needs_state and not _takes(act, 4, self._info_keys):
            more = "".join(f", {key}=" for key in self._info_keys)
            raise TypeError(
                f"expected act(params, key, obs{more}) or act(params, key, obs, state{more}), "
                f"found act{inspect.signature(act)}"
            )
        self._params = _on_device(params)
        self._bits = np.random.PCG64(seed)  # not a JAX key, since actors reseed NumPy's generators
        self._padding = Padding()
        self._jitted = jax.jit(partial(_with_key, act))

    def __call__(self, batch: Batch) -> Any:
        rows = len(batch)
        size = self._padding.size(rows)
        pad = partial(self._padding.padded, size=size)
        inputs = [pad(batch.obs)]
        if self._needs_state or batch.state is not None:
            inputs.append(pad(batch.state))
        infos = {key: pad(batch.infos.column(key, value)) for key, value in self._info_keys.items()}
        bits = self._bits.random_raw(1).view(np.uint32)
        result = self._jitted(self._params, bits, inputs, infos)
        if not isinstance(result, Act):
            return unpadded(result, rows, size, "actions")
        parts = {"actions": result.action, "extras": result.extras, "state": result.state}
        return Act(*[unpadded(part, rows, size, name) for name, part in parts.items()])

    def __getstate__(self) -> dict[str, Any]:
        return PortableState(vars(self) | {"_params": self.get_weights(), "_jitted": None})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._params = _on_device(self._params)
        self._jitted = jax.jit(partial(_with_key, self._act))

    @property
    def params(self) -> Tree:
        """Assigning to it is `set_weights`."""
        return self._params

    @params.setter
    def params(self, params: Tree) -> None:
        self.set_weights(params)

    def get_weights(self) -> Tree:
        """A copy of `params` with NumPy arrays."""
        return jax.tree_util.tree_map(np.array, self._params)

    def set_weights(self, weights: Tree) -> None:
        """Take new `params`, of JAX or NumPy arrays. It compiles nothing.

        Raises:
            ValueError: Their nesting or shapes are not those of the present ones.
        """
        expected, found = (jax.tree_util.tree_map(np.shape, p) for p in (self._params, weights))
        if found != expected:
            raise ValueError(f"expected weights of shapes {expected}, found {found}")
        self._params = _on_device(weights)


def _with_key(act: Callable[..., Any], params: Tree, bits: Any, inputs: Any, infos: Any) -> Any:
    return act(params, jax.random.wrap_key_data(bits, impl="threefry2x32"), *inputs, **infos)


def _takes(act: Callable[..., Any], arguments: int, keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(act).bind(*range(arguments), **keywords)
    except TypeError:
        return False
    return True


def _on_device(params: Tree) -> Tree:
    """Copies, since the caller may overwrite a NumPy array, or donate a JAX one to its update."""
    return jax.tree_util.tree_map(jax.numpy.array, params)
