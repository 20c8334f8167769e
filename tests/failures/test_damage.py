"""Workers that leave their rings half written, or write nonsense there."""

import gc
import mmap
import os
import random
from functools import partial

import pytest

import rollout
from rollout._shm import Channel
from tests.support import faults
from tests.support.faults import Fault, Tracer
from tests.support.helpers import check_rows, policy, run, two_workers

CONTROL, RING = 4096, 2**16  # the bytes of a segment: counters, then commands, results and replies
RESULTS_PUBLISHED, REPLIES_PUBLISHED = 256, 512


def scribble(start, data):
    """Write into this worker's own segment."""
    (channel,) = [each for each in gc.get_objects() if isinstance(each, Channel)]
    with mmap.mmap(channel.segment, os.fstat(channel.segment).st_size) as memory:
        memory[start : start + len(data)] = data


NOISE = random.Random(0).randbytes(CONTROL + 3 * RING)
SCRIBBLES = {
    "everything": partial(scribble, 0, NOISE),
    "the counters": partial(scribble, 0, NOISE[:CONTROL]),
    "the count of results": partial(scribble, RESULTS_PUBLISHED, (10**6).to_bytes(8, "little")),
    "the count of replies": partial(scribble, REPLIES_PUBLISHED, (10**6).to_bytes(8, "little")),
}


def scribble_and_linger(name):
    SCRIBBLES[name]()
    faults.hang_in_python()


@pytest.mark.parametrize("name", SCRIBBLES)
def test_a_worker_that_scribbles_on_its_rings_is_killed(name):
    factory = partial(Tracer, Fault(partial(scribble_and_linger, name), nth=3))
    with (
        rollout.Pool(factory, 1) as pool,
        pytest.raises(rollout.WorkerDied, match="env 0 was killed for a damaged record"),
    ):
        run(pool)


@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
def test_a_worker_that_scribbles_on_its_counters_is_restarted(tmp_path):
    fault = Fault(partial(scribble_and_linger, "the counters"), nth=3, once=tmp_path / "done")
    with two_workers(fault, on_failure="restart") as pool:
        data = rollout.Collector(pool, policy).collect(steps=8)
        assert pool.stats()["restarts"] == 1
    check_rows(data)
    assert len(data) == 32


class Mine:
    """Ends the worker while it writes the record that holds this."""

    def __reduce__(self):
        faults.sigkill()


class Mined(Tracer):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"ballast": bytes(10**6), "last": Mine() if self.steps == 3 else None}


def test_nothing_of_a_half_written_record_is_seen():
    # Envs 2 and 3 are one group, so env 2's third step is in the record that env 3 never finishes.
    with rollout.Pool([Tracer, Tracer, Tracer, Mined], num_workers=1) as pool:
        collector = rollout.Collector(pool, policy)
        with pytest.raises(rollout.WorkerDied, match="in step of env 3"):
            collector.collect(steps=5)
        data = collector.flush()
    check_rows(data)
    assert data.step[data.env_id >= 2].tolist() == [0, 0, 1, 1]
