"""Export to Minari, which holds whole episodes of a single agent."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.storage import get_dataset_path

from rollout import tree
from rollout.dataset.errors import DatasetError
from rollout.dataset.reader import Dataset
from rollout.dataset.values import StandIn, is_text
from rollout.transitions import Rollout

_ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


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
    _check_space(dataset.observation_space, "obs")
    _check_space(dataset.action_space, "action")
    try:
        export = Export(get_dataset_path(dataset_id))
        if export.path.exists():
            raise DatasetError(f"the Minari dataset {dataset_id} already exists in {export.path}")
        with tempfile.TemporaryDirectory(prefix=".", dir=get_dataset_path()) as scratch:
            draft = Path(scratch, "dataset")
            _write(dataset, dataset_id, draft, export)
            if namespace is not None and namespace not in list_local_namespaces():
                create_namespace(namespace)
            draft.rename(export.path)
    except OSError as error:
        raise DatasetError(f"cannot write the Minari dataset {dataset_id}: {error}") from error
    return export


def _write(dataset: Dataset, dataset_id: str, folder: Path, export: Export) -> None:
    folder.mkdir()
    both = dataset.observation_space, dataset.action_space
    storage = MinariStorage.new(folder / "data", *both, _spec(dataset), jpeg_encoding=False)
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    storage.update_episodes(_buffers(dataset, export))
    if not export.episodes:
        raise DatasetError(f"Minari holds whole episodes, and {dataset.path} has none")


def _buffers(dataset: Dataset, export: Export) -> Iterator[EpisodeBuffer]:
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
        )
        export.episodes += 1
        export.rows += len(life)
        for name in ("extras", "infos"):
            export.left_out |= {f"{name}[{key!r}]": None for key in getattr(life, name)}


def _check_space(space: Any, path: str) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if isinstance(space, spaces.Dict) and not _is_hdf5_name(key):
                raise DatasetError(f"Minari cannot hold the key {key!r} of {path}")
            _check_space(part, f"{path}[{key!r}]")
    elif not isinstance(space, spaces.Text) and not (
        isinstance(space, _ARRAYS) and all(space.shape or ())
    ):
        raise DatasetError(
            f"Minari cannot hold {path}: expected Box, Discrete, MultiDiscrete, MultiBinary, Text, "
            f"Dict or Tuple, none empty, found {space.type if type(space) is StandIn else space}"
        )


def _check_episode(life: Rollout, observations: Any) -> None:
    if life.agent[0] != 0:
        raise DatasetError(f"Minari holds one agent per env, found several in env {life.env_id[0]}")
    if life.reward.dtype.hasobject:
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
