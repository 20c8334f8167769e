"""Which envs are in flight, what has landed, and what makes the next batch.

The interpreter acts on Ctrl-C after a call, but not after an assignment. So the steps that commit
a `recv` or `send` are assignments (`delivered = ...`, `scheduler[env_ids] = actions`): an
interrupt comes either before them, with nothing done, or after the pool's method has returned.
"""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from rollout._scheduler.state cimport (
    EnvState,
    Idle,
    PendingStep,
    State,
    WorkerLink,
    new_pending_step,
)
from rollout._scheduler.delivery cimport Delivery, new_delivery
from rollout._scheduler.outbox cimport Outbox
from rollout._scheduler.batch_sizer cimport BatchSizer
from rollout._protocol.record cimport ALIVE, DO_RESET, DO_SET_STATE, PARKED, RESET, Record
from rollout._shm cimport Doorbell
from rollout._os.calls cimport now_ns, poll_again

from collections.abc import Mapping

from rollout._codec import fit
from rollout.errors import CorruptRecord, UsageError

cdef enum:
    CHECK_NS = 50_000_000  # how often a busy caller looks after its workers

STATES = ("not reset yet", "in flight", "waiting", "finished", "removed")


@cython.final
cdef class Scheduler:
    def __cinit__(self):
        self.doorbell = Doorbell()
        self.sizer = BatchSizer()
        self.outbox = Outbox()
        self.links, self.pending_steps, self.parked, self.last = [], [], [], []
        self.observations, self.actions, self.formats = [], [], []
        self.envs = {}
        self.horizon = INT64_MAX

    @property
    def busy(self):
        """Set around each of the pool's methods. It refuses a second thread, and a failed pool."""
        return self.depth > 0

    @busy.setter
    def busy(self, bint entering):
        if entering:
            self.check_thread()
            if self.refusal is not None:
                raise self.refusal.with_traceback(None)
            self.thread = PyThread_get_thread_ident()
        self.depth += 1 if entering else -1

    def __enter__(self):
        self.busy = True

    def __exit__(self, *error):
        self.depth -= 1

    cpdef check_thread(self):
        if self.depth and self.thread != PyThread_get_thread_ident():
            raise UsageError("the pool is in use by another thread")

    # Gathering

    cpdef poll(self):
        """Land the results that workers have published."""
        cdef WorkerLink link
        cdef uint64_t published
        self.doorbell.mark()
        for link in self.links:
            if link.corrupted:
                continue
            published = link.channel.results.available()
            # A worker replies before it publishes the results that the reply explains.
            if link.channel.replies.available():
                self.attention = True
            elif published and not link.halted:
                self.land(link, published)
        if now_ns() >= self.next_check:
            self.attention = True

    cdef int land(self, WorkerLink link, uint64_t count) except -1:
        cdef PendingStep pending
        cdef Py_ssize_t index
        cdef size_t frame_bytes
        try:
            while count:
                pending = link.land(&self.agent_indices)
                frame_bytes = 0 if pending.targets is None else pending.targets.frame_bytes
                self.sizer.land(pending.record.header.busy_ns, frame_bytes, pending.groups)
                for index in range(len(pending.envs)):
                    if (
                        pending.entries[index].flags & PARKED
                        and pending.entries[index].ticket == (<EnvState>pending.envs[index]).ticket
                    ):
                        self.parked.append(pending.envs[index])
                        self.attention = True
                count -= 1
        except CorruptRecord as error:
            link.damage = error
            link.halted = self.attention = True
        return 0

    def check_is_due(self):
        cdef int64_t now = now_ns()
        if now < self.next_check:
            return False
        self.next_check = now + CHECK_NS
        return True

    cpdef bint ask(self, bint lock_step, timeout=None) except -1:
        """Start on the next batch. True if it is complete, at once or after a short poll."""
        cdef int64_t now = now_ns(), deadline = now + self.sizer.spin_ns()
        cdef bint patient
        if timeout is not None and timeout * 1e9 < deadline - now:
            deadline = now  # the selector does all of so short a wait
        if not self.pending_steps:
            raise UsageError("nothing is in flight: send() actions or reset() before this recv()")
        self.sizer.ask(now)
        self.lock_step = lock_step
        if self.run_inline is not None:
            if self.missing() and not self.attention:
                self.run_inline()
            return not (self.missing() or self.attention)
        while self.missing():
            with nogil:
                patient = not self.attention and poll_again(deadline, &self.rest_until)
            if not patient:
                return False
        return not self.attention

    cpdef Py_ssize_t missing(self) except -1:
        """How many more process steps the batch needs."""
        cdef Py_ssize_t index, landed = 0, wanted = self.wanted()
        self.poll()
        for index in range(wanted if self.sizer.ordered else len(self.pending_steps)):
            landed += (<PendingStep>self.pending_steps[index]).record is not None
        return max(0, wanted - landed)

    cdef Py_ssize_t wanted(self) noexcept:
        if self.lock_step:
            return len(self.pending_steps)
        cdef bint patient = now_ns() < self.sizer.patience_ends()
        return min(len(self.pending_steps), self.sizer.minimum() if patient else 1)

    def nap(self):
        """For how many seconds the selector may sleep."""
        cdef int64_t now = now_ns(), until = self.sizer.patience_ends()
        if until <= now or self.lock_step or until > self.next_check:
            until = self.next_check
        return max(0, until - now) / 1e9

    # Delivering

    cpdef Delivery peek(self):
        """The batch that is ready. Nothing changes until it is assigned to `delivered`."""
        cdef PendingStep pending
        cdef list ready = []
        cdef Py_ssize_t expected = 0, most = self.wanted()
        self.sizer.gathered_at = now_ns()
        for pending in self.pending_steps:
            if self.sizer.ordered and (pending.record is None or len(ready) == most):
                break
            if pending.record is not None:
                ready.append(pending)
                expected += pending.record.header.items
        # After `Pool.wait`, all that was in flight comes in one batch.
        if len(ready) > 1 and (len(ready) < len(self.pending_steps) or self.horizon < INT64_MAX):
            if not self.lock_step and self.sizer.prefers_views():
                ready = with_adjacent_frames(ready)
        cdef Delivery delivery = new_delivery(self.formats, expected)
        delivery.add_landed(ready, self.lock_step, self.horizon)
        return delivery

    cpdef Delivery peek_waiting(self):
        """A batch of the envs that wait for an action."""
        cdef Delivery delivery = new_delivery(self.formats, 0)
        cdef EnvState env
        for env_id, env in self.envs.items():
            if env.state == State.WAITING and env.env_id == env_id and not env.held:
                delivery.add_env(env, self.horizon)
        return delivery

    cpdef Delivery peek_living(self):
        """The latest delivered observation of every life but the idle, also of those in flight."""
        cdef Delivery delivery = new_delivery(self.formats, 0)
        for env in self.with_leaving():
            delivery.add_env(env, INT64_MAX)
        return delivery

    def peek_idle(self):
        """The observations that agents of turn-based envs have acted on, with no outcome yet."""
        cdef Delivery delivery = new_delivery(self.formats, 0)
        for env in self.with_leaving():
            if (<EnvState>env).idle:
                delivery.add_idle(env)
        return delivery

    cdef list with_leaving(self):
        envs = [env for env_id, env in self.envs.items() if (<EnvState>env).env_id == <int>env_id]
        leaving = [env for pending in self.pending_steps for env in (<PendingStep>pending).envs]
        return list(dict.fromkeys(envs + leaving)) if leaving else envs

    @property
    def delivered(self):
        """Write-only: assigning a peeked delivery hands it over, and makes it the last batch."""
        return None

    @delivered.setter
    def delivered(self, Delivery delivery not None):
        cdef Py_ssize_t groups = 0
        if delivery.pending_steps is not None:
            for pending in delivery.pending_steps:
                groups += (<PendingStep>pending).groups
            self.sizer.deliver(groups, delivery.rows)
            delivery.commit()
            self.forget_gone()
        self.last = delivery.envs

    cdef int forget_gone(self) except -1:
        self.pending_steps = [step for step in self.pending_steps if not (<PendingStep>step).gone]
        return 0

    @property
    def in_flight(self):
        return len(self.pending_steps)

    cpdef restart_clocks(self):
        cdef EnvState env
        for env in self.envs.values():
            for idle in env.idle.values() if env.idle else ():
                (<Idle>idle).item.t -= env.t
            env.t = 0

    cpdef dict turn_clocks(self):
        """By env id, the clocks of the turn-based envs."""
        cdef EnvState env
        return {env_id: env.t for env_id, env in self.envs.items() if env.idle is not None}

    def make_idle(self, dict waited not None):
        """These lives, which wait for an action, in fact acted that many steps ago."""
        cdef EnvState env
        cdef Idle idle
        cdef Py_ssize_t index
        for env in self.envs.values():
            for index in range(env.count):
                if env.items[index].flags & ALIVE and env.items[index].life in waited:
                    idle = Idle.__new__(Idle)
                    idle.record, idle.item = env.record, &env.items[index]
                    idle.item.flags &= ~ALIVE
                    idle.item.t = env.t - waited[idle.item.life]
                    env.idle = (env.idle or {}) | {idle.item.agent_index: idle}

    # Commanding

    def env(self, env_id):
        return self.outbox.distinct(self.envs, [env_id])[0]

    def lookup(self, list env_ids not None):
        """The states of these envs. A host's envs must be listed together, in order."""
        cdef EnvState env
        envs = self.outbox.distinct(self.envs, env_ids)
        for env in envs:
            if env.hosted:
                raise_if_partial(envs, env_ids)
                break
        return envs

    def __setitem__(self, env_ids, actions):
        """Send `actions` to these envs or, for None, to the last batch's that still wait."""
        self.send(env_ids, self.by_role(actions), None)

    cdef send_checked(self, list checked):
        """Answer the last batch. By role: None, or what `conform` gave and for how many rows."""
        self.send(None, [each and each[0] for each in checked], checked)

    cdef int send(self, env_ids, list actions, list checked) except -1:
        cdef EnvState env
        self.sizer.answer(now_ns())
        if env_ids is None:
            envs = still_waiting(self.last)
        else:
            envs = self.lookup(env_ids)
            for env in envs:
                if env.state != State.WAITING:
                    raise UsageError(
                        f"env {env.env_id} is {STATES[env.state]}, not waiting for an action"
                    )
        try:
            self.outbox.by_worker = self.sizer.gathers_all(self.lock_step)
            self.outbox.add_steps(envs, actions, checked, self.actions, self.formats, self.roles)
            self.outbox.launch(self.pending_steps)
        finally:
            self.outbox.discard()
        return 0

    cdef list by_role(self, actions):
        if self.roles is None:
            return [actions]
        if not isinstance(actions, Mapping) or not actions.keys() <= set(self.roles):
            found = list(actions) if isinstance(actions, Mapping) else fit.describe(actions)
            raise UsageError(f"expected a dict of actions by role {self.roles}, found {found}")
        return [actions.get(name) for name in self.roles]

    def start_lives(self, list envs not None, list arguments not None, bint from_state=False):
        """Reset each env with its (seed, options), or set its state."""
        try:
            for env, argument in zip(envs, arguments, strict=True):
                self.outbox.add_command(env, DO_SET_STATE if from_state else DO_RESET, argument)
            self.outbox.launch(self.pending_steps)
        finally:
            self.outbox.discard()

    def remove(self, list envs not None):
        """End these envs' lives, after what is in flight for them."""
        if not envs:
            return
        cdef PendingStep pending = new_pending_step(envs)
        cdef EnvState env
        cdef Py_ssize_t index
        pending.record = Record()
        for index, env in enumerate(envs):
            pending.entries[index].flags = RESET
            env.state = State.REMOVED
            for env_id in env.env_ids:
                del self.envs[env_id]
        self.pending_steps.append(pending)

    def close(self):
        """Free what no batch or rollout holds."""
        self.doorbell.close()
        for format in self.formats:
            if format.placement is not None:
                format.placement.close()

    def retire(self, WorkerLink link not None, bint salvage):
        """Keep what a worker published before it ended, if `salvage`, and forget the rest."""
        if salvage and link.damage is None:
            self.land(link, link.channel.results.available())
        link.close()
        self.links.remove(link)
        self.forget_gone()


cdef list with_adjacent_frames(list ready):
    """The oldest of these process steps, and those whose frames go on from its own."""
    cdef PendingStep pending, last = ready[0]
    if last.targets is None:
        return ready
    cdef list run = [last]
    for pending in ready:
        if pending.targets is not None and pending.targets.follows(last.targets):
            run.append(pending)
            last = pending
    return run


cdef list still_waiting(list envs):
    cdef Py_ssize_t index
    for index in range(len(envs)):
        if (<EnvState>PyList_GET_ITEM(envs, index)).state != State.WAITING:
            return [env for env in envs if (<EnvState>env).state == State.WAITING]
    return envs


cdef int raise_if_partial(list envs, list env_ids) except -1:
    cdef EnvState env
    cdef Py_ssize_t index
    whole = [env_id for env in envs for env_id in env.env_ids]
    living = [
        env.items[index].env
        for env in envs
        for index in range(env.count)
        if env.items[index].flags & ALIVE
    ]
    if env_ids != whole and env_ids != living:
        raise UsageError(
            f"a hosted vector env takes commands for all its envs at once: "
            f"expected env ids {whole}, found {env_ids}"
        )
    return 0
