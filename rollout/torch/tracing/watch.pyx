"""Checks in a few microseconds that Python objects still hold what they held."""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject


@cython.final
cdef class Watch:
    cdef list _entries, _sizes, _probes  # flat, since a tuple for each would be one more load

    def __init__(self):
        self._entries, self._sizes, self._probes = [], [], []

    def entry(self, table, key, value):
        """`table[key]` is this very value. `table` is a dict, of any class."""
        if not isinstance(table, dict):
            raise TypeError(f"expected a dict, found {type(table).__name__}")
        self._entries += (table, key, value)

    def size(self, container):
        self._sizes += (container, len(container))

    def probe(self, function):
        """`function()` stays equal to what it is now, which is returned."""
        answer = function()
        self._probes += (function, answer)
        return answer

    def holds(self):
        cdef Py_ssize_t at
        cdef list entries = self._entries, sizes = self._sizes, probes = self._probes
        for at in range(0, len(entries), 3):
            if PyDict_GetItem(entries[at], entries[at + 1]) != <PyObject *>entries[at + 2]:
                return False
        for at in range(0, len(sizes), 2):
            if len(sizes[at]) != <Py_ssize_t>sizes[at + 1]:
                return False
        for at in range(0, len(probes), 2):
            if probes[at]() != probes[at + 1]:
                return False
        return True
