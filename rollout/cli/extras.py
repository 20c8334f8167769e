"""Says which extra to install when a command lacks a library."""

from collections.abc import Iterator
from contextlib import contextmanager

from rollout.dataset import DatasetError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DatasetError(f"{error}; pip install 'shm-rollout[{extra}]' provides it") from error
