"""How the rows of one space become bytes and back, one at a time or as columns.

    one value --pack--> bytes --Column.read--> a batch      (observations)
    a batch --conform, pack_rows--> bytes --unpack--> one value      (actions)

This module has the leaves; `nested` combines them.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, fabsf, isinf
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rollout._codec.blocks cimport new_column
from rollout._codec.buffer cimport Buffer, Cursor, Writer, extend, put, take
from rollout._codec.values cimport (
    is_plain_array,
    load,
    new_array,
    new_scalar,
    put_array_row,
    put_value,
    take_blob,
    take_value,
)

import numpy as np

from rollout._codec import fit
from rollout import _tree as tree
from rollout.errors import Misfit

cnp.import_array()

cdef type int64_type = np.int64


cdef class Column:
    """Collects packed rows into one batch."""

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        raise NotImplementedError

    cpdef finish(self):
        raise NotImplementedError


cdef class Layout:
    """Any Python object. Its batch is an array of objects."""

    def __cinit__(self, *arguments):
        self.arguments = arguments

    def __init__(self):
        self.least_bytes = 5

    def __reduce__(self):
        return type(self), self.arguments

    cdef int pack(self, value, Writer out) except -1:
        return put_value(out, value)

    cdef unpack(self, Cursor* cursor):
        return take_value(cursor, 0)  # in place: no record of commands is ever detached

    cpdef conform(self, batch, Py_ssize_t rows):
        """`batch` in the one form that `pack_rows` reads, or a `Misfit`."""
        if isinstance(batch, (list, tuple, tree.Ragged)):
            batch = tree.objects(batch)
        elif not cnp.PyArray_CheckExact(batch):
            batch = fit.as_array(batch)
        if cnp.PyArray_NDIM(<cnp.ndarray>batch) == 0 or len(batch) != rows:
            raise Misfit(f"expected {rows} rows, found {fit.describe(batch)}")
        return batch

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        for row in range(start, start + count):
            self.pack(batch[row], out)
        return 0

    cpdef Column column(self, Py_ssize_t expected_rows):
        return ObjectColumn(tree.objects)

    def stack(self, values):
        """A batch of these rows."""
        cdef Buffer out = Buffer()
        cdef Column column = self.column(len(values))
        out.grow(len(values) * self.least_bytes + 1)
        for value in values:
            self.pack(value, out)
        cdef Cursor cursor = Cursor(out.data, out.data + out.size)
        column.read(&cursor, len(values))
        return column.finish()

    def unstack(self, batch, Py_ssize_t rows):
        """The rows of this batch, each as an env would give or take it."""
        cdef Buffer out = Buffer()
        extend(out, 0)
        self.pack_rows(self.conform(batch, rows), 0, rows, out)
        cdef Cursor cursor = Cursor(out.data, out.data + out.size)
        return [self.unpack(&cursor) for _ in range(rows)]


@cython.final
cdef class Loose(Layout):
    """Passes any object through. Its batch is one numeric array whenever the rows allow it."""

    cdef object empty

    def __init__(self, dtype, shape):
        Layout.__init__(self)
        self.empty = np.empty((0, *shape), dtype)

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        if not is_plain_array(batch) or not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>batch):
            return Layout.pack_rows(self, batch, start, count, out)
        for row in range(start, start + count):
            put_array_row(out, <cnp.ndarray>batch, row)
        return 0

    cpdef Column column(self, Py_ssize_t expected_rows):
        return ObjectColumn(self.gather)

    def gather(self, list rows):
        if not rows:
            return self.empty.copy()
        forms = {(row.dtype, row.shape) if is_plain_array(row) else None for row in rows}
        return np.array(rows) if len(forms) == 1 and None not in forms else tree.objects(rows)


@cython.final
cdef class Checked(Layout):
    """An object that `check` vets, and may tidy, before it travels."""

    cdef object check

    def __init__(self, check):
        Layout.__init__(self)
        self.check = check

    cdef int pack(self, value, Writer out) except -1:
        return put_value(out, self.check(value))


@cython.final
@cython.internal
cdef class ObjectColumn(Column):
    cdef list blobs
    cdef object gather

    def __cinit__(self, gather):
        self.gather = gather
        self.blobs = []

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        # Decoding can run Python code, during which the record may move. So it waits for finish().
        for _ in range(count):
            self.blobs.append(take_blob(cursor))
        return 0

    cpdef finish(self):
        return self.gather([load(blob) for blob in self.blobs])


cdef class Tensor(Layout):
    """An array of fixed dtype and shape. With `low` and `high`, integers in that closed range."""

    def __init__(self, dtype, shape, bint lenient=False, bint scalar=False, low=None, high=None):
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self.type_number = self.dtype.type_num
        self.shape = tuple([int(size) for size in shape])
        self.ndim = len(self.shape)
        if self.ndim > 31:
            raise Misfit(f"expected at most 31 axes, found shape {self.shape}")
        self.cells = 1
        for axis, size in enumerate(self.shape):
            self.dims[axis + 1] = size
            self.cells *= size
        self.least_bytes = self.cells * self.dtype.itemsize
        self.lenient = lenient
        self.scalar = scalar
        if low is not None:
            self.low = np.full(self.shape, low, np.int64)
            self.high = np.full(self.shape, high, np.int64)
            if scalar and self.type_number == cnp.NPY_INT64 and 0 <= high < 1024:
                self.scalars = list(np.arange(high + 1))

    cdef bint has_shape(self, cnp.ndarray array, int leading) noexcept:
        cdef int axis
        if cnp.PyArray_NDIM(array) != self.ndim + leading or not cnp.PyArray_ISCARRAY_RO(array):
            return False
        for axis in range(self.ndim):
            if cnp.PyArray_DIM(array, axis + leading) != self.dims[axis + 1]:
                return False
        return True

    cdef bint narrows(self, cnp.ndarray array) noexcept:
        return cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 and self.type_number == cnp.NPY_FLOAT32

    cdef int narrow(self, cnp.ndarray array, char* target) except -1:
        cdef const double* source = <double*>cnp.PyArray_DATA(array)
        cdef Py_ssize_t index, count = cnp.PyArray_SIZE(array)
        cdef float value
        cdef int infinite = 0
        for index in range(count):
            value = <float>source[index]
            memcpy(target + 4 * index, &value, 4)
            infinite |= fabsf(value) == <float>INFINITY  # no branch, so the loop is vectorised
        for index in range(count if infinite else 0):
            if isinf(<float>source[index]) and not isinf(source[index]):
                fit.cast(array, self.dtype, np.shape(array))  # raises the misfit
        return 0

    cdef int pack(self, value, Writer out) except -1:
        cdef int64_t whole
        if self.low is not None:
            value = fit.cast(value, self.dtype, self.shape)
            self.check_range(value)
        if cnp.PyArray_CheckExact(value) and self.has_shape(<cnp.ndarray>value, 0):
            if cnp.PyArray_TYPE(<cnp.ndarray>value) == self.type_number:
                return put(out, cnp.PyArray_DATA(<cnp.ndarray>value), self.least_bytes)
            if self.narrows(<cnp.ndarray>value):
                return self.narrow(<cnp.ndarray>value, extend(out, self.least_bytes))
        elif self.ndim == 0 and self.type_number == cnp.NPY_INT64:
            if isinstance(value, int) and -2**31 < value < 2**31 or type(value) is int64_type:
                whole = value
                return put(out, &whole, 8)
        array = self.as_row(value)
        return put(out, cnp.PyArray_DATA(array), self.least_bytes)

    cdef cnp.ndarray as_row(self, value):
        """A contiguous array of this dtype and shape: `value` itself, if it is one."""
        if cnp.PyArray_CheckExact(value) and self.has_shape(<cnp.ndarray>value, 0):
            if cnp.PyArray_TYPE(<cnp.ndarray>value) == self.type_number:
                return value
        return <cnp.ndarray>fit.cast(value, self.dtype, self.shape, self.lenient)

    cdef unpack(self, Cursor* cursor):
        cdef int64_t whole
        cdef const char* source = take(cursor, self.least_bytes)
        if self.scalars is not None:
            memcpy(&whole, source, 8)
            if 0 <= whole < len(self.scalars):
                return self.scalars[whole]
        if self.scalar:
            return new_scalar(source, self.dtype)
        cdef cnp.ndarray array = new_array(self.ndim, self.dims + 1, self.type_number)
        memcpy(cnp.PyArray_DATA(array), source, self.least_bytes)
        return array

    cpdef conform(self, batch, Py_ssize_t rows):
        if not cnp.PyArray_CheckExact(batch) and hasattr(batch, "detach"):
            batch = fit.as_array(batch)
        cdef cnp.ndarray narrowed
        cdef bint shaped = (
            cnp.PyArray_CheckExact(batch)
            and self.has_shape(<cnp.ndarray>batch, 1)
            and cnp.PyArray_DIM(<cnp.ndarray>batch, 0) == rows
        )
        if shaped and self.narrows(<cnp.ndarray>batch):
            narrowed = new_array(
                self.ndim + 1, cnp.PyArray_DIMS(<cnp.ndarray>batch), self.type_number
            )
            self.narrow(<cnp.ndarray>batch, cnp.PyArray_BYTES(narrowed))
            return narrowed
        if not (shaped and cnp.PyArray_TYPE(<cnp.ndarray>batch) == self.type_number):
            batch = fit.cast(batch, self.dtype, (rows, *self.shape), self.lenient)
        if self.low is not None:
            self.check_range(batch)
        return batch

    cdef int check_range(self, cnp.ndarray array) except -1:
        if self.type_number != cnp.NPY_INT64 or not cnp.PyArray_ISALIGNED(array):
            array = array.astype(np.int64)
        cdef int64_t* values = <int64_t*>cnp.PyArray_DATA(array)
        cdef int64_t* low = <int64_t*>cnp.PyArray_DATA(self.low)
        cdef int64_t* high = <int64_t*>cnp.PyArray_DATA(self.high)
        cdef Py_ssize_t index, cell = 0
        for index in range(cnp.PyArray_SIZE(array)):
            if not low[cell] <= values[index] <= high[cell]:
                raise Misfit(
                    f"expected a value from {low[cell]} to {high[cell]}, "
                    f"found {values[index]} in row {index // self.cells}"
                )
            cell = cell + 1 if cell + 1 < self.cells else 0
        return 0

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        cdef char* data = cnp.PyArray_BYTES(<cnp.ndarray>batch)
        return put(out, data + start * self.least_bytes, count * self.least_bytes)

    cpdef Column column(self, Py_ssize_t expected_rows):
        cdef TensorColumn column = TensorColumn.__new__(TensorColumn)
        self.dims[0] = column.capacity = expected_rows
        column.layout = self
        column.array = new_column(
            self.ndim + 1, self.dims, self.type_number, expected_rows * self.least_bytes
        )
        return column


@cython.final
@cython.internal
cdef class TensorColumn(Column):
    cdef Tensor layout
    cdef cnp.ndarray array
    cdef Py_ssize_t rows, capacity

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        cdef size_t width = self.layout.least_bytes
        cdef const char* source = take(cursor, count * width)
        cdef Py_ssize_t needed = self.rows + count
        if needed > self.capacity:
            # NumPy touches all the memory that it adds, so large columns grow gently.
            self.resize(2 * needed if needed * width < 1 << 20 else needed + needed // 8)
        memcpy(cnp.PyArray_BYTES(self.array) + self.rows * width, source, count * width)
        self.rows = needed
        return 0

    cdef int resize(self, Py_ssize_t capacity) except -1:
        cdef cnp.PyArray_Dims shape = cnp.PyArray_Dims(&self.layout.dims[0], self.layout.ndim + 1)
        self.layout.dims[0] = capacity
        cnp.PyArray_Resize(self.array, &shape, False, cnp.NPY_CORDER)
        self.capacity = capacity
        return 0

    cpdef finish(self):
        if self.rows != self.capacity:
            self.resize(self.rows)
        return self.array
