"""Checks in a few microseconds that Python objects still hold what they held.

The check costs by the memory that it touches, so it neither hashes keys nor counts references.
"""

cimport cython
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject


cdef extern from "Python.h":
    int next_entry "PyDict_Next" (PyObject *, Py_ssize_t *, PyObject **, PyObject **)
    Py_ssize_t size_of "PyDict_GET_SIZE" (PyObject *)


cdef struct Entry:
    PyObject *table
    Py_ssize_t size
    Py_ssize_t position
    PyObject *key  # NULL if only the size matters
    PyObject *value


@cython.final
cdef class Watch:
    cdef Entry *_entries
    cdef Py_ssize_t _count
    cdef list _kept  # what the entries point to
    cdef dict _accepted  # the same, by the entry's number
    cdef list _probes

    def __cinit__(self):
        self._kept, self._accepted, self._probes = [], {}, []

    def __dealloc__(self):
        PyMem_Free(self._entries)

    def table(self, table, keys):
        """A dict, of any class, keeps its size and the very values of `keys`, which it returns."""
        cdef Entry entry = Entry(<PyObject *>table, PyDict_Size(table), 0, NULL, NULL)
        cdef Py_ssize_t position = 0
        cdef PyObject *key
        cdef PyObject *value
        cdef dict found = {}
        self._kept += (table, found)
        while PyDict_Next(table, &position, &key, &value):
            if <object>key in keys:
                found[<object>key] = <object>value
                entry.key, entry.value = key, value
                self._add(entry)
            entry.position = position
        if not found:
            self._add(entry)
        return found.copy()

    def accept(self, table, key, value):
        """From now on, this is the value that `table[key]` keeps."""
        cdef Py_ssize_t at
        for at in range(self._count):
            if self._entries[at].table == <PyObject *>table and self._entries[at].key != NULL:
                if <object>self._entries[at].key == key:
                    self._accepted[at] = value
                    self._entries[at].value = <PyObject *>value

    def probe(self, function):
        """`function()` stays equal to what it is now, which is returned."""
        answer = function()
        self._probes += (function, answer)
        return answer

    def holds(self):
        cdef Py_ssize_t at, position
        cdef PyObject *key
        cdef PyObject *value
        cdef Entry *entry
        for at in range(self._count):
            entry = &self._entries[at]
            if size_of(entry.table) != entry.size:
                return False
            position = entry.position
            if entry.key != NULL and not (
                next_entry(entry.table, &position, &key, &value)
                and key == entry.key
                and value == entry.value
            ):
                return False
        for at in range(0, len(self._probes), 2):
            if self._probes[at]() != self._probes[at + 1]:
                return False
        return True

    cdef int _add(self, Entry entry) except -1:
        cdef void *grown = PyMem_Realloc(self._entries, (self._count + 1) * sizeof(Entry))
        if grown == NULL:
            raise MemoryError
        self._entries = <Entry *>grown
        self._entries[self._count] = entry
        self._count += 1
        return 0
