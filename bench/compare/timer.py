"""The program that a contender runs in: it steps for as long as it is told, and reports."""

import pkgutil
import sys
import traceback
from contextlib import closing
from multiprocessing.connection import Connection
from time import perf_counter
from typing import NamedTuple

from bench.compare.contenders import Counts

STALL_SECONDS = 0.25
WARM_UP_SECONDS = 0.1


class Sample(NamedTuple):
    steps: int
    seconds: float
    stalls: int
    disturbed: bool = False  # Other programs were running too.


def measure(counts: Counts, seconds: float, forgive_stalls: bool) -> Sample:
    """Run whole turns until `seconds` are up. A forgiven stall takes no time and gives no steps."""
    steps = stalls = 0
    start = last = perf_counter()
    for count in counts:
        now = perf_counter()
        if forgive_stalls and now - last > STALL_SECONDS:
            stalls += 1
            start += now - last
        else:
            steps += count
        last = now
        if now - start >= seconds:
            break
    return Sample(steps, last - start, stalls)


def serve(connection: Connection) -> None:
    workload, contender = connection.recv()
    function = pkgutil.resolve_name(f"bench.compare.contenders.{contender.function}")
    with closing(function(workload, **contender.settings)) as counts:
        next(counts)
        measure(counts, WARM_UP_SECONDS, forgive_stalls=False)  # Settle before the first pause.
        connection.send(None)
        while (seconds := connection.recv()) is not None:
            # After a freeze, caches are cold and PufferLib's workers doze. The warm-up is at least
            # a whole turn, so it also uses up whatever was done ahead during the pause. No pause
            # follows it, so the timed turns start as far ahead as they end.
            warm_up = measure(counts, WARM_UP_SECONDS, contender.forgive_stalls)
            timed = measure(counts, seconds, contender.forgive_stalls)
            connection.send((timed.steps, timed.seconds, warm_up.stalls + timed.stalls))


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent:
        try:
            serve(parent)
        except BaseException:  # A Rust panic is no Exception.
            parent.send(traceback.format_exc())
