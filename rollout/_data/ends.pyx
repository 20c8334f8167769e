"""Which of a rollout's last rows end its episodes."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t

from rollout._codec.values cimport new_array
from rollout._data.arrays cimport converted

cnp.import_array()


def match_episodes(data, episodes):
    """For each tail, the number of its episode or -1; and for each episode, its row or -1.

    Tails and episodes are both in the order of their rows.
    """
    cdef cnp.npy_intp row, rows = len(data.successors.place), count = len(episodes.life)
    cdef cnp.ndarray places = column(data.successors.place, rows, cnp.NPY_INT32)
    cdef cnp.ndarray terminated = column(data.terminated, rows, cnp.NPY_BOOL)
    cdef cnp.ndarray truncated = column(data.truncated, rows, cnp.NPY_BOOL)
    cdef cnp.ndarray lengths = column(episodes.lengths, count, cnp.NPY_INT64)
    cdef int32_t* place = <int32_t*>cnp.PyArray_DATA(places)
    cdef cnp.npy_intp tails = 0, ended = 0, played = 0, found = 0
    for row in range(rows):
        if place[row] < 0:
            tails += 1
            ended += is_set(terminated, row) or is_set(truncated, row)
    cdef cnp.ndarray numbers = new_array(1, &tails, cnp.NPY_INT32)
    cdef cnp.ndarray final_rows = new_array(1, &count, cnp.NPY_INT64)
    for row in range(count):
        played += integers(lengths)[row] != 0  # the others come last
        integers(final_rows)[row] = -1
    cdef cnp.ndarray life = None, step = None, lives = None
    if ended != played:  # a life that was cut is truncated too
        life, step = column(data.life, rows, cnp.NPY_INT64), column(data.step, rows, cnp.NPY_INT64)
        lives = column(episodes.life, count, cnp.NPY_INT64)
    cdef int32_t* number = <int32_t*>cnp.PyArray_DATA(numbers)
    cdef bint ends
    for row in range(rows):
        if place[row] >= 0:
            continue
        if ended == played:
            ends = is_set(terminated, row) or is_set(truncated, row)
        else:
            ends = (
                found < played
                and integers(life)[row] == integers(lives)[found]
                and integers(step)[row] + 1 == integers(lengths)[found]
            )
        number[0] = found if ends else -1
        number += 1
        if ends:
            integers(final_rows)[found] = row
            found += 1
    return numbers, final_rows


cdef cnp.ndarray column(values, Py_ssize_t rows, int type_number):
    cdef cnp.ndarray array = converted(values, type_number)
    if cnp.PyArray_SIZE(array) != rows:
        raise ValueError(f"expected a column of {rows} values, found {cnp.PyArray_SIZE(array)}")
    return array


cdef inline int64_t* integers(cnp.ndarray array) noexcept:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline bint is_set(cnp.ndarray array, Py_ssize_t row) noexcept:
    return (<uint8_t*>cnp.PyArray_DATA(array))[row] != 0
