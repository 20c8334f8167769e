"""Reads what the examples log."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# By measure, the tags of its curve and of its final evaluation.
TAGS = {
    "return": ("train/return", "evaluation/return"),
    "win rate": ("train/win_rate", "evaluation/win_rate"),
}


class Run(NamedTuple):
    seed: str
    measure: str
    steps: np.ndarray
    values: np.ndarray
    evaluation: float

    @property
    def late_mean(self) -> float:
        """Over the last tenth of the run."""
        return self.values[self.steps >= 0.9 * self.steps[-1]].mean()


def read_tasks(folders: Sequence[Path]) -> dict[str, list[Run]]:
    if not folders:
        raise SystemExit("expected the folders of finished runs, found none")
    tasks: dict[str, list[Run]] = {}
    for folder in folders:
        task, _, seed = folder.name.rpartition("-")
        tasks.setdefault(task, []).append(_read_run(folder, seed))
    return tasks


def _read_run(folder: Path, seed: str) -> Run:
    log = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()  # 0 keeps all
    found = log.Tags()["scalars"]
    for measure, (curve, evaluation) in TAGS.items():
        if curve in found and evaluation in found:
            steps, values = np.array([(event.step, event.value) for event in log.Scalars(curve)]).T
            return Run(seed, measure, steps.astype(int), values, log.Scalars(evaluation)[-1].value)
    raise SystemExit(f"{folder}: expected a finished run's curve and evaluation, found {found}")
