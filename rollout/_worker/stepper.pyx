"""The worker's loop: one command record in, one result record out."""

cimport cython
from libc.stdint cimport int64_t

from rollout._protocol.record cimport (
    DO_RESET,
    DO_SET_STATE,
    DO_STEP,
    FAILED,
    ITEMS,
    LAST,
    MESSAGE,
    RESET,
    Command,
    Draft,
    Header,
    Record,
    read_record,
)
from rollout._shm cimport Channel, Doorbell
from rollout._worker.frames cimport FrameWriter
from rollout._worker.slots cimport Phase, Slot
from rollout._os.calls cimport load_acquire, move_thread, now_ns
from rollout._codec.values cimport load

from rollout._worker.resuming import GoOn

cdef enum:
    SLEEP_NS = 500_000_000  # bounds the wait for a signal that lands just before the sleep


@cython.final
cdef class Stepper:
    """`on_failure(index, error)` reports what an env raised; that env then runs no more."""

    cdef Channel channel
    cdef Doorbell doorbell
    cdef Draft draft
    cdef FrameWriter frame_writer
    cdef readonly list slots
    cdef object on_failure

    def __cinit__(self, Channel channel not None, Doorbell doorbell not None, on_failure):
        self.channel = channel
        self.doorbell = doorbell
        self.on_failure = on_failure
        self.draft = Draft(channel.results)
        self.frame_writer = FrameWriter()
        self.slots = []

    def add(self, Slot slot not None):
        slot.draft, slot.frame_writer = self.draft, self.frame_writer
        slot.control = self.channel.control
        self.slots.append(slot)

    def serve(self, bint forever):
        """Run commands until a message comes, and return it, encoded.

        Unless `forever`, return None when there are no commands left.
        """
        cdef Record record
        cdef bytes message = None
        while message is None:
            self.channel.control.activity.phase = Phase.IDLE
            if not (forever or self.channel.commands.available()):
                break
            if not self.channel.wait(load_acquire(&self.channel.control.spin_ns.value), SLEEP_NS):
                continue
            record = read_record(self.channel.commands, sizeof(Command))
            if record.header.kind == MESSAGE:
                message = record.blob(sizeof(Header))
            else:
                self.process(record)
            self.channel.commands.release(record.place)
        return message

    cdef int process(self, Record record) except -1:
        cdef int cpu = <int>load_acquire(&self.channel.control.cpu.value)
        if cpu:
            move_thread(abs(cpu) - 1, cpu > 0)
        cdef int64_t began = now_ns()
        cdef Py_ssize_t start = 0, stop, count = record.header.items
        cdef Command* commands = record.commands()
        self.draft.begin()
        self.frame_writer.record = record
        while start < count:
            stop = start + 1
            while stop < count and commands[stop].env == commands[start].env:
                stop += 1
            self.answer(self.slots[commands[start].env], record, commands + start, stop - start)
            start = stop
        self.draft.publish(self.channel.results, ITEMS, now_ns() - began)
        self.doorbell.announce()
        return self.frame_writer.end_step()

    cdef int answer(self, Slot slot, Record record, Command* commands, Py_ssize_t count) except -1:
        """Write one env's entry, which has at least one item."""
        cdef Py_ssize_t first = self.draft.count
        self.frame_writer.commands, self.frame_writer.count = commands, count
        slot.entry_flags = LAST
        slot.enter(Phase.STEP)
        try:
            if not slot.failed:
                obey(slot, record, commands, count)
        except BaseException as error:  # an env's sys.exit() is its failure too
            slot.failed = True
            self.draft.rewind(slot.kept_items, slot.kept_bytes)
            self.on_failure(slot.index, error)
        if self.draft.count == first:
            self.draft.add()
        if slot.failed:
            slot.entry_flags = LAST | FAILED
        self.draft.item(self.draft.count - 1).flags |= slot.entry_flags
        return 0


cdef int obey(Slot slot, Record record, Command* commands, Py_ssize_t count) except -1:
    if commands.verb == DO_STEP and slot.started:
        return slot.step(record, commands, count)
    slot.entry_flags |= RESET
    slot.enter(Phase.RESET)
    if commands.verb == DO_RESET:
        seed, options = load(record.blob(commands.data_at))
        return slot.reset(seed, options)
    state = load(record.blob(commands.data_at)) if commands.verb == DO_SET_STATE else None
    if isinstance(state, GoOn):
        state.on_slot(slot)
        return 0
    if not slot.started:
        # An action for the env that this one replaces, or a state for an unseeded env.
        slot.reset(None, None)
    if commands.verb == DO_SET_STATE:
        slot.draft.rewind(slot.kept_items, slot.kept_bytes)
        slot.begin(slot.driver.set_state(state))
        slot.annotate()
    return 0
