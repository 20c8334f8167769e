"""The rows of a replay buffer: their rewards, and the links along each life.

Rows are numbered as they come, and row `n` lies in slot `n % capacity`. A link is a number, so one
to a row that has been overwritten is known by being too low.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from rollout._codec.values cimport new_array
from rollout._data.arrays cimport converted
from rollout._data.replay.columns cimport NEXT_OBS, OBS, Column, Incoming, Neighbours, Side

import numpy as np

cnp.import_array()

cdef enum:  # in place of a link
    UNLINKED = -1
    TERMINATED = -2

cdef enum:  # the neighbours in its life that a row still waits for
    EARLIER = 1
    LATER = 2

cdef enum:
    ENV_PLACES = 4096

cdef struct Key:
    int64_t origin
    int64_t life
    int64_t step

cdef struct Plan:  # for a new row
    Key key
    int64_t before  # the numbers of its neighbours, or -1
    int64_t after
    uint8_t waits


@cython.final
cdef class Ring:
    cdef int64_t capacity, count
    cdef readonly tuple reward_shape
    cdef Py_ssize_t reward_width
    cdef double[:, ::1] rewards
    cdef int64_t[::1] links
    # A hash table of the rows that wait. Its chains hold numbers plus one, and descend.
    cdef uint8_t[::1] waits
    cdef int64_t[:, ::1] keys
    cdef int64_t[::1] buckets, chains
    cdef int64_t[::1] latest  # by a hash of the env, the number of its last row plus one

    def __init__(self, int64_t capacity, tuple reward_shape not None):
        self.capacity, self.reward_shape = capacity, reward_shape
        self.reward_width = np.prod(reward_shape, dtype=int)
        self.rewards = np.zeros((capacity, self.reward_width))
        self.links, self.chains = np.zeros(capacity, np.int64), np.zeros(capacity, np.int64)
        self.waits, self.keys = np.zeros(capacity, np.uint8), np.zeros((capacity, 3), np.int64)
        self.buckets = np.zeros(1 << int(capacity // 8).bit_length(), np.int64)
        self.latest = np.zeros(ENV_PLACES, np.int64)

    def __len__(self):
        return min(self.count, self.capacity)

    def state(self):
        return {"count": self.count} | self.filled()

    def restore(self, state):
        if state["count"] < 1:
            raise ValueError(f"expected a count of rows, found {state['count']}")
        self.count = state["count"]
        for name, array in self.filled().items():
            array[:] = state[name]
        cdef int64_t number, oldest = self.count - len(self)
        for number in range(oldest, self.count):
            if self.waits[number % self.capacity]:
                self.enter(number, oldest)

    cdef dict filled(self):
        arrays = dict(rewards=self.rewards, links=self.links, waits=self.waits, keys=self.keys)
        return {name: np.asarray(array)[:len(self)] for name, array in arrays.items()}

    def add(self, data, list leaves not None):
        """Store a rollout, given its accepted `leaves`."""
        cdef Py_ssize_t row, rows = len(data)
        cdef cnp.ndarray reward = reward_of(data, rows, self.reward_shape)
        cdef cnp.ndarray env_id = column(data.env_id, "env_id", rows, cnp.NPY_INT64)
        cdef cnp.ndarray terminated = column(data.terminated, "terminated", rows, cnp.NPY_BOOL)
        cdef cnp.ndarray truncated = column(data.truncated, "truncated", rows, cnp.NPY_BOOL)
        cdef bytearray memory = bytearray(rows * sizeof(Plan))
        cdef Plan* plans = <Plan*><char*>memory
        cdef Incoming leaf
        for leaf in leaves:
            if leaf.rows != rows:
                raise ValueError(f"expected {rows} rows of {leaf.column.name}, found {leaf.rows}")
            leaf.column.reserve(min(rows, self.capacity))
        cdef int64_t oldest = max(0, self.count + rows - self.capacity)
        self.plan(plans, data, rows, flags(terminated), flags(truncated))
        for row in range(rows):
            self.look_up(plans + row, row, leaves, oldest)

        # From here on nothing fails and no Python code runs, so Ctrl-C cannot come in between.
        cdef int64_t number, slot
        cdef uint64_t env
        cdef int64_t* latest
        cdef Neighbours near
        for row in range(max(0, oldest - self.count), rows):
            number = self.count + row
            slot = number % self.capacity
            env = mixed(plans[row].key.origin) + <uint64_t>integers(env_id)[row]
            latest = &self.latest[env % ENV_PLACES]
            near.before = self.slot_of(plans[row].before, oldest, number)
            near.after = self.slot_of(plans[row].after, oldest, number)
            near.latest = self.slot_of(latest[0] - 1, oldest, number)
            near.before_fits = plans[row].before < self.count
            latest[0] = number + 1
            for leaf in leaves:
                leaf.column.put(slot, leaf, row, near)
            memcpy(
                &self.rewards[slot, 0],
                <double*>cnp.PyArray_DATA(reward) + row * self.reward_width,
                self.reward_width * sizeof(double),
            )
            self.links[slot] = (
                TERMINATED if flags(terminated)[row]
                else UNLINKED if flags(truncated)[row]
                else plans[row].after
            )
            self.join(number, plans + row, oldest)
        self.count += rows

    cdef int plan(
        self, Plan* plans, data, Py_ssize_t rows, uint8_t* terminated, uint8_t* truncated
    ) except -1:
        """Fill in what the rollout itself says."""
        cdef cnp.ndarray origin = column(data.origin, "origin", rows, cnp.NPY_INT64)
        cdef cnp.ndarray life = column(data.life, "life", rows, cnp.NPY_INT64)
        cdef cnp.ndarray step = column(data.step, "step", rows, cnp.NPY_INT64)
        cdef cnp.ndarray next_row = column(data.next_row, "next_row", rows, cnp.NPY_INT64)
        cdef Py_ssize_t row
        cdef int64_t after
        for row in range(rows):
            plans[row].key = Key(integers(origin)[row], integers(life)[row], integers(step)[row])
            plans[row].before = plans[row].after = UNLINKED
            plans[row].waits = EARLIER if plans[row].key.step > 0 else 0
        for row in range(rows):
            after = integers(next_row)[row]
            if after >= rows:
                raise ValueError(f"expected next_row below {rows}, found {after}")
            if after >= 0:
                plans[row].after, plans[after].before = self.count + after, self.count + row
                plans[after].waits &= ~EARLIER
            elif not (terminated[row] or truncated[row]):
                plans[row].waits |= LATER
        return 0

    cdef void look_up(self, Plan* plan, Py_ssize_t row, list leaves, int64_t oldest) noexcept:
        """Find the neighbours that came in earlier rollouts."""
        if plan.waits & EARLIER:
            plan.before = self.waiting(plan.key, NEXT_OBS, row, leaves, oldest)
            if plan.before >= 0:
                plan.waits &= ~EARLIER
        if plan.waits & LATER:
            plan.after = self.waiting(plan.key, OBS, row, leaves, oldest)
            if plan.after >= 0:
                plan.waits &= ~LATER

    cdef int64_t waiting(
        self, Key key, Side side, Py_ssize_t row, list leaves, int64_t oldest
    ) noexcept:
        """The stored row that waits for the new one on this side, or -1.

        Two runs that were resumed from one checkpoint may have the same keys, so the two rows must
        also agree on the observation between them.
        """
        key.step = <uint64_t>key.step + (1 if side == OBS else -1)
        cdef int64_t number = self.find(key, oldest)[0] - 1
        if number < oldest:
            return UNLINKED
        cdef int64_t slot = number % self.capacity
        if not self.waits[slot] & (EARLIER if side == OBS else LATER):
            return UNLINKED
        cdef Incoming leaf
        for leaf in leaves:
            if not leaf.column.holds(slot, side, leaf, row):
                return UNLINKED
        return number

    cdef void join(self, int64_t number, Plan* plan, int64_t oldest) noexcept:
        """Link a new row with those of earlier rollouts, and have it wait for later ones."""
        if oldest <= plan.before < self.count:
            self.links[plan.before % self.capacity] = number
            self.stop_waiting(plan.before, LATER, oldest)
        if oldest <= plan.after < self.count:
            self.stop_waiting(plan.after, EARLIER, oldest)
        self.waits[number % self.capacity] = plan.waits
        if plan.waits:
            self.key(number)[0] = plan.key
            self.enter(number, oldest)

    cdef void enter(self, int64_t number, int64_t oldest) noexcept:
        """It takes the place of any row with the same key."""
        cdef Key key = self.key(number)[0]
        cdef int64_t twin = self.find(key, oldest)[0] - 1
        if twin >= oldest:
            self.stop_waiting(twin, EARLIER | LATER, oldest)
        cdef int64_t* bucket = self.bucket(key)
        self.chains[number % self.capacity] = bucket[0]
        bucket[0] = number + 1

    cdef void stop_waiting(self, int64_t number, uint8_t sides, int64_t oldest) noexcept:
        cdef int64_t slot = number % self.capacity
        if self.waits[slot] and not self.waits[slot] & ~sides:
            self.find(self.key(number)[0], oldest)[0] = self.chains[slot]
        self.waits[slot] &= ~sides

    cdef int64_t* find(self, Key key, int64_t oldest) noexcept:
        """The entry that has the row with this key, or the one that ends its chain."""
        cdef int64_t* entry = self.bucket(key)
        cdef Key* found
        while entry[0] > oldest:
            found = self.key(entry[0] - 1)
            if found.life == key.life and found.step == key.step and found.origin == key.origin:
                break
            entry = &self.chains[(entry[0] - 1) % self.capacity]
        return entry

    cdef inline int64_t* bucket(self, Key key) noexcept:
        """Those of a life's steps lie side by side, and so are in the cache."""
        cdef uint64_t code = mixed(mixed(key.origin) + <uint64_t>key.life) + <uint64_t>key.step
        return &self.buckets[code & (self.buckets.shape[0] - 1)]

    cdef inline Key* key(self, int64_t number) noexcept:
        return <Key*>&self.keys[number % self.capacity, 0]

    cdef inline int64_t slot_of(self, int64_t number, int64_t oldest, int64_t end) noexcept:
        return number % self.capacity if oldest <= number < end else -1

    def sample(
        self,
        cnp.npy_intp count,
        Draws draws not None,
        Py_ssize_t n_step,
        double gamma,
        list columns not None,
    ):
        """Rewards, discounts, and iterators over the columns' first values and last successors."""
        cdef int64_t size = len(self), oldest = self.count - size, slot, link
        if not size:
            raise ValueError("expected rows to sample, found none")
        cdef cnp.ndarray reward = np.zeros((count, *self.reward_shape))
        cdef cnp.ndarray discount = new_array(1, &count, cnp.NPY_DOUBLE)
        cdef cnp.ndarray starts = new_array(1, &count, cnp.NPY_INT64)
        cdef cnp.ndarray stops = new_array(1, &count, cnp.NPY_INT64)
        cdef double* total = <double*>cnp.PyArray_DATA(reward)
        cdef Py_ssize_t index, part, steps, width = self.reward_width
        cdef double factor
        for index in range(count):
            integers(starts)[index] = draws.below(size)
        for index in range(count):
            slot, factor, steps = integers(starts)[index], 1, 0
            while True:
                for part in range(width):
                    total[index * width + part] += factor * self.rewards[slot, part]
                link, factor, steps = self.links[slot], factor * gamma, steps + 1
                if steps >= n_step or not oldest <= link < self.count:
                    break
                slot = link % self.capacity
            integers(stops)[index] = slot
            (<double*>cnp.PyArray_DATA(discount))[index] = 0 if link == TERMINATED else factor
        pairs = [(<Column?>each).take(integers(starts), integers(stops), count) for each in columns]
        lasts = [last for _, last in pairs if last is not None]
        return reward, discount, iter([first for first, _ in pairs]), iter(lasts)


