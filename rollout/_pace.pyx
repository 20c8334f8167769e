"""Chooses how many process steps to gather, from what the policy and the envs have cost."""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from rollout._sys cimport now_ns

cdef double WAKE_NS = 10_000  # what a batch costs beyond the caller's own code


cdef inline double track(double typical, double sample) noexcept:
    """A running mean that one long pause, such as a learner's update, hardly moves."""
    return typical + (min(sample, 4 * typical) - typical) / 16 if typical else sample + 1


@cython.final
cdef class Pace:
    cdef void ask(self, int64_t now) noexcept:
        if self.delivered_at:
            self.away_ns = track(self.away_ns, now - self.delivered_at)
            self.caller_ns += now - self.delivered_at
        self.delivered_at = 0
        self.asked_at = now

    cdef void deliver(self, Py_ssize_t process_steps, Py_ssize_t rows) noexcept:
        self.delivered_at = now_ns()
        self.waiting_ns += self.delivered_at - self.asked_at
        self.batches += 1
        self.process_steps += process_steps
        self.rows += rows

    cdef void land(self, double busy_ns) noexcept:
        self.step_ns = track(self.step_ns, busy_ns)

    cpdef Py_ssize_t minimum(self) noexcept:
        cdef Py_ssize_t half = (self.groups + 1) // 2
        if self.fixed:
            return self.fixed
        if self.ordered or not self.step_ns or not self.workers:
            return half
        if self.away_ns > self.step_ns * self.groups / self.workers:
            return self.groups  # one call of the policy costs more than a step of every env
        # Enough for the caller's share of the time to be small, but leave the workers some work.
        return max(1, <Py_ssize_t>min(half, 4 * (self.away_ns + WAKE_NS) * self.workers / self.step_ns))

    cdef int64_t patience_ends(self) noexcept:
        """When the automatic minimum stops waiting for stragglers."""
        if self.fixed or self.ordered:
            return INT64_MAX
        return self.asked_at + <int64_t>max(5e6, 2 * self.away_ns)

    cdef int64_t spin_ns(self) noexcept:
        """How long the caller polls before it sleeps."""
        return 100_000 if self.step_ns < 30_000 else 0
