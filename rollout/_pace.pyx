"""Chooses how many process steps to gather, from what the policy and the envs have cost."""

cimport cython
from libc.math cimport fabs, sqrt
from libc.stdint cimport INT64_MAX, int64_t

from rollout._sys cimport now_ns, thread_cpu_ns

cdef double WAKE_NS = 8_000  # what a batch costs beyond the caller's own code


cdef inline double track(double typical, double sample) noexcept:
    """A running mean that a long pause, such as a learner's update, hardly moves.

    It starts from next to nothing, so the slow first calls of a policy or env leave no mark.
    """
    return typical + (min(sample, 4 * typical + 1000) - typical) / 8


@cython.final
cdef class Pace:
    cdef void ask(self, int64_t now) noexcept:
        if self.delivered_at:
            self.answer(now)
            self.caller_ns += now - self.delivered_at
        self.delivered_at = 0
        self.asked_at = now

    cdef void answer(self, int64_t now) noexcept:
        if self.answered or not self.delivered_at:
            return
        self.answered = True
        self.away_ns = track(self.away_ns, now - self.delivered_at)
        if self.delivered_cpu:
            self.away_cpu_ns = min(thread_cpu_ns() - self.delivered_cpu, self.away_ns)
        self.delivered_cpu = 0

    cdef void deliver(self, Py_ssize_t process_steps, Py_ssize_t rows) noexcept:
        self.delivered_at = now_ns()
        self.answered = False
        self.waiting_ns += self.delivered_at - self.asked_at
        if process_steps:
            each = (self.delivered_at - self.gathered_at) / <double>process_steps
            self.gather_ns = track(self.gather_ns, each)
        self.batches += 1
        self.rows += rows
        if self.batches % 16 == 1:  # this clock is a system call
            self.delivered_cpu = thread_cpu_ns()

    cdef void land(self, double busy_ns) noexcept:
        cdef double distance = min(fabs(busy_ns - self.step_ns), 4 * self.step_ns)
        self.scatter_ns += (distance - self.scatter_ns) / 32
        self.step_ns = track(self.step_ns, busy_ns)

    cpdef double round_ns(self) noexcept:
        """For a worker to step all its envs once."""
        return self.step_ns * self.groups / max(self.workers, 1) + 1

    cdef bint prefers_lock_step(self) noexcept:
        """Whether one call of the policy per round, with workers idle, delays less than two."""
        cdef double delay = max(0, 2 * self.away_ns - self.round_ns())
        if self.workers >= self.cpus:  # the caller takes its time from a worker, and not evenly
            delay += 3 * self.away_cpu_ns / self.workers
        cdef double least = max(WAKE_NS, self.round_ns() / 16, self.gather_ns * self.groups)
        # With uneven envs, waiting for the slowest would cost more than the call that it saves.
        return delay > self.away_ns > max(least, self.scatter_ns)

    cpdef bint caller_needs_a_cpu(self) noexcept:
        """Whether copying the results out takes longer than making them, as with large images."""
        return self.gather_ns * self.groups > self.round_ns() and not self.prefers_lock_step()

    cpdef int64_t worker_spin_ns(self) noexcept:
        """How long workers poll: until the actions come, if that is soon and delays nobody."""
        if self.workers <= self.cpus and self.away_ns < 600_000:
            return 200_000 + <int64_t>(1.5 * self.away_ns)
        return 200_000

    cpdef Py_ssize_t minimum(self) noexcept:
        cdef Py_ssize_t half = (self.groups + 1) // 2
        if self.fixed:
            return self.fixed
        if self.ordered or not self.batches:
            return half
        if self.prefers_lock_step():
            return self.groups
        if self.caller_needs_a_cpu():
            return 1  # small batches stay in its cache
        # Enough to keep the caller's share of the time to 1/64. But a worker with one group idles
        # while it waits for the others, so there the two losses are balanced.
        cdef double enough = (self.away_ns + WAKE_NS) * self.groups / self.round_ns()
        if self.groups > self.workers:
            enough *= 64
        else:
            enough = sqrt(2 * enough * self.groups / max(self.cpus, 1))
        return max(1, <Py_ssize_t>min(half, enough))

    cdef int64_t patience_ends(self) noexcept:
        """When the automatic minimum stops waiting for stragglers."""
        if self.fixed or self.ordered:
            return INT64_MAX
        return self.asked_at + <int64_t>(1.25 * self.round_ns() + self.away_ns + 200_000)

    cdef int64_t spin_ns(self) noexcept:
        """How long the caller polls before it sleeps: worth it only for short waits."""
        return 300_000 if self.round_ns() < 250_000 else 0
