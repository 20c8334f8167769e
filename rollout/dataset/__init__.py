"""Rollouts on disk, as Arrow files; see docs/datasets.md."""

from rollout.dataset.errors import DamagedFile, DatasetError, DatasetWarning
from rollout.dataset.reader import Dataset, load
from rollout.dataset.stand_ins import StandIn
from rollout.dataset.writer import Writer

__all__ = ["DamagedFile", "Dataset", "DatasetError", "DatasetWarning", "StandIn", "Writer", "load"]
