"""Time rollout beside its peers and the limit: `python -m bench.compare [workload ...]`."""

import ast
import platform
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from bench.compare import environments, report
from bench.compare.process import ContenderFailed, ContenderProcess
from bench.compare.results import Entry, Race, Results
from bench.compare.spec import CPUS, Contender, Workload
from bench.compare.timer import Sample
from bench.compare.workloads import collecting, games, gaps, training

GROUPS = {
    "collecting": collecting.WORKLOADS,
    "gaps": gaps.WORKLOADS,
    "games": games.WORKLOADS,
    "training": training.WORKLOADS,
}


def run_race(workload: Workload, contenders: list[Contender], rounds: int, seconds: float) -> Race:
    entries = [Entry(each.name, each.role, each.settings, note=each.note) for each in contenders]
    order = [pair for pair in zip(contenders, entries, strict=True) if pair[0].function]
    with ExitStack() as stack:
        # They all start at once, and each is frozen when it is ready.
        processes = {
            each.name: stack.enter_context(closing(ContenderProcess(workload, each)))
            for each, _ in order
            if each.survives_freezing
        }
        starting = [entry for entry in entries if entry.name in processes]
        while starting:
            for entry in [each for each in starting if processes[each.name].has_news()]:
                starting.remove(entry)
                with _noting_failure(workload, entry):
                    processes[entry.name].wait_until_ready()
            time.sleep(0.05)

        def measure(contender: Contender) -> Sample:
            if contender.survives_freezing:
                return processes[contender.name].measure(seconds)
            with closing(ContenderProcess(workload, contender)) as process:
                process.wait_until_ready()
                return process.measure(seconds)

        for _ in range(rounds):
            for contender, entry in order:
                if entry.error is None:
                    with _noting_failure(workload, entry):
                        sample = measure(contender)
                        entry.rates.append(sample.steps / sample.seconds)
                        entry.stalls += sample.stalls
                        entry.disturbed_rounds += sample.disturbed
            order.reverse()  # A drift in the machine's speed then favours nobody.
    return Race(workload.name, workload.targets, entries, workload.title)


@contextmanager
def _noting_failure(workload: Workload, entry: Entry) -> Iterator[None]:
    try:
        yield
    except ContenderFailed as failure:
        entry.error = str(failure)
        print(f"{entry.name} failed on {workload.name}:\n{failure}\n", file=sys.stderr)


def _machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = models[0] if models else platform.machine()
    return f"{CPUS} cores of {cpu}, {platform.system()}, Python {platform.python_version()}"


def _check_names(kind: str, given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            sys.exit(f"Unknown {kind} {name!r}. Choose from: {', '.join(dict.fromkeys(known))}")


def _choose(names: tuple[str, ...]) -> list[Workload]:
    named = GROUPS | {each.name: [each] for group in GROUPS.values() for each in group}
    _check_names("group or workload", list(names), list(named))
    return list({each.name: each for name in names for each in named[name]}.values())


def _variant(original: Contender, changes: str) -> Contender:
    """A copy with other settings, given as `name=value,name=value`."""
    settings: dict[str, object] = {}
    for change in changes.split(","):
        name, _, text = change.partition("=")
        if not name.isidentifier() or not text:
            sys.exit(f"--vary expects contender:name=value,name=value, and found {change!r}")
        settings[name] = text
        with suppress(ValueError, SyntaxError):  # What is no Python literal is text.
            settings[name] = ast.literal_eval(text)
    return replace(original.using(**settings), name=f"{original.name}:{changes}")


def _lineup(workload: Workload, names: list[str], vary: tuple[str, ...]) -> list[Contender]:
    contenders = [each for each in workload.contenders if each.name in names]
    for name, _, changes in (text.partition(":") for text in dict.fromkeys(vary)):
        contenders += [_variant(each, changes) for each in workload.contenders if each.name == name]
    return contenders


def main(
    *workloads: str,
    rounds: Annotated[int, Parameter(validator=Number(gt=0))] = 5,
    seconds: Annotated[float, Parameter(validator=Number(gt=0))] = 0.5,
    only: str | None = None,
    vary: Annotated[tuple[str, ...], Parameter(negative=())] = (),
    json: Path | None = None,
) -> None:
    """Time rollout beside its peers and the limit. Exits with 1 if a contender failed.

    Parameters
    ----------
    workloads
        Groups (collecting, gaps, games, training) or single workloads, from
        bench/compare/workloads. The default is collecting.
    rounds
        Turns that each contender gets.
    seconds
        Length of a turn.
    only
        Contenders to run, with commas between: rollout,limit.
    vary
        Adds a copy of a contender with other settings, and may be repeated:
        rollout:num_workers=1,ordered=True.
    json
        File to keep the results in, for bench.compare.chart and bench.compare.report.
    """
    chosen = _choose(workloads or ("collecting",))
    known = [contender.name for workload in chosen for contender in workload.contenders]
    names = only.split(",") if only else known
    _check_names("contender", names + [text.partition(":")[0] for text in vary], known)

    versions = environments.versions(None)
    for contender in (each for workload in chosen for each in workload.contenders):
        versions |= environments.versions(contender.environment)
    results = Results(_machine(), versions, rounds, seconds)
    print(report.method(results), end="\n\n", flush=True)
    for workload in chosen:
        if contenders := _lineup(workload, names, vary):
            results.races.append(run_race(workload, contenders, rounds, seconds))
            print(report.contenders_table(results.races[-1]), end="\n\n", flush=True)
            if json:
                results.save(json)
    print(report.targets_table(results))
    if any(entry.error for race in results.races for entry in race.entries):
        sys.exit(1)
