"""The memory of large columns is used again, but never while anything can still see it."""

import numpy as np
import pytest
from gymnasium import spaces

import rollout
from tests.support.envs import Counter
from tests.support.helpers import output_of
from tests.support.memory import block_megabytes, memory_in_use

MEGABYTE = 1 << 20


class Frames(Counter):
    """Fills a megabyte with its step count."""

    observation_space = spaces.Box(0, 255, (MEGABYTE,), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.frame(*super().reset())

    def step(self, action):
        return self.frame(*super().step(action))

    def frame(self, _, *rest):
        return np.full(MEGABYTE, self.count, np.uint8), *rest


def collector_of(episode_steps):
    pool = rollout.Pool(lambda: Frames(episode_steps), 8)
    return rollout.Collector(pool, lambda batch: np.zeros(len(batch), int))


def shows(frames, steps):
    return (frames.min(axis=1) == steps).all() and (frames.max(axis=1) == steps).all()


def test_a_view_keeps_its_values_while_columns_of_other_sizes_come_and_go():
    collector, kept = collector_of(4), []
    for steps in (5, 1, 7, 5, 5, 2, 6):
        data = collector.collect(steps=steps)
        assert shows(data.obs, data.step) and shows(data.next_obs, data.step + 1)
        if steps % 2:
            kept.append((data.obs[3:], data.step[3:]))
    collector.pool.close()
    assert all(shows(*view) for view in kept)


@pytest.mark.linux
def test_a_dropped_column_serves_the_next_until_the_last_pool_closes():
    # In a process of its own, since malloc keeps some of what earlier tests have freed.
    output_of("from tests.os.test_pages import check_spares; check_spares()")


def check_spares():
    collector = collector_of(255)

    def resident():
        usage = memory_in_use()
        return usage.rss - usage.shared + block_megabytes() * MEGABYTE

    for _ in range(3):
        collector.collect(steps=30)
    with_spares = resident()
    kept = collector.collect(steps=30)
    assert resident() < with_spares + 100 * MEGABYTE
    collector.pool.close()
    del kept
    assert resident() < with_spares - 200 * MEGABYTE
