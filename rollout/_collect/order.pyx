"""The order of a rollout's rows."""

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memset

from rollout._codec.buffer cimport Buffer, extend
from rollout._codec.values cimport new_array
from rollout._collect.store cimport Step, Store

cnp.import_array()


cdef cnp.ndarray order_of(Store store):
    """Its steps by (t, env id, agent), and then those that got no outcome."""
    cdef cnp.npy_intp count = store.opened
    cdef cnp.ndarray order = new_array(1, &count, cnp.NPY_INT64)
    cdef Buffer keys = Buffer.__new__(Buffer)
    cdef uint64_t largest = fill_keys(store, <uint64_t*>extend(keys, 8 * count))
    radix_sort(<uint64_t*>keys.data, largest, <int64_t*>cnp.PyArray_DATA(order), count)
    return order


cdef uint64_t fill_keys(Store store, uint64_t* keys) noexcept:
    """As close together as they can be. Returns the largest."""
    cdef int64_t index, first_t = INT64_MAX, first_env = INT64_MAX, last_env = 0, agents = 1
    cdef int64_t count = store.opened
    cdef uint64_t key, largest = 0
    cdef Step* steps = store.step(0)
    cdef Step* step
    for index in range(count):
        step = steps + index
        first_t, agents = min(first_t, step.t), max(agents, step.agent + 1)
        first_env, last_env = min(first_env, step.env_id), max(last_env, step.env_id)
    for index in range(count):
        step = steps + index
        key = (<uint64_t>step.t - first_t) * (last_env - first_env + 1) + step.env_id - first_env
        keys[index] = key = key * agents + step.agent
        largest = max(largest, key)
    if store.settled == count:
        return largest
    for index in range(count):
        if steps[index].outcome < 0:
            keys[index] = largest + 1
    return largest + 1


cdef int radix_sort(uint64_t* keys, uint64_t largest, int64_t* order, int64_t count) except -1:
    """A stable argsort. A digit has room for `count` keys, so most rollouts take one pass."""
    cdef int done, shift, width = max(bits_of(count), 4)
    cdef int passes = 1 + (bits_of(largest) - 1) // width
    cdef uint64_t digit, mask = (<uint64_t>1 << width) - 1, digits = min(mask, largest) + 1
    cdef Buffer scratch = Buffer.__new__(Buffer)
    cdef int64_t* starts = <int64_t*>extend(scratch, 8 * (digits + count))
    cdef int64_t* source = order if passes % 2 == 0 else starts + digits
    cdef int64_t* target = starts + digits if passes % 2 == 0 else order
    cdef int64_t index, total
    for index in range(count):
        source[index] = index
    for done in range(passes):
        shift = done * width
        memset(starts, 0, 8 * digits)
        for index in range(count):
            starts[keys[index] >> shift & mask] += 1
        total = 0
        for digit in range(digits):
            starts[digit], total = total, total + starts[digit]
        for index in range(count):
            digit = keys[source[index]] >> shift & mask
            target[starts[digit]] = source[index]
            starts[digit] += 1
        source, target = target, source
    return 0


cdef int bits_of(uint64_t number) noexcept:
    cdef int bits = 1
    while bits < 64 and number >> bits:
        bits += 1
    return bits
