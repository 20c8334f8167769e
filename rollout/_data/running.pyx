"""The loops of the normalisers, which may be updated after every step."""

from libc.stdint cimport int64_t

import numpy as np

ctypedef fused number:
    unsigned char
    float
    double

cdef enum:
    BLOCK = 256  # rows that are summed around their first, which keeps the sums of squares small


def add_rows(const number[:, ::1] values not None, int64_t seen, mean, var):
    """The mean and variance of `seen` rows and these, by the rule of Chan, Golub and LeVeque."""
    cdef Py_ssize_t width = values.shape[1], start = 0, rows, row, at
    cdef double step, share
    work = np.zeros((4, width))
    work[0], work[1] = mean, var
    cdef double[:, ::1] view = work
    cdef double* means = &view[0, 0]
    cdef double* variances = &view[1, 0]
    cdef double* sums = &view[2, 0]
    cdef double* squares = &view[3, 0]
    while start < values.shape[0]:
        rows = min(<Py_ssize_t>BLOCK, values.shape[0] - start)
        for row in range(start, start + rows):
            for at in range(width):
                step = <double>values[row, at] - <double>values[start, at]
                sums[at] += step
                squares[at] += step * step
        seen += rows
        share = <double>rows / seen
        for at in range(width):
            step = values[start, at] - means[at] + sums[at] / rows
            means[at] += step * share
            variances[at] = (variances[at] + step * step * share) * (1 - share)
            variances[at] += (squares[at] - sums[at] * sums[at] / rows) / seen
            sums[at] = squares[at] = 0
        start += rows
    return work[0], work[1]


cdef enum:
    ORIGIN, ENV_ID, AGENT, LIFE, STEP, NEXT_ROW, TERMINATED, TRUNCATED


def life_table(data):
    """The columns of a rollout that say where its lives begin and end."""
    ids = data.origin, data.env_id, data.agent, data.life, data.step
    return np.array((*ids, data.next_row, data.terminated, data.truncated), np.int64)


def continue_lives(
    const int64_t[:, ::1] table not None, double[:, ::1] returns not None, dict kept, double gamma
):
    """Add to the first row of each life the discounted return that was `kept` for it.

    `table` is as from `life_table`. Returns each row's previous row or -1, and the slots used.
    """
    cdef Py_ssize_t rows = table.shape[1], row, part
    previous, used = np.full(rows, -1, np.int64), []
    cdef int64_t[::1] before = previous
    for row in range(rows):
        if 0 <= table[NEXT_ROW, row] < rows:
            before[table[NEXT_ROW, row]] = row
    for row in range(rows):
        if before[row] < 0 and table[STEP, row]:
            slot = table[ORIGIN, row], table[ENV_ID, row], table[AGENT, row]
            found = kept.get(slot)
            if found and found[0] == table[LIFE, row] and found[1] == table[STEP, row]:
                for part in range(returns.shape[1]):
                    returns[row, part] += gamma * <double>found[2][part]
                used.append(slot)
    return previous, used


def keep_lives(
    const int64_t[:, ::1] table not None, const double[:, ::1] returns not None, dict kept
):
    """Put each life that goes on at the end of `kept`. Returns how many there are."""
    cdef Py_ssize_t row, part, count = 0
    for row in range(table.shape[1]):
        if table[NEXT_ROW, row] < 0 and not (table[TERMINATED, row] or table[TRUNCATED, row]):
            slot = table[ORIGIN, row], table[ENV_ID, row], table[AGENT, row]
            total = [returns[row, part] for part in range(returns.shape[1])]
            kept.pop(slot, None)
            kept[slot] = table[LIFE, row], table[STEP, row] + 1, total
            count += 1
    return count
