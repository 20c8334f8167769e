"""Loops over the linked rows of a rollout."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcmp, memcpy

from rollout._data.arrays cimport converted, have_like_rows, new_rows_like

import numpy as np

cnp.import_array()


def tail_numbers(const int64_t[::1] next_row not None):
    """For each row, which of the rows without a next one its links lead to; -1 if to none."""
    cdef Py_ssize_t rows = next_row.shape[0], start, row
    cdef int32_t tail = 0
    numbers = np.full(rows, -2, np.int32)
    cdef int32_t[::1] found = numbers
    for row in range(rows):
        if next_row[row] < 0:
            found[row] = tail
            tail += 1
    for start in range(rows - 1, -1, -1):
        row = start
        while row < rows and found[row] == -2:  # in the usual order, this stops after one row
            found[row] = -1
            row = next_row[row]
        tail = found[row] if row < rows else -1
        row = start
        while tail >= 0 and found[row] == -1:
            found[row] = tail
            row = next_row[row]
    return numbers


def same_rows(
    cnp.ndarray left not None,
    const int64_t[::1] left_rows not None,
    cnp.ndarray right not None,
    const int64_t[::1] right_rows not None,
):
    """Whether `left[left_rows]` has the bytes of `right[right_rows]`, without building either."""
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    cdef Py_ssize_t index, lefts = len(left), rights = len(right)
    cdef Py_ssize_t width = cnp.PyArray_NBYTES(left) // max(lefts, 1)
    if left_rows.shape[0] != right_rows.shape[0] or cnp.PyArray_NBYTES(right) != rights * width:
        return False
    for index in range(left_rows.shape[0]):
        if not (0 <= left_rows[index] < lefts and 0 <= right_rows[index] < rights) or memcmp(
            cnp.PyArray_BYTES(left) + left_rows[index] * width,
            cnp.PyArray_BYTES(right) + right_rows[index] * width,
            width,
        ):
            return False
    return True


def pick_successors(own, tails, place, tail, rows):
    """For each of `rows`, `own[place[row]]`, or `tails[tail[row]]` where `place` is negative.

    None unless the two are contiguous numeric arrays with rows of one form.
    """
    if not have_like_rows(own, tails):
        return None
    cdef cnp.ndarray places = converted(place, cnp.NPY_INT32), ends = converted(tail, cnp.NPY_INT32)
    cdef cnp.ndarray numbers = converted(rows, cnp.NPY_INT64), source
    cdef Py_ssize_t index, row, at, count = len(numbers), known = min(len(places), len(ends))
    cdef cnp.ndarray picked = new_rows_like(own, count)
    cdef size_t width = cnp.PyArray_NBYTES(picked) // max(count, 1)
    cdef char* out = cnp.PyArray_BYTES(picked)
    for index in range(count):
        row = within((<int64_t*>cnp.PyArray_DATA(numbers))[index], known)
        source, at = own, (<int32_t*>cnp.PyArray_DATA(places))[row]
        if at < 0:
            source, at = tails, (<int32_t*>cnp.PyArray_DATA(ends))[row]
        row = within(at, cnp.PyArray_DIM(source, 0))
        memcpy(out + index * width, cnp.PyArray_BYTES(source) + row * width, width)
    return picked


cdef inline Py_ssize_t within(Py_ssize_t row, Py_ssize_t rows) except -1:
    if not 0 <= row < rows:
        raise IndexError(f"expected a row below {rows}, found {row}")
    return row


def accumulate(
    double[:, ::1] deltas not None,
    const int64_t[::1] next_row not None,
    const double[:] decays not None,
):
    """Add to each row its decay times the next row's sum, in place. Rows may come in any order."""
    cdef Py_ssize_t rows = deltas.shape[0], start, row, depth, part
    cdef int64_t[::1] chain = np.empty(rows, np.int64)
    cdef unsigned char[::1] done = np.zeros(rows, np.uint8)
    check_links(next_row, rows)
    if decays.shape[0] != rows:
        raise ValueError(f"expected {rows} decays, found {decays.shape[0]}")
    for start in range(rows - 1, -1, -1):
        row, depth = start, 0
        while row >= 0 and not done[row]:  # in the usual order, this stops after one row
            done[row] = True
            chain[depth] = row
            depth += 1
            row = next_row[row]
        while depth:
            depth -= 1
            row = chain[depth]
            if next_row[row] >= 0:
                for part in range(deltas.shape[1]):
                    deltas[row, part] += decays[row] * deltas[next_row[row], part]


def cut_sequences(
    const int64_t[::1] next_row not None,
    const unsigned char[::1] has_state not None,
    Py_ssize_t length,
    Py_ssize_t burn_in,
):
    """`[sequences, burn_in + length]` rows, padded with -1, and the first row of each sequence.

    A sequence is cut short where that lets the next one begin at a row that `has_state`.
    """
    cdef Py_ssize_t rows = has_state.shape[0], start = 0, stop, at, number, count = 0
    check_links(next_row, rows)
    cdef int64_t[::1] order, ends
    order, ends = along_lives(next_row)
    # In `order`: where each sequence's burn-in begins, where its own rows begin, and their end.
    cdef int64_t[:, ::1] spans = np.empty((rows, 3), np.int64)
    for number in range(ends.shape[0]):
        at = start
        while at < ends[number]:
            stop = min(at + length, ends[number])
            while at < stop < ends[number] and not has_state[order[max(start, stop - burn_in)]]:
                stop -= 1
            if stop == at:
                stop = at + length
            spans[count, 0], spans[count, 1], spans[count, 2] = max(start, at - burn_in), at, stop
            at, count = stop, count + 1
        start = at
    table, firsts = np.full((count, burn_in + length), -1, np.int64), np.empty(count, np.int64)
    cdef int64_t[:, ::1] cells = table
    cdef int64_t[::1] first = firsts
    for number in range(count):
        first[number] = order[spans[number, 0]]
        for at in range(spans[number, 0], spans[number, 2]):
            cells[number, burn_in + at - spans[number, 1]] = order[at]
    return table, firsts


cdef along_lives(const int64_t[::1] next_row):
    """Every row once, one stretch of linked rows after the other, and where each stretch ends."""
    cdef Py_ssize_t rows = next_row.shape[0], row, count = 0
    cdef int64_t[::1] ends = np.empty(rows, np.int64), order = np.empty(rows, np.int64)
    cdef unsigned char[::1] follows = np.zeros(rows, np.uint8), done = np.zeros(rows, np.uint8)
    cdef Py_ssize_t start, placed = 0
    cdef int any_row
    for row in range(rows):
        if next_row[row] >= 0:
            follows[next_row[row]] = True
    for any_row in range(2):  # the second pass finds only links that were edited into a circle
        for start in range(rows):
            if done[start] or (follows[start] and not any_row):
                continue
            row = start
            while row >= 0 and not done[row]:
                done[row], order[placed] = True, row
                row, placed = next_row[row], placed + 1
            ends[count], count = placed, count + 1
    return order, ends[:count]


cdef int check_links(const int64_t[::1] next_row, Py_ssize_t rows) except -1:
    cdef Py_ssize_t row
    if next_row.shape[0] != rows:
        raise ValueError(f"expected {rows} links, found {next_row.shape[0]}")
    for row in range(rows):
        if next_row[row] >= rows:
            raise ValueError(f"expected next_row below {rows}, found {next_row[row]}")
    return 0
