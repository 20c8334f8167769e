"""Takes a folder for one run: a new dataset, or the next run of one that matches."""

import os
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from rollout._os.files import sync
from rollout.dataset import manifest, values
from rollout.dataset.errors import DatasetError
from rollout.dataset.manifest import Manifest, Run
from rollout.dataset.parts import PartReader
from rollout.dataset.store import FOLDERS, Store

#: These say how much is collected, how fast and where to. They may change from run to run.
FREE_KEYS = (
    *("output", "collect.total_steps", "cluster.address", "cluster.cpus_per_actor"),
    *("pool.num_workers", "pool.min_process_steps", "pool.ordered", "pool.launch_delay"),
    *("pool.step_timeout", "pool.on_failure", "pool.max_restarts", "pool.max_worker_memory"),
    *("pool.start_method", "pool.close_timeout"),
)
_UNSET = object()


def begin_run(folder: Path, config: Any, resume: bool) -> Store:
    """Call it with the lock held. The run is on disk before any of its data, crash or not."""
    found = [name for name in (manifest.NAME, *FOLDERS) if os.path.lexists(folder / name)]
    if found and not resume:
        raise DatasetError(
            f"{folder} already holds a dataset (found {found[0]}); "
            "resume it (--resume) or choose another path"
        )
    store = Store(folder, manifest.read(folder) if found else Manifest())
    if found:
        for key, stored, given in differences(store.manifest.runs[0].config, config):
            raise DatasetError(
                f"cannot resume {folder} with a different {key}: expected {stored}, found {given}"
            )
        for part in store.manifest.parts:
            for damage in PartReader(folder, part).check(contents=False):
                raise damage
        store.finish()
        store.sweep()
    store.manifest.runs.append(Run(datetime.now(timezone.utc).isoformat("T", "seconds"), config))
    store.commit()
    sync(folder.parent)
    return store


def differences(stored: Any, given: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    """The dotted keys where two encoded configs differ, with both values."""
    if key in FREE_KEYS:
        return
    tables: list[Any] = [{} if value is _UNSET else value for value in (stored, given)]
    if all(isinstance(table, Mapping) for table in tables) and "$standin" not in tables[0]:
        for name in tables[0] | tables[1]:
            old, new = (table.get(name, _UNSET) for table in tables)
            yield from differences(old, new, f"{key}.{name}" if key else name)
    elif not values.agree(stored, given):
        yield key, _shown(stored), _shown(given)


def _shown(value: Any) -> str:
    return "no such key" if value is _UNSET else f"{msgspec.json.encode(value).decode():.200}"