@cython.final
cdef class Draws:
    """SplitMix64. A call of NumPy's generator would take as long as the rest of a sample."""

    cdef public uint64_t state

    def __init__(self, uint64_t state):
        self.state = state

    cdef inline int64_t below(self, int64_t bound) noexcept:
        self.state += 0x9E3779B97F4A7C15ULL
        return <int64_t>(<int64_t>(mixed(self.state) >> 11) / 9007199254740992.0 * bound)


cdef inline uint64_t mixed(uint64_t bits) noexcept:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


def successor_places(place, tail):
    """Those of a `Successors`, in the form that columns accept."""
    cdef cnp.npy_intp row, rows = len(place)
    cdef cnp.ndarray inner = column(place, "place", rows, cnp.NPY_INT32)
    cdef cnp.ndarray outer = column(tail, "tail", rows, cnp.NPY_INT32)
    cdef cnp.ndarray places = new_array(1, &rows, cnp.NPY_INT64)
    for row in range(rows):
        integers(places)[row] = (<int32_t*>cnp.PyArray_DATA(inner))[row]
        if integers(places)[row] < 0:
            integers(places)[row] = ~(<int32_t*>cnp.PyArray_DATA(outer))[row]
    return places


cdef cnp.ndarray column(values, str name, Py_ssize_t rows, int dtype):
    cdef cnp.ndarray array = converted(values, dtype)
    if array.ndim != 1 or array.shape[0] != rows:
        raise ValueError(f"expected {name} of shape ({rows},), found {np.shape(array)}")
    return array


cdef cnp.ndarray reward_of(data, Py_ssize_t rows, tuple shape):
    reward = np.asarray(data.reward)
    if reward.dtype.kind not in "biuf" or reward.shape != (rows, *shape):
        raise ValueError(
            f"expected reward to be numbers of shape {(rows, *shape)}, "
            f"found {reward.dtype} of shape {reward.shape}"
        )
    return converted(reward, cnp.NPY_DOUBLE)


cdef inline int64_t* integers(cnp.ndarray array) noexcept:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline uint8_t* flags(cnp.ndarray array) noexcept:
    return <uint8_t*>cnp.PyArray_DATA(array)
