"""`rollout inspect` and `rollout export`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.dataset.errors import DatasetError, DatasetWarning
from rollout.dataset.reader import load
from rollout.dataset.summary import printable, summarise


def inspect(directory: Path, /, *, plot: Path | None = None) -> None:
    """Summarise a dataset, and check every file against its checksum.

    Args:
        directory: The dataset's folder.
        plot: Also draw the episodes' returns and lengths in this file (.png, .svg or .pdf).
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DatasetWarning)  # `verify` names each file once
        dataset = load(directory, skip_damaged=True)
        print(summarise(dataset), flush=True)
    if damage := dataset.verify():
        raise DatasetError("\n".join(map(str, damage)))
    print("Every file matches its checksum.")
    if plot is not None:
        with _needing("plot"):
            from rollout.dataset.plot import draw

            draw(dataset, Path(plot))
        print(printable(f"Drew {plot}."))


def export(directory: Path, /, *, minari: str) -> None:
    """Copy a dataset's whole episodes to a Minari dataset, with images kept lossless.

    Args:
        directory: The dataset's folder.
        minari: The new dataset's id, such as cartpole/random-v0.
    """
    dataset = load(directory)
    with _needing("minari"):
        from rollout.dataset.minari import to_minari

        done = to_minari(dataset, minari)
    print(printable(f"Wrote {done.episodes:,} episodes ({done.rows:,} steps) to {done.path}."))
    if done.rows < len(dataset):
        print(f"Left out {len(dataset) - done.rows:,} steps of episodes that are not whole.")
    if done.left_out:
        print(printable(f"Left out what Minari has no place for: {', '.join(done.left_out)}."))


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DatasetError(f"{error}; pip install 'shm-rollout[{extra}]' provides it") from error
