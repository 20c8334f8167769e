"""`rollout tune`."""

import math
from pathlib import Path

from rollout._os.interrupts import exit_on_sigterm
from rollout.cli.streams import Settings, Switch, log, prints_on_stderr, say, say_json
from rollout.errors import ConfigError
from rollout.runs import tables, tuning
from rollout.runs.config import Config


def tune(
    file: Path, /, *, seconds: float = 30, settings: Settings = (), json: Switch = False
) -> None:
    """Try worker counts and minimums, and print the fastest pool table.

    If the config has local actors, it tries counts of them too, and prints the cluster table.

    Args:
        file: The config, in TOML. Its env and policy are used; nothing is stored.
        seconds: The time budget.
        json: Print the table and the trials as one JSON object.
    """
    if not 0 < seconds < math.inf:
        raise ConfigError(f"expected --seconds to be more than 0, found {seconds:g}")
    config = Config.load(file, settings)
    trials: list[tuning.Trial] = []
    with exit_on_sigterm(), prints_on_stderr():
        log("actors    envs  workers  minimum     steps/s")
        for trial in tuning.tune(config, seconds):
            trials.append(trial)
            envs, workers, minimum, speed, actors = trial
            log(f"{actors or '-':>6}{envs:8}{workers:9}{minimum or 'auto':>9}{speed:12,.0f}")
    winner = tuning.best(trials)
    document = tuning.tuned(config, winner).as_dict()
    chosen = {name: document[name] for name in ("pool", "cluster")[: 1 + bool(winner.actors)]}
    if json:
        result = chosen | {"steps_per_second": winner.steps_per_second}
        say_json(result | {"trials": [trial._asdict() for trial in trials]})
        return
    for name, table in chosen.items():
        say("", f"[{name}]" + f"  # {winner.steps_per_second:,.0f} steps/s" * (name == "pool"))
        for key, value in table.items():
            say(f"{key} = {value if isinstance(value, float) else tables.show(value)}")
