"""Carries Gymnasium's registry to workers, where the script that filled it never runs."""

import pickle
import sys
import warnings
from typing import Any

from rollout._codec import pickling

Entry = tuple[dict[str, Any], bytes | str]  # what names a spec; its pickle, or why it has none
_NAMING = ("id", "namespace", "name", "version")


def export() -> list[Entry]:
    if "gymnasium" not in sys.modules:
        return []
    entries: list[Entry] = []
    for spec in sys.modules["gymnasium"].registry.values():
        naming = {key: getattr(spec, key) for key in _NAMING}
        if "payload" in vars(spec):  # this process was itself given it, and has not used it
            entries.append((naming, vars(spec)["payload"]))
            continue
        try:
            entries.append((naming, pickling.dumps(spec)))
        except Exception as error:  # matters only if a worker makes this env
            entries.append((naming, f"the spec of {spec.id} cannot be pickled: {error}"))
    return entries


def install(entries: list[Entry]) -> None:
    from gymnasium.envs.registration import EnvSpec, registry

    class Packed(EnvSpec):
        """Unpickles on first use, so that a worker imports nothing for envs it does not make."""

        def __getattribute__(self, name: str) -> Any:
            if name not in _NAMING and not name.startswith("__"):
                payload = vars(self)["payload"]
                if isinstance(payload, str):
                    raise pickle.PicklingError(payload)
                self.__dict__ = vars(pickle.loads(payload))
                self.__class__ = EnvSpec  # type: ignore[assignment]
            return object.__getattribute__(self, name)

    for naming, payload in entries:
        spec = registry[naming["id"]] = Packed.__new__(Packed)
        vars(spec).update(naming, payload=payload)
    # Importing an env's package registers its ids a second time.
    warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")


def make(env_id: str) -> Any:
    import gymnasium

    return gymnasium.make(env_id)
