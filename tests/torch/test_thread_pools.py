from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from rollout._collect.thread_pools import ThreadLimit
from rollout._collect.thread_search import ThreadSearch

pytestmark = pytest.mark.late


def counts():
    return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    with threadpool_limits(4):
        torch.set_num_threads(4)
        yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("cpus", "workers", "inside"), [(4, 4, 1), (4, 9, 1), (4, 2, 2), (9, 1, 4)]
)
def test_pools_get_the_free_cores_at_most_and_are_restored(cpus, workers, inside):
    with pytest.raises(KeyError), ThreadLimit(cpus, workers, False):
        found = counts()
        raise KeyError
    assert found == {inside}
    assert counts() == {4}


def test_limits_in_two_threads_leave_nothing_behind():
    other = ThreadLimit(4, 4, False)
    # The fixture's limit has made threadpoolctl 3.8 ignore other threads.
    getattr(OpenBLASController, "clear_controlling_thread", lambda: None)()

    def limited_blas():
        with threadpool_limits(3, "blas"):
            return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with ThreadPoolExecutor(1) as thread:
        with ThreadLimit(4, 2, False):
            thread.submit(other.__enter__).result()
        thread.submit(other.__exit__).result()
        assert thread.submit(limited_blas).result() == {3}
    assert counts() == {4}


@pytest.mark.parametrize(
    ("rate", "batch_seconds", "best"),
    [
        (lambda threads: threads, 0.01, 16),
        (lambda threads: min(threads, 16 / threads), 0.01, 4),
        (lambda threads: 1 / threads, 0.01, 1),
        (lambda threads: 1 + threads / 1000, 0.01, 1),
        (lambda threads: threads, 0.0001, 1),
    ],
)
def test_the_search_settles_on_the_best_count_and_follows_a_change(rate, batch_seconds, best):
    search, used = ThreadSearch(1, 16), []
    for window in range(800):
        used.append(search.threads)
        search.observe(rate(search.threads) if window < 300 else 1 / search.threads, batch_seconds)
    assert used[:300].count(best) > 285
    assert used[-200:].count(1) > 195


@pytest.mark.parametrize(("repeatable", "last"), [(False, 4), (True, 1)])
def test_a_large_network_gets_the_cores_unless_the_run_must_repeat(repeatable, last, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("rollout._collect.thread_pools.perf_counter", lambda: clock[0])
    limit, used = ThreadLimit(4, 4, repeatable), []
    for call in range(400):
        clock[0] += 50 * (call % 7 == 0)  # the learner's time
        with limit:
            used.append(torch.get_num_threads())
            clock[0] += 0.02 / used[-1]
            limit.count(8)
    assert used[-100:].count(last) > 80
    assert counts() == {4}
