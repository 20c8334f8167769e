"""Layouts made of other layouts: dicts, tuples, graphs and sequences."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rollout._codec.buffer cimport Cursor, Writer, corrupt, put_count, take_count
from rollout._codec.layout cimport Column, Layout, Tensor

import numpy as np

from rollout._codec import fit
from rollout.errors import Misfit
from rollout._tree import Ragged, leaves

cnp.import_array()

cdef enum:
    MAX_LENGTH = 1 << 26

cdef Layout offsets_layout = Tensor(np.int64, ())


cdef class Fields(Layout):
    """A dict of layouts, or a tuple of them. Its batch is a dict or tuple of batches."""

    def __init__(self, parts, bint lenient=False):
        self.lenient = lenient
        self.as_tuple = isinstance(parts, tuple)
        self.keys = tuple(range(len(parts)) if self.as_tuple else sorted(parts, key=str))
        self.declared = () if self.as_tuple else tuple([self.keys.index(key) for key in parts])
        self.parts = tuple([parts[key] for key in self.keys])
        self.least_bytes = sum([part.least_bytes for part in self.parts])

    cdef Fields with_parts(self, list parts):
        """The same keys, with other layouts in the order of `self.parts`."""
        return Fields(self.combine(parts), self.lenient)

    cdef list split(self, value):
        if (
            type(value) is dict
            and not self.as_tuple
            and (self.lenient or len(<dict>value) == len(self.keys))
        ):
            try:
                return [(<dict>value)[key] for key in self.keys]
            except KeyError:
                pass
        elif type(value) is tuple and self.as_tuple and len(<tuple>value) == len(self.keys):
            return list(<tuple>value)
        return fit.fields(value, self.keys, self.as_tuple, self.lenient)

    cdef combine(self, list values):
        cdef Py_ssize_t index
        if self.as_tuple:
            return tuple(values)
        return {self.keys[index]: values[index] for index in self.declared}

    cdef int pack(self, value, Writer out) except -1:
        cdef Py_ssize_t index = 0
        values = self.split(value)
        try:
            for index in range(len(self.parts)):
                (<Layout>self.parts[index]).pack(values[index], out)
        except Misfit as misfit:
            raise misfit.within(f"[{self.keys[index]!r}]")
        return 0

    cdef unpack(self, Cursor* cursor):
        return self.combine([(<Layout>part).unpack(cursor) for part in self.parts])

    cpdef conform(self, batch, Py_ssize_t rows):
        cdef Py_ssize_t index = 0
        if isinstance(batch, list) and not self.as_tuple:
            batch = self.stack(batch)
        values = Fields.split(self, batch)
        try:
            for index in range(len(self.parts)):
                values[index] = (<Layout>self.parts[index]).conform(values[index], rows)
        except Misfit as misfit:
            raise misfit.within(f"[{self.keys[index]!r}]")
        return self.combine(values)

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        cdef Py_ssize_t row, index
        for row in range(start, start + count):
            for index in range(len(self.parts)):
                (<Layout>self.parts[index]).pack_rows(batch[self.keys[index]], row, 1, out)
        return 0

    cpdef Column column(self, Py_ssize_t expected_rows):
        cdef FieldsColumn column = FieldsColumn.__new__(FieldsColumn)
        column.layout = self
        column.parts = [(<Layout>part).column(expected_rows) for part in self.parts]
        return column


@cython.final
cdef class Graph(Fields):
    """Gymnasium's GraphInstance, as fields that are sequences. A graph without edges has None."""

    cdef object instance

    def __init__(self, dict parts, instance):
        Fields.__init__(self, parts)
        self.instance = instance

    cdef list split(self, value):
        if not hasattr(value, "edge_links"):  # the old gym has a GraphInstance of its own
            return Fields.split(self, value)
        parts = [getattr(value, key) for key in self.keys]
        return [() if part is None else part for part in parts]

    cdef unpack(self, Cursor* cursor):
        parts = Fields.unpack(self, cursor)
        if not len(parts.get("edge_links", ())):
            parts.update(edges=None, edge_links=None)
        return self.instance(**parts)


