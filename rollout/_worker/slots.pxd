cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t

from rollout._codec.buffer cimport Cursor
from rollout._codec.frames cimport Frames
from rollout._codec.layout cimport Layout
from rollout._protocol.record cimport MID_GAME, MONITORED, Command, Draft, Item, Record
from rollout._shm cimport Control
from rollout._worker.frames cimport FrameWriter


cpdef enum Phase:
    IDLE, BUILD, RESET, STEP, CALL, CLOSE


@cython.final
cdef class Role:
    cdef uint16_t number  # within its worker
    cdef Layout observations, actions
    cdef Frames frames  # of the observations, or None
    cdef Layout unframed  # the observations without those
    cdef Py_ssize_t reward_size  # 0 until a reward has shown it
    cdef object on_reward_size


@cython.final
cdef class Life:
    cdef int64_t id, step
    cdef double total
    cdef int agent  # its slot in the env
    cdef object name
    cdef bytes packed_name
    cdef Role role
    cdef object totals  # `total`, for vector rewards
    # In a turn-based env:
    cdef object owed  # the rewards since its last outcome
    cdef bytes last_seen  # its last observation, packed; None until its first turn


cdef class Slot:
    cdef readonly object driver
    cdef readonly int index  # within its worker
    cdef public object seed  # for the first reset
    cdef object probe, role_of, monitor
    cdef public Layout global_state  # None if it is not asked for
    cdef bint autoreset, failed
    cdef public object loaded  # a saved env, until it replaces the one in use
    cdef public bint started
    cdef public int64_t next_life
    cdef Draft draft
    cdef FrameWriter frame_writer
    cdef Control* control
    cdef Py_ssize_t kept_items  # what a failure from here on leaves in the draft
    cdef size_t kept_bytes
    cdef uint16_t entry_flags

    cdef void enter(self, Phase phase) noexcept
    cdef int reset(self, seed, options) except -1
    cdef int begin(self, result) except -1
    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1
    cdef list places(self)
    cdef int take_places(self, list lives) except -1
    cdef int put_name(self, Item* item, Life life) except -1
    cdef Life new_life(self, int agent, name, Role role)
    cdef Item* report(self, Life life) except NULL
    cdef int observe(self, Item* item, Life life, observation, info) except -1
    cdef uint32_t put_info(self, info) except? 1
    cdef bint settle(self, Item* item, Life life, reward, terminated, truncated) except -1
    cdef int put_other_reward(self, Item* item, Life life, reward) except -1
    cdef object checked_reward(self, Role role, reward)
    cdef int annotate(self) except -1
    cdef int put_global_state(self) except -1
    cdef int end_episode(self) except -1


cdef inline object unpack_action(Life life, Record record, Command* command):
    cdef Cursor cursor
    record.seek(&cursor, command.data_at)
    return life.role.actions.unpack(&cursor)


cdef inline int game_flags(monitor) except -1:
    """For a life's last outcome."""
    return 0 if monitor is None else MONITORED | (MID_GAME if monitor.mid_game else 0)


cdef tuple expect_tuple(result, Py_ssize_t size, str what)
cdef bint as_flag(value, str name) except -1
