"""`rollout collect`."""

from pathlib import Path

from rollout.cli.streams import Settings, Switch, console, prints_on_stderr, say_json
from rollout.cli.view import View, closing_summary
from rollout.runs.config import Config
from rollout.runs.runner import run


def collect(
    file: Path, /, *, settings: Settings = (), resume: Switch = False, json: Switch = False
) -> None:
    """Collect steps, or evaluate a policy, as a config file says.

    Args:
        file: The config, in TOML.
        resume: Continue the dataset at output.path, up to collect.total_steps.
        json: Print the summary as one JSON object.
    """
    config = Config.load(file, settings)
    view = View(config, console(stderr=True))
    try:
        with prints_on_stderr(), view:
            run(config, resume=resume, watch=view.show)
    finally:  # a run that was cut short has a summary too
        if view.summary and json:
            say_json(view.summary)
        elif view.summary:
            console(stderr=False).print(closing_summary(config, view.summary), soft_wrap=True)
