"""The parts of a batch that a caller touches on every step."""

cimport cython


@cython.final
cdef class lazy:
    """An attribute that is built on first use, and then kept in the instance."""

    cdef object build, name

    def __init__(self, build):
        self.build = build

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, instance, owner):
        if instance is None:
            return self
        value = self.build(instance)
        setattr(instance, self.name, value)
        return value


cdef class OverRows:
    """Has as many rows as its `_rows`."""

    cdef public object _rows

    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)
