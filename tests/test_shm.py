"""The rings, the semaphore and the doorbell, as bytes."""

import os
from collections import deque
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout._shm import Channel, Doorbell
from tests.stress.handoffs import stress

RING_BYTES = 1 << 16
SIZES = st.one_of(
    st.integers(0, 64),
    st.integers(0, RING_BYTES // 3),
    st.integers(RING_BYTES - 64, RING_BYTES + 64),
    st.integers(0, 9 * RING_BYTES),
)


@contextmanager
def both_ends():
    writer = Channel()
    reader = Channel(os.dup(writer.segment), os.dup(writer.overflow))
    try:
        yield writer, reader
    finally:
        writer.close()
        reader.close()


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.sampled_from(["commands", "results", "replies"]), st.none() | SIZES),
        min_size=20,
        max_size=120,
    )
)
def test_rings_are_queues_of_any_sizes(moves):
    expected = {"commands": deque(), "results": deque(), "replies": deque()}
    with both_ends() as (writer, reader):
        for ring, size in moves:
            if size is None:
                wanted = expected[ring].popleft() if expected[ring] else None
                assert getattr(reader, ring).take() == wanted
            else:
                expected[ring].append(os.urandom(size))
                getattr(writer, ring).write(expected[ring][-1])
        for ring, rest in expected.items():
            assert list(iter(getattr(reader, ring).take, None)) == list(rest)


@given(st.integers(0, RING_BYTES // 6), st.integers(1, 3))
def test_a_ring_that_is_read_wraps_instead_of_growing(size, backlog):
    with both_ends() as (writer, reader):
        for number in range(3 * RING_BYTES // (size + 32) + backlog):
            writer.results.write(bytes([number % 256]) * size)
            if number >= backlog:
                assert reader.results.take() == bytes([(number - backlog) % 256]) * size
        assert os.fstat(writer.overflow).st_size == 0


@pytest.mark.linux
def test_outgrown_regions_are_given_back():
    with both_ends() as (writer, reader):
        for order in range(16, 23):
            writer.results.write(bytes(3 << order))
            assert len(reader.results.take()) == 3 << order
        assert os.fstat(writer.overflow).st_blocks * 512 == 8 << 22


@pytest.mark.parametrize("missing", [1, 3])
def test_only_the_step_that_completes_the_count_rings(missing):
    doorbell = Doorbell()
    doorbell.mark()
    assert doorbell.arm(missing)
    for _ in range(missing - 1):
        doorbell.announce()
    assert not doorbell.sleep(0)
    doorbell.announce()
    assert doorbell.sleep(5)
    doorbell.announce()
    assert not doorbell.sleep(0)
    assert not doorbell.arm(missing)
    doorbell.close()


def test_hand_offs_between_processes_lose_no_wake_up():
    tally = stress(handoffs=40_000, seed=1)
    assert (tally.lost, tally.reordered) == (0, 0)
    assert tally.handoffs >= 40_000
    assert tally.parent_sleeps > 100
