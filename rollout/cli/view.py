"""What `rollout collect` shows while it runs, and at its end."""

import math
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollout.cli.streams import log, printable
from rollout.runs.config import Config
from rollout.runs.summary import RECENT_EPISODES, Summary

_FIRST_LINE_SECONDS, _LONGEST_GAP_SECONDS = 1.0, 60.0
_METER_WIDTH = 20
_LABEL_WIDTH = 12


class View:
    """A panel that redraws itself in a terminal. Elsewhere plain lines, at growing intervals."""

    def __init__(self, config: Config, console: Console) -> None:
        self.summary: Summary | None = None
        self._config = config
        self._heard_at = time.monotonic()
        self._next_line = _FIRST_LINE_SECONDS
        self._live = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(
                console=console, get_renderable=self._panel, refresh_per_second=2, transient=True
            )

    def __enter__(self) -> "View":
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, summary: Summary) -> None:
        self.summary, self._heard_at = summary, time.monotonic()
        if not self._live and summary.status == "running" and summary.seconds >= self._next_line:
            self._next_line = summary.seconds + min(summary.seconds, _LONGEST_GAP_SECONDS)
            log(plain_line(self._config, summary))

    def _panel(self) -> RenderableType:
        config, summary = self._config, self.summary
        silence = time.monotonic() - self._heard_at
        if summary is None:
            return Text(f"Starting {_name(config)}  {_clock(silence)}", "dim")
        done, total, unit = _progress(config, summary)
        load = summary.load
        timing = f"{_clock(summary.seconds + silence)} elapsed{_time_left(config, summary)}"
        rows = Table.grid(padding=(0, 2))
        rows.add_column(style="dim", no_wrap=True)
        for label, value in (
            ("progress", _meter(done / total, f"{done:,} of {total:,} {unit}")),
            ("speed", f"{_rate(summary.steps_per_second)} steps/s, {timing}"),
            ("return", _recent(summary)),
            ("workers", _meter(load.workers_busy, f"busy, {summary.restarts} restarts")),
            ("policy", _meter(load.policy_busy, f"busy, {load.batch_size:,.0f} rows a batch")),
            ("bottleneck", Text(summary.bottleneck or "not known yet", "yellow")),
        ):
            rows.add_row(label, value)
        return Group(Text(_title(config, summary), "bold"), rows)


def plain_line(config: Config, summary: Summary) -> str:
    (done, total, unit), load = _progress(config, summary), summary.load
    parts = (
        f"{_clock(summary.seconds)} {done:,} of {total:,} {unit}",
        f"{_rate(summary.steps_per_second)} steps/s",
        f"return {_number(summary.recent_return)}",
        f"batch {load.batch_size:,.0f}",
        f"workers {load.workers_busy:.0%}",
        f"policy {load.policy_busy:.0%}",
        f"restarts {summary.restarts}",
        f"bottleneck: {summary.bottleneck or 'not known yet'}",
    )
    return " | ".join(parts)


def closing_summary(config: Config, summary: Summary) -> Text:
    load = summary.load
    by_role = ", ".join(f"{r} {_number(mean)}" for r, mean in summary.mean_return_by_role.items())
    unfinished = summary.status != "finished"
    rows = {
        "policy": config.policy.is_random and "random actions, since the config names no [policy]",
        "steps": f"{summary.steps:,} in {_duration(summary.seconds)}",
        "speed": summary.steps and f"{_rate(summary.steps_per_second)} steps/s",
        "episodes": f"{summary.episodes:,}",
        "unscored": not summary.episodes
        and summary.unscored
        and f"{summary.unscored:,} ended, but the env's monitor has seen no game end",
        "mean return": summary.episodes and _number(summary.mean_return),
        "by role": by_role,
        "mean length": summary.episodes and _number(summary.mean_length),
        "busy": summary.bottleneck
        and f"workers {load.workers_busy:.0%}, policy {load.policy_busy:.0%}, "
        f"with {load.batch_size:,.0f} rows a batch",
        "bottleneck": summary.bottleneck,
        "restarts": summary.restarts,
        "seed": str(summary.seed),
        "dataset": _dataset(config, summary),
        "to go on": summary.output and unfinished and "run the same command with --resume",
    }
    text = Text()
    text.append(f"{summary.status.capitalize()}: {_title(config, summary)}", "bold")
    for label, value in rows.items():
        if value:
            text.append(f"\n{label:{_LABEL_WIDTH}}", "dim").append(printable(str(value)))
    return text


def _dataset(config: Config, summary: Summary) -> str:
    if summary.output:
        return f"{summary.output} ({summary.stored_steps:,} steps)"
    if config.collect.episodes:
        return "none, since an evaluation stores nothing"
    return "none; to keep the steps, add --set output.path=FOLDER"


def _name(config: Config) -> str:
    env = config.env
    return printable(" ".join(map(str, [env.id or env.factory, *env.args])))


def _title(config: Config, summary: Summary) -> str:
    if not summary.num_envs:
        return _name(config)
    envs, workers = _count(summary.num_envs, "env"), _count(summary.num_workers, "worker")
    return f"{_name(config)}, {envs} on {workers}"


def _progress(config: Config, summary: Summary) -> tuple[int, int, str]:
    if config.collect.total_steps:
        return summary.earlier_steps + summary.steps, config.collect.total_steps, "steps"
    total = config.collect.episodes or 1
    return min(summary.episodes, total), total, "episodes"  # each agent's life counts as one


def _time_left(config: Config, summary: Summary) -> str:
    done, total, _ = _progress(config, summary)
    if not config.collect.total_steps or not summary.steps_per_second:
        return ""
    return f", {_clock(max(total - done, 0) / summary.steps_per_second)} left"


def _recent(summary: Summary) -> str:
    if not summary.episodes:
        return "no episode has ended yet"
    last = min(summary.episodes, RECENT_EPISODES)
    episodes = _count(summary.episodes, "episode")
    return f"{_number(summary.recent_return)}, the mean of the last {last} of {episodes}"


def _meter(share: float, note: str) -> Table:
    bar = ProgressBar(1, share, _METER_WIDTH, complete_style="cyan", finished_style="cyan")
    line = Table.grid(padding=(0, 1))
    line.add_column(width=_METER_WIDTH)
    line.add_row(bar, f"{min(share, 1):4.0%} {note}")
    return line


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _number(value: float | None) -> str:
    if value is None:
        return "none yet"
    return f"{value:,.2f}" if 1 <= abs(value) < 1e12 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else _clock(seconds)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(math.floor(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
