"""The recursion of generalised advantage estimation, along linked rows."""

from libc.stdint cimport int64_t

import numpy as np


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
