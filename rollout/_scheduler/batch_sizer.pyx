"""Chooses how many process steps to gather, from what the policy and the envs have cost."""

cimport cython
from libc.math cimport fabs, log, sqrt
from libc.stdint cimport INT64_MAX, int64_t

from rollout._os.calls cimport now_ns, thread_cpu_ns

cdef double WAKE_NS = 8_000  # what a batch costs beyond the caller's own code
cdef double COPIED_BYTES_PER_NS = 10


cdef inline double track(double typical, double sample) noexcept:
    """A running mean that a long pause, such as a learner's update, hardly moves.

    It starts from next to nothing, so the slow first calls of a policy or env leave no mark.
    """
    return typical + (min(sample, 4 * typical + 1000) - typical) / 8


@cython.final
cdef class BatchSizer:
    cdef void ask(self, int64_t now) noexcept:
        if self.delivered_at:
            self.answer(now)
            self.caller_ns += now - self.delivered_at
        if self.delivered_cpu:
            self.batch_cpu_ns = thread_cpu_ns() - self.delivered_cpu
        self.delivered_at = self.delivered_cpu = 0
        self.asked_at = now

    cdef void answer(self, int64_t now) noexcept:
        if self.answered or not self.delivered_at:
            return
        self.answered = True
        self.away_ns = track(self.away_ns, now - self.delivered_at)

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

    cdef void land(self, double busy_ns, size_t frame_bytes, int groups) noexcept:
        busy_ns /= groups
        cdef double distance = min(fabs(busy_ns - self.step_ns), 4 * self.step_ns)
        self.scatter_ns += (distance - self.scatter_ns) / 32
        self.step_ns = track(self.step_ns, busy_ns)
        self.copy_ns = track(self.copy_ns, frame_bytes / COPIED_BYTES_PER_NS / groups)

    cpdef double round_ns(self) noexcept:
        """For a worker to step all its envs once."""
        return self.step_ns * self.groups / max(self.workers, 1) + 1

    cdef double call_ns(self) noexcept:
        """What the caller spends on a batch, also after it has sent the actions."""
        return max(self.away_ns, self.batch_cpu_ns)

    cdef bint prefers_lock_step(self) noexcept:
        """Whether one call of the policy per round, with workers idle, delays less than two."""
        cdef double delay = max(0, 2 * self.away_ns - self.round_ns())
        if self.workers >= self.cpus:  # the caller takes its time from a worker, and not evenly
            delay += 3 * self.batch_cpu_ns / self.workers
        # With uneven envs, waiting for the slowest would cost more than the call that it saves.
        cdef double slowest = self.scatter_ns * log(self.groups + 1)
        cdef double loss = max(self.round_ns() / 32, self.gather_ns * self.groups, slowest)
        return delay > self.call_ns() > max(WAKE_NS, loss - WAKE_NS)

    cdef bint gathers_all(self, bint asked_for_all) noexcept:
        """Whether the next batch will probably wait for every group."""
        return not (self.fixed or self.ordered) and (asked_for_all or self.prefers_lock_step())

    cdef bint prefers_views(self) noexcept:
        """Whether one more batch costs less than copying frames together into one."""
        if self.fixed or self.ordered:
            return False
        return self.copy_ns > self.call_ns() + WAKE_NS and not self.prefers_lock_step()

    cpdef bint caller_needs_a_cpu(self) noexcept:
        """Whether copying the results out takes longer than making them, as with large images."""
        return self.gather_ns * self.groups > self.round_ns() and not self.prefers_lock_step()

    cpdef int64_t worker_spin_ns(self) noexcept:
        """How long workers poll: until the actions come, if that is soon and delays nobody."""
        if self.crowded:
            return 0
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
        if self.caller_needs_a_cpu() or self.prefers_views():
            return 1  # small batches stay in its cache, or need no copy
        # The process steps that land during one call.
        cdef double enough = (self.call_ns() + WAKE_NS) * self.groups / self.round_ns()
        if self.scatter_ns > max(self.step_ns / 3, 4 * WAKE_NS):
            # Results trickle in, so the first would wait long. A second group hides some of that.
            enough = sqrt(enough) + (2 if self.groups > self.workers else 1)
        elif self.groups > self.workers:
            enough *= 64  # the caller's share of the time is then 1/64
        else:  # a worker idles while it waits for the others, so the two losses are balanced
            enough = sqrt(2 * enough * self.groups / max(self.cpus, 1))
        return max(1, <Py_ssize_t>min(half, enough))

    cdef int64_t patience_ends(self) noexcept:
        """When the automatic minimum stops waiting for stragglers."""
        if self.fixed or self.ordered:
            return INT64_MAX
        return self.asked_at + <int64_t>(1.25 * self.round_ns() + self.away_ns + 200_000)

    cdef int64_t spin_ns(self) noexcept:
        """How long the caller polls before it sleeps: worth it only for short waits."""
        if self.crowded or self.round_ns() >= 500_000:
            return 0
        return 200_000 + <int64_t>self.round_ns()
