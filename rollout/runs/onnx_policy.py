"""The policy that a config's `policy.onnx` names."""

import os
from pathlib import Path
from typing import Any

from rollout.errors import ConfigError, Misfit
from rollout.runs.factories import guess

Files = str | dict[str, str]  # by role, if there are roles


def onnx_policy(files: Files, observation_space: Any, action_space: Any, seed: int) -> Any:
    """Checked against the spaces. With roles, those of a role that comes later are not known."""
    if isinstance(files, str):
        return _checked("policy.onnx", files, observation_space, action_space, seed)
    for role in observation_space.keys() - files.keys():
        raise ConfigError(f"policy.onnx has no file for the role {role!r}{guess(role, files)}")
    return {
        role: _checked(
            f"policy.onnx.{role}", file, observation_space.get(role), action_space.get(role), number
        )
        for number, (role, file) in enumerate(files.items(), seed)
    }


def absolute(files: Files) -> Any:
    """A relative path starts at the working directory."""
    if isinstance(files, dict):
        return {role: absolute(file) for role, file in files.items()}
    return str(Path(os.path.expanduser(files)).absolute())


def _checked(key: str, file: str, observation_space: Any, action_space: Any, seed: int) -> Any:
    try:
        from rollout.onnx import Policy
    except ModuleNotFoundError as error:
        raise ConfigError(f"{key}: {error}; pip install 'shm-rollout[onnx]' provides it") from None
    try:
        policy = Policy(absolute(file), seed=seed)
        if observation_space is not None:
            policy.check_spaces(observation_space, action_space)
    except (OSError, Misfit) as error:
        raise ConfigError(f"{key}: {error}") from None
    return policy
