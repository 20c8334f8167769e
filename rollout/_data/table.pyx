"""The parts of a batch that a caller touches on every step."""

cimport cython
from cpython.object cimport PyObject_GenericGetDict


@cython.final
cdef class lazy:
    """An attribute that is built on first use, and then kept in the instance.

    `build` is a function of the instance, or the name of a column of its `_rows`.
    """

    cdef object build, name

    def __init__(self, build):
        self.build = build

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, instance, owner):
        if instance is None:
            return self
        is_column = type(self.build) is str
        value = instance._rows.column(self.build) if is_column else self.build(instance)
        # Another thread may have built it meanwhile, and edited it.
        return (<dict>PyObject_GenericGetDict(instance, NULL)).setdefault(self.name, value)


def lazy_columns(owner, *names):
    """An instance that was not given one of these attributes gets it from its `_rows`."""
    cdef lazy column
    for name in names:
        column = lazy(name)
        column.name = name
        setattr(owner, name, column)


cdef class OverRows:
    """Has as many rows as its `_rows`."""

    cdef public object _rows

    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)
