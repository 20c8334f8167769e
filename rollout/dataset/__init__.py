"""Rollouts on disk, as Arrow files; see docs/datasets.md.

It runs in the caller, where a thread of each `Writer` compresses and writes. Workers never load it.
"""

from rollout.dataset.errors import DamagedFile, DatasetError, DatasetWarning
from rollout.dataset.reader import Dataset, load
from rollout.dataset.stand_ins import StandIn
from rollout.dataset.writer import Writer

__all__ = ["DamagedFile", "Dataset", "DatasetError", "DatasetWarning", "StandIn", "Writer", "load"]
