"""The work of a `Collector` on each batch, and at the start and end of each call."""

cimport cython

from rollout._collect.policy_runner cimport PolicyRunner
from rollout._collect.recorder cimport Recorder
from rollout._collect.thread_pools cimport ThreadLimit
from rollout._data.rows cimport Rows
from rollout._os.interrupts cimport Deferral
from rollout._pool.core cimport Core
from rollout._scheduler.delivery cimport Delivery
from rollout._scheduler.scheduler cimport Scheduler

from os import getpid

from rollout._data.transitions import new_clock
from rollout.errors import CorruptRecord, UsageError

NO_HORIZON = 2**63 - 1
cdef object HEED_SECONDS = 0.1


@cython.final
cdef class Loop:
    """`record` has the roles to store, or is None for all. A `deferral` comes from `run`."""

    cdef public object policies, heed
    cdef public object finished  # a result that has not been returned yet
    cdef public dict open_moves  # by the number of the role
    cdef Core core
    cdef ThreadLimit threads
    cdef Scheduler scheduler
    cdef object keeper
    cdef dict info_keys
    cdef list record
    cdef list runners  # by the number of the role
    cdef bint recording  # a call is unfinished
    cdef object expected_steps
    cdef object clock  # of the last rollout
    cdef int pid
    cdef Py_ssize_t lost  # rows that got an action, and had no outcome once nothing was in flight

    def __cinit__(
        self,
        Core core not None,
        ThreadLimit threads not None,
        dict info_keys not None,
        list record,
        keeper,
    ):
        self.core, self.scheduler, self.threads = core, core.scheduler, threads
        self.info_keys, self.record, self.keeper = info_keys, record, keeper
        self.runners, self.open_moves, self.expected_steps = [], {}, 0
        self.clock, self.pid, self.heed = new_clock(), getpid(), _go_on

    def run(self, work, *arguments):
        """`work(deferral, *arguments)`, with exclusive use of the pool and Ctrl-C deferred."""
        with Deferral() as deferral, self.scheduler, self.threads:
            try:
                return work(deferral, *arguments)
            except CorruptRecord:
                self.stop_recording()  # the columns may be half filled, or hold the damage
                raise
            finally:
                self.scheduler.horizon = NO_HORIZON

    def collect(self, Deferral deferral not None, horizon, rows):
        """Until each env has made `horizon` steps, or there are that many `rows`."""
        scheduler = self.scheduler
        self.need_envs()
        if not self.recording:
            self.drain(deferral)
            scheduler.restart_clocks()
            self.recording = True
            self.expected_steps = 2 + rows // self.count_living() if rows else horizon
            self.reopen_moves()
        elif scheduler.unstarted:
            self.drain(deferral)
        while True:
            scheduler.horizon = horizon
            batches = self.core.waiting()
            while self.act(deferral, batches) or scheduler.pending_steps:
                if rows and self.opened() - self.lost >= rows:
                    break
                batches = self.receive(deferral)
            self.drain(deferral)
            if not rows or self.settled() >= rows:  # else a restart has lost some
                return self.finish()

    cpdef drain(self, Deferral deferral):
        """Receive all that is in flight, and act on none of it."""
        self.scheduler.horizon = 0
        if self.scheduler.unstarted:
            self.core.env_table.start()
        while self.scheduler.pending_steps:
            self.receive(deferral)
        self.lost = self.opened() - self.settled()

    cpdef list receive(self, Deferral deferral):
        """Wait for the next batch of each role, and store their outcomes."""
        cdef PolicyRunner runner
        cdef Py_ssize_t number
        self.pay_heed(deferral)
        cdef bint complete = self.core.gather(False, HEED_SECONDS)
        while not complete:
            self.pay_heed(deferral)
            complete = self.core.gather_on(HEED_SECONDS)
        delivery = self.scheduler.peek()
        batches, error = [], None
        if delivery.rows or not self.recording:
            batches = self.core.deliver(delivery)
        else:  # nobody would read them
            self.scheduler.delivered = delivery
        if delivery.unplayed_lives is not None and self.recording:
            for number, role in enumerate(self.core.roles):  # perhaps one that has not acted yet
                if self.records(role) and len(delivery.unplayed(number)):
                    self.recorder(number, 1)
        for number in range(len(self.runners)):
            runner = self.runners[number]
            if runner.recorder is not None:
                error = runner.recorder.add_outcomes(delivery, number) or error
        if error:
            raise error
        return batches

    cpdef bint act(self, Deferral deferral, list batches) except -1:
        """Answer them, if they have rows. Nothing is kept unless the actions were sent."""
        cdef Delivery delivery = batches[0]._delivery if batches else None
        if delivery is None or not delivery.rows:
            return False
        cdef PolicyRunner runner
        cdef Rows rows
        cdef Py_ssize_t number
        cdef list decided = [], checked = [None] * len(delivery.acting)
        for number in range(len(delivery.acting)):
            rows = delivery.acting[number]
            if not rows.count:
                continue
            runner = self.runner(number)
            policy = runner.policy_in(self.policies)
            if self.recording and runner.recorder is None and self.records(runner.role):
                self.recorder(number, rows.count)
            decision = runner.decide(policy, batches[number], rows, deferral)
            self.threads.count(rows.count)
            checked[number] = decision[0], rows.count
            decided.append((runner, rows, decision))
        self.scheduler.delivered = delivery  # again, since a policy may have called waiting()
        self.scheduler.send_checked(checked)
        for runner, rows, decision in decided:
            runner.keep(rows, decision)
        return True

    cpdef finish(self):
        """Make the rows so far into `finished`."""
        cdef Py_ssize_t number
        rollouts, scheduler, origin = {}, self.scheduler, self.core.settings.seeds.origin
        try:
            if self.recording and getpid() != self.pid:  # a fork would sort its parent's arrays
                raise UsageError("the rows belong to the process that collected them")
            living, idle = scheduler.peek_living().acting, None
            moves = scheduler.turn_clocks() if self.recording else {}
            if moves or scheduler.pending_steps:  # a turn-based env may be leaving
                idle = scheduler.peek_idle().acting
            for number, role in enumerate(<list>self.core.roles):
                if self.records(role):
                    data, still_open = self.recorder(number, 0).finish(
                        living[number], idle and idle[number], origin
                    )
                    data.moves = dict(moves)
                    data.clock = self.clock = self.clock + 1
                    rollouts[role] = data
                    if self.keeper is not None:
                        self.keeper.trim(data)
                    if still_open:
                        self.open_moves[number] = still_open
        finally:
            self.stop_recording()
        self.finished = self.core.by_role(rollouts)

    def current_runners(self):
        """With no state of a policy that has been replaced."""
        for number in range(len(self.core.roles)):
            self.runner(number).policy_in(self.policies)
        return list(self.runners)

    cpdef bint records(self, role) except -1:
        return self.record is None or role in self.record

    def need_no_rows(self):
        if self.finished is not None or self.opened():
            raise UsageError("an interrupted collect() still holds rows: flush() them first")
        self.stop_recording()

    cpdef need_envs(self):
        if not self.scheduler.envs:
            raise UsageError("the pool has no envs left")

    cdef int pay_heed(self, Deferral deferral) except -1:
        deferral.check()
        self.heed()
        return 0

    cdef reopen_moves(self):
        if self.open_moves:
            idle = self.scheduler.peek_idle().acting
            for number, moves in self.open_moves.items():
                movers = min(len(idle[number]), len(self.scheduler.envs))  # expected in each step
                self.recorder(number, movers).reopen(idle[number], moves)
            self.open_moves = {}

    cdef stop_recording(self):
        self.recording = False
        for runner in self.runners:
            (<PolicyRunner>runner).recorder = None

    cdef PolicyRunner runner(self, Py_ssize_t number):
        """Made when first needed, since any new life can bring a new role."""
        for known in range(len(self.runners), number + 1):
            layouts = self.scheduler.formats[known], self.scheduler.actions[known]
            self.runners.append(PolicyRunner(self.core.roles[known], *layouts, self.keeper))
        return self.runners[number]

    cdef Recorder recorder(self, Py_ssize_t number, lives):
        cdef PolicyRunner runner = self.runner(number)
        if runner.recorder is None:
            runner.recorder = Recorder(
                runner.format,
                runner.action_layout,
                runner.states,
                self.info_keys,
                lives,
                self.expected_steps,
            )
        return runner.recorder

    cdef Py_ssize_t opened(self) except -1:
        cdef PolicyRunner runner
        cdef Py_ssize_t steps = 0
        for runner in self.runners:
            steps += runner.recorder.store.opened if runner.recorder is not None else 0
        return steps

    cdef Py_ssize_t settled(self) except -1:
        cdef PolicyRunner runner
        cdef Py_ssize_t steps = 0
        for runner in self.runners:
            steps += runner.recorder.store.settled if runner.recorder is not None else 0
        return steps

    cdef count_living(self):
        return max(1, sum(map(len, self.scheduler.peek_living().acting)))


def _go_on():
    pass
