"""Loops over the linked rows of a rollout."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcmp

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


def accumulate(double[::1] deltas not None, const int64_t[::1] next_row not None, double decay):
    """Turn each TD error into its advantage, in place. Rows may come in any order."""
    cdef Py_ssize_t rows = deltas.shape[0], start, row, depth
    cdef int64_t[::1] chain = np.empty(rows, np.int64)
    cdef unsigned char[::1] done = np.zeros(rows, np.uint8)
    if next_row.shape[0] != rows:
        raise ValueError(f"expected {rows} links, found {next_row.shape[0]}")
    for start in range(rows - 1, -1, -1):
        row, depth = start, 0
        while row >= 0 and not done[row]:  # in the usual order, this stops after one row
            if next_row[row] >= rows:
                raise ValueError(f"expected next_row below {rows}, found {next_row[row]}")
            done[row] = True
            chain[depth] = row
            depth += 1
            row = next_row[row]
        while depth:
            depth -= 1
            row = chain[depth]
            if next_row[row] >= 0:
                deltas[row] += decay * deltas[next_row[row]]
