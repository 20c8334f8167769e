"""The `rollout` command, with a module for each subcommand; see docs/command-line.md.

It runs in the caller. It parses arguments and prints, and leaves the work to `runs` and `dataset`.
"""

import traceback
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from rollout.cli.streams import console, log, printable, warnings_in_log
from rollout.errors import ConfigError, RolloutError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130  # as a shell reports Ctrl-C

# By name, so that a command imports nothing for the others.
_COMMANDS = {
    "collect": "Collect steps, or evaluate a policy, as a config file says.",
    "tune": "Find the fastest pool settings for a config file.",
    "inspect": "Summarise a dataset, and check its files.",
    "export": "Copy a dataset's whole episodes to Minari.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        with warnings_in_log():
            status = _app()(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        log(f"error: {printable(str(error))}")
        return MISUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except RolloutError as error:
        cause = error.__cause__ if isinstance(error.__cause__, ConfigError) else error
        misused = isinstance(cause, ConfigError)
        log(f"error: {printable(str(cause)) if misused else cause}")  # others may hold a traceback
        return MISUSED if misused else FAILED
    except Exception:  # such as the policy's own, whose text Python would print as it is
        log(traceback.format_exc().rstrip())
        return FAILED
    return status if isinstance(status, int) else 0


def _app() -> App:
    app = App(
        name="rollout",
        help="Collect reinforcement-learning experience.",
        version=_version,
        console=console(stderr=False),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for name, summary in _COMMANDS.items():
        app.command(f"rollout.cli.{name}:{name}", name=name, help=summary)
    return app


def _version() -> str:
    from importlib.metadata import distributions

    return next((each.version for each in distributions(name="shm-rollout")), "not installed")
