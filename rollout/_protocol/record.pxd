cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from rollout._codec.buffer cimport Buffer, Cursor, Writer, extend, take
from rollout._os.memory_files cimport FileAddress
from rollout._shm cimport Ring


cdef enum:
    MAX_AGENTS = 1 << 16


cdef enum Kind:
    ITEMS = 1
    MESSAGE = 2
    COMMANDS = 3


cdef enum Verb:
    DO_STEP, DO_RESET, DO_SET_STATE


cdef enum Flag:  # of an item
    ALIVE = 1  # has an observation to act on
    OUTCOME = 2  # tells what an action led to
    TERMINATED = 4
    TRUNCATED = 8
    EPISODE_OVER = 16  # the env's whole episode ended with this outcome
    MONITORED = 16384  # with a life's last outcome: the env has a wrapper that reports scores
    MID_GAME = 32768  # the same: its game began in an earlier life
    # The rest speak for an env's whole entry, and are set on its last item.
    LAST = 32
    RESET = 64  # lives from before this entry are cut
    FILLER = 128  # a host made one more step, which was nobody's transition
    PARKED = 256  # not reset at its episode's end, since the worker is draining
    FAILED = 512
    MOVED = 1024  # a turn-based env made a step: those who acted and have no outcome are idle
    # These speak for one item again.
    UNPLAYED = 2048  # a life ended before its first action
    VECTOR = 4096  # `reward_at` has doubles: the reward's parts, then those of the total


cdef struct Header:  # a record is this, then values, then `items` items or commands
    uint32_t kind
    uint32_t items
    uint64_t serial  # its number in the ring, so that a stale record cannot pass for a new one
    uint64_t busy_ns


cdef struct Command:  # for one agent, or for a whole env
    int32_t env  # its index in the worker
    int32_t agent
    uint16_t verb
    uint16_t role  # that the offer is for
    # Offsets into the record.
    uint32_t data_at  # the action or arguments
    uint32_t offer_at  # or 0


cdef struct Item:  # one agent's share of a result
    int64_t life
    int64_t step  # of the observation, within its life
    int64_t t  # the env's clock; set by the parent
    double reward
    double total  # the life's rewards so far
    int32_t env  # set by the parent
    int32_t agent
    int32_t agent_index  # numbers the (env, agent) pairs of a pool; set by the parent
    uint16_t role
    uint16_t flags
    # Offsets into the record, 0 where there is nothing.
    uint32_t data_at  # the observation
    uint32_t info_at
    uint32_t name_at
    uint32_t probe_at
    uint32_t reward_at  # a reward that is not one number
    uint32_t global_state_at
    uint32_t target  # the number of the `Offer` that it took, or 0


cdef struct Offer:  # of a row in a block, for the frames of an agent's next observation
    FileAddress file
    uint32_t capacity
    uint32_t row
    uint32_t number
    uint32_t checksum  # a damaged offer must not lead to a row that has been delivered


cdef inline uint32_t checksum_of(Offer* offer) noexcept:
    cdef uint64_t mixed = offer.file.inode * 0x9E3779B97F4A7C15ULL + offer.capacity
    mixed = mixed * 0x9E3779B97F4A7C15ULL + offer.row
    return mixed * 0x9E3779B97F4A7C15ULL >> 32


@cython.final
cdef class Draft:
    cdef Writer out
    cdef Buffer items
    cdef Py_ssize_t count

    cdef int begin(self) except -1
    cdef uint32_t attach(self, value) except 0
    cdef void rewind(self, Py_ssize_t count, size_t size) noexcept
    cdef int publish(self, Ring ring, Kind kind, uint64_t busy_ns) except -1

    cdef inline Item* add(self) except NULL:
        """A zeroed item, valid until the next is added."""
        cdef Item* item = <Item*>extend(self.items, sizeof(Item))
        memset(item, 0, sizeof(Item))
        self.count += 1
        return item

    cdef inline Command* add_command(self, Verb verb, int32_t env, int32_t agent) except NULL:
        """Its data comes next."""
        cdef Command* command = <Command*>extend(self.items, sizeof(Command))
        command[0] = Command(env, agent, verb, 0, self.out.size, 0)
        self.count += 1
        return command

    cdef inline Item* item(self, Py_ssize_t index) noexcept:
        return <Item*>self.items.data + index


@cython.final
cdef class Record:
    cdef const char* data
    cdef size_t size
    cdef object keeper  # of `data`: a ring, or a private copy
    cdef uint64_t place  # to release in that ring
    cdef Header header
    cdef Item* items  # a private copy, safe to trust once checked
    cdef object targets  # the rows that its command offered, or None

    cdef int detach(self) except -1
    cdef bytes blob(self, uint32_t offset)

    cdef inline Command* commands(self) noexcept:
        return <Command*>self.items

    cdef inline int seek(self, Cursor* cursor, uint32_t offset) except -1:
        """Point `cursor` at a value. It is good until Python code runs, which may detach us."""
        cursor[0] = Cursor(self.data, self.data + self.size)
        take(cursor, offset)
        return 0


cdef Record read_record(Ring ring, size_t item_size)
