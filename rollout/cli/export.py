"""`rollout export`."""

from pathlib import Path

from rollout.cli.extras import needing
from rollout.cli.streams import say
from rollout.dataset import load


def export(directory: Path, /, *, minari: str) -> None:
    """Copy a dataset's whole episodes to a Minari dataset, with images kept lossless.

    Args:
        directory: The dataset's folder.
        minari: The new dataset's id, such as cartpole/random-v0.
    """
    dataset = load(directory)
    with needing("minari"):
        from rollout.dataset.minari import to_minari

        done = to_minari(dataset, minari)
    say(f"Wrote {done.episodes:,} episodes ({done.rows:,} steps) to {done.path}.")
    if done.rows < len(dataset):
        say(f"Left out {len(dataset) - done.rows:,} steps of episodes that are not whole.")
    if done.left_out:
        say(f"Left out what Minari has no place for: {', '.join(done.left_out)}.")
