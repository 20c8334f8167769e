"""Results as Markdown: `python -m bench.compare.report results.json`."""

from pathlib import Path

import cyclopts

from bench.compare.results import Entry, Race, Results
from bench.compare.spec import BEST_PEER, Target

NOTHING = "-"


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, aligned so that it reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def per_second(rate: float) -> str:
    rate = float(f"{rate:.3g}")
    if rate < 1e3:
        return f"{rate:g}"
    return f"{rate / 1e6:.3g}M" if rate >= 1e6 else f"{rate / 1e3:.3g}k"


def method(results: Results) -> str:
    return (
        f"Steps per second: medians of {results.rounds} interleaved rounds of "
        f"{results.seconds:g} s. {results.machine}."
    )


def contenders_table(race: Race) -> str:
    header = [race.workload, "steps/s", "min to max", "of limit", "vs best peer", "notes"]
    return _table_of_figures(header, [_contender_row(race, entry) for entry in race.entries])


def targets_table(results: Results) -> str:
    header = ["workload", "rollout", "best peer", "of limit", "measured", "target", "verdict"]
    rows = [_target_row(race, target) for race in results.races for target in race.targets]
    return _table_of_figures(header, rows)


def _table_of_figures(header: list[str], rows: list[list[str]]) -> str:
    """Without the share of the limit, where no race has a limit."""
    share = header.index("of limit")
    if all(row[share] == NOTHING for row in rows):
        header, *rows = (line[:share] + line[share + 1 :] for line in (header, *rows))
    return table(header, rows)


def _ratio(ratio: float | None, against: str) -> str:
    if ratio is None:
        return NOTHING
    return f"{ratio:.1%}" if against == "limit" else f"{ratio:.2f}x"


def _contender_row(race: Race, entry: Entry) -> list[str]:
    if entry.error is not None:
        cause = entry.error.splitlines()[-1][:80].replace("`", "'").replace("|", r"\|")
        return [entry.name, "failed", NOTHING, NOTHING, NOTHING, f"`{cause}`"]
    if not entry.rates:
        return [entry.name, "not run", NOTHING, NOTHING, NOTHING, entry.note]
    notes = {
        entry.note: bool(entry.note),
        BEST_PEER: entry is race.find(BEST_PEER),
        "for reference": entry.role == "reference",
        f"stalls left out: {entry.stalls}": entry.stalls > 0,
        f"rounds on a busy machine: {entry.disturbed_rounds}": entry.disturbed_rounds > 0,
    }
    return [
        entry.name,
        per_second(entry.rate),
        f"{per_second(min(entry.rates))} to {per_second(max(entry.rates))}",
        _ratio(race.ratio(entry.name, "limit"), "limit"),
        _ratio(race.ratio(entry.name, BEST_PEER), BEST_PEER),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _target_row(race: Race, target: Target) -> list[str]:
    ours, peer = race.find(target.contender), race.find(BEST_PEER)
    is_share = target.against == "limit"
    return [
        race.workload + ("" if target.contender == "rollout" else f" ({target.contender})"),
        per_second(ours.rate) if ours else NOTHING,
        f"{peer.name} {per_second(peer.rate)}" if peer else NOTHING,
        _ratio(race.ratio(target.contender, "limit"), "limit"),
        _ratio(race.ratio(target.contender, target.against), target.against),
        f"{target.ratio:.0%} of limit" if is_share else f"{target.ratio:g}x {target.against}",
        _verdict(race, target),
    ]


def _verdict(race: Race, target: Target) -> str:
    # A peer that failed might have been the best, so nothing is claimed without it.
    failed = [
        entry.name
        for entry in race.entries
        if entry.error is not None
        and (
            entry.name in (target.contender, target.against)
            or (entry.role == "peer" and target.against == BEST_PEER)
        )
    ]
    if failed:
        return f"{', '.join(failed)} failed"
    measured = race.ratio(target.contender, target.against)
    if measured is None:
        return "not run"
    if measured >= target.ratio:
        return "met"
    ceiling = race.ratio("limit", target.against)
    if ceiling is not None and ceiling < target.ratio:
        return f"missed (the limit is {ceiling:.2f}x)"
    return "missed"


def main(file: Path, /) -> None:
    """Print the tables for a file that `bench.compare --json` wrote."""
    results = Results.load(file)
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    tables = [targets_table(results), *map(contenders_table, results.races)]
    print(f"{method(results)}\n{versions}.", *tables, sep="\n\n")


if __name__ == "__main__":
    cyclopts.run(main)
