"""Export to Minari, which holds whole episodes of a single agent."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.data_collector.callbacks import EpisodeMetadataCallback
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.storage import get_dataset_path

from rollout import _tree as tree
from rollout._codec.spaces import ARRAY_SPACES
from rollout._data.transitions import Rollout
from rollout.dataset.errors import DatasetError
from rollout.dataset.reader import Dataset
from rollout.dataset.spaces import CustomSpace
from rollout.dataset.values import is_text


@dataclass
class Export:
    path: Path
    episodes: int = 0
    rows: int = 0
    left_out: dict[str, None] = field(default_factory=dict)  # the names of columns


def to_minari(dataset: Dataset, dataset_id: str) -> Export:
    """The Minari dataset appears whole or not at all."""
    try:
        namespace, _, _ = parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # the former if it has no version
        problem = f"expected a Minari id such as cartpole/random-v0, found {dataset_id!r}"
        raise DatasetError(problem) from None
    if dataset.roles:
        raise DatasetError(f"Minari holds one agent per env, found the roles {dataset.roles}")
    if not len(dataset):
        raise DatasetError(f"{dataset.path} is empty")
    both = (
        _space(dataset.observation_space, "obs", lambda: _observations(dataset)),
        _space(dataset.action_space, "action", lambda: (data.action for data in dataset)),
    )
    try:
        export = Export(get_dataset_path(dataset_id))
        if export.path.exists():
            raise DatasetError(f"the Minari dataset {dataset_id} already exists in {export.path}")
        with tempfile.TemporaryDirectory(prefix=".", dir=get_dataset_path()) as scratch:
            draft = Path(scratch, "dataset")
            _write(dataset, dataset_id, both, draft, export)
            if namespace is not None and namespace not in list_local_namespaces():
                create_namespace(namespace)
            draft.rename(export.path)
    except OSError as error:
        raise DatasetError(f"cannot write the Minari dataset {dataset_id}: {error}") from error
    return export


def _write(dataset: Dataset, dataset_id: str, both: Any, folder: Path, export: Export) -> None:
    folder.mkdir()
    storage = MinariStorage.new(
        folder / "data", both[0], both[1], _spec(dataset), jpeg_encoding=False
    )
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    metadata: list[dict[str, float]] = []
    storage.update_episodes(_buffers(dataset, export, metadata))
    if not export.episodes:
        raise DatasetError(f"Minari holds whole episodes, and {dataset.path} has none")
    storage.update_episode_metadata(metadata)


def _buffers(dataset: Dataset, export: Export, metadata: list[Any]) -> Iterator[EpisodeBuffer]:
    for life in dataset.episodes():
        observations = tree.join([life.obs, life.tails.obs])
        _check_episode(life, observations)
        yield EpisodeBuffer(
            id=export.episodes,
            observations=observations,
            actions=life.action,
            rewards=life.reward,  # type: ignore[arg-type]
            terminations=life.terminated,  # type: ignore[arg-type]
            truncations=life.truncated,  # type: ignore[arg-type]
            infos={},  # an episode without them cannot be printed
        )
        metadata.append(EpisodeMetadataCallback()({"rewards": life.reward}))
        export.episodes += 1
        export.rows += len(life)
        for name in ("extras", "infos"):
            export.left_out |= {f"{name}[{key!r}]": None for key in getattr(life, name)}
        if life.global_states is not None:
            export.left_out["global_state"] = None


def _observations(dataset: Dataset) -> Iterator[Any]:
    return (obs for data in dataset for obs in (data.obs, data.tails.obs))


def _space(space: Any, path: str, columns: Callable[[], Iterator[Any]]) -> Any:
    """The space as Minari can hold it. `columns` reads all that is stored for it."""

    def part(key: Any) -> Any:
        if isinstance(space, spaces.Dict) and not _is_hdf5_name(key):
            raise DatasetError(f"Minari cannot hold the key {key!r} of {path}")
        return _space(space[key], f"{path}[{key!r}]", lambda: (each[key] for each in columns()))

    if isinstance(space, spaces.Dict) and len(space):
        return spaces.Dict([(key, part(key)) for key in space])
    if isinstance(space, spaces.Tuple) and len(space):
        return spaces.Tuple(map(part, range(len(space))))
    is_filled_array = isinstance(space, ARRAY_SPACES) and all(space.shape or ())
    if is_filled_array or isinstance(space, spaces.Text):
        return space
    if isinstance(space, CustomSpace) and (text := _text_space(columns())) is not None:
        return text
    raise DatasetError(
        f"Minari cannot hold {path}: expected Box, Discrete, MultiDiscrete, MultiBinary, Text, "
        "Dict or Tuple, none empty, or a custom space of strings, "
        f"found {space.type if isinstance(space, CustomSpace) else space}"
    )


def _text_space(columns: Iterator[Any]) -> spaces.Text | None:
    """One that holds every value, if all are strings as MiniGrid's missions are."""
    longest, characters = 1, set[str]()
    for column in columns:
        if not isinstance(column, np.ndarray) or not all(isinstance(row, str) for row in column):
            return None
        longest = max([longest, *map(len, column)])
        characters.update(*column)
    return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))


def _check_episode(life: Rollout, observations: Any) -> None:
    if life.agent[0] != 0:
        raise DatasetError(f"Minari holds one agent per env, found several in env {life.env_id[0]}")
    if life.reward.dtype.hasobject or life.reward.ndim > 1:
        raise DatasetError(f"Minari holds rewards that are numbers, found {life.reward[0]!r}")
    for leaf in tree.leaves((observations, life.action)):
        for text in leaf if leaf.dtype.hasobject else ():
            if not _is_hdf5_text(text):
                raise DatasetError(f"Minari holds UTF-8 text without NUL, found {text!r:.200}")


def _is_hdf5_text(value: Any) -> bool:
    return is_text(value) and "\0" not in value


def _is_hdf5_name(key: Any) -> bool:
    return _is_hdf5_text(key) and "/" not in key and key not in ("", ".")


def _spec(dataset: Dataset) -> Any:
    """For `recover_environment`, if the config names a registered env and changes nothing of it."""
    match dataset.config.get("env"):
        case {"id": str(env_id), **rest} if not any(rest.values()):
            return gym.registry.get(env_id)
    return None