@cython.final
@cython.internal
cdef class FieldsColumn(Column):
    cdef Fields layout
    cdef list parts

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        for _ in range(count):
            for part in self.parts:
                (<Column>part).read(cursor, 1)
        return 0

    cpdef finish(self):
        return self.layout.combine([(<Column>part).finish() for part in self.parts])


@cython.final
cdef class Sequence(Layout):
    """Any number of items. Its batch is a `Ragged`.

    One row is a tuple of items or, if `stacked`, a batch of them.
    """

    cdef Layout item
    cdef bint stacked, flat

    def __init__(self, Layout item not None, bint stacked):
        self.item = item
        self.stacked = stacked
        self.flat = isinstance(item, Tensor)
        self.least_bytes = 4

    cdef int pack(self, value, Writer out) except -1:
        cdef Py_ssize_t count
        cdef bint batched = self.stacked or self.flat
        try:
            if batched and not self.flat and not isinstance(value, list):
                count = len((leaves(value) or [()])[0])
            else:
                count = len(value)
        except TypeError:
            raise Misfit(f"expected a sequence, found {fit.describe(value)}") from None
        put_length(out, count)
        if count and batched:
            return self.item.pack_rows(self.item.conform(value, count), 0, count, out)
        if count:
            for item in value:
                self.item.pack(item, out)
        return 0

    cdef Py_ssize_t take_length(self, Cursor* cursor) except -1:
        cdef Py_ssize_t count = take_count(cursor)
        if count > MAX_LENGTH or count * self.item.least_bytes > <size_t>(cursor.end - cursor.at):
            corrupt("a sequence is longer than its record")
        return count

    cdef unpack(self, Cursor* cursor):
        cdef Py_ssize_t count = self.take_length(cursor)
        if not self.stacked:
            return tuple([self.item.unpack(cursor) for _ in range(count)])
        cdef Column column = self.item.column(count)
        column.read(cursor, count)
        return column.finish()

    cpdef conform(self, batch, Py_ssize_t rows):
        if isinstance(batch, (list, tuple)):
            batch = self.stack(batch)
        if not isinstance(batch, Ragged):
            raise Misfit(f"expected a Ragged or a list of rows, found {fit.describe(batch)}")
        offsets = fit.offsets(batch.offsets, rows).copy()  # pack_rows relies on them
        return Ragged(self.item.conform(batch.values, offsets[rows]), offsets)

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(<cnp.ndarray>batch.offsets)
        cdef Py_ssize_t row
        values = batch.values
        for row in range(start, start + count):
            put_length(out, offsets[row + 1] - offsets[row])
            self.item.pack_rows(values, offsets[row], offsets[row + 1] - offsets[row], out)
        return 0

    cpdef Column column(self, Py_ssize_t expected_rows):
        cdef SequenceColumn column = SequenceColumn.__new__(SequenceColumn)
        column.layout = self
        column.items = self.item.column(expected_rows)
        column.offsets = offsets_layout.column(expected_rows + 1)
        column.end_row()
        return column


cdef int put_length(Writer out, Py_ssize_t count) except -1:
    if count > MAX_LENGTH:
        raise Misfit(f"a sequence may hold {<int>MAX_LENGTH:,} items, found {count:,}")
    return put_count(out, count)


@cython.final
@cython.internal
cdef class SequenceColumn(Column):
    cdef Sequence layout
    cdef Column items, offsets
    cdef int64_t total

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        cdef Py_ssize_t length
        for _ in range(count):
            length = self.layout.take_length(cursor)
            self.items.read(cursor, length)
            self.total += length
            self.end_row()
        return 0

    cdef int end_row(self) except -1:
        cdef Cursor total = Cursor(<char*>&self.total, <char*>&self.total + 8)
        return self.offsets.read(&total, 1)

    cpdef finish(self):
        return Ragged(self.items.finish(), self.offsets.finish())
