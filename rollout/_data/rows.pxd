cimport cython
from cpython.object cimport PyObject

from rollout._codec.buffer cimport Buffer, Cursor, extend
from rollout._codec.layout cimport Column, Layout
from rollout._protocol.record cimport Item, Record


cdef struct Row:
    PyObject* record
    Item* item


@cython.final
cdef class RowFormat:
    cdef readonly Layout observations, global_state
    cdef public Py_ssize_t reward_size  # 0 until a reward has shown it


@cython.final
cdef class Rows(Buffer):
    cdef readonly RowFormat format
    cdef list records  # keeps the rows' records alive
    cdef Py_ssize_t count

    cpdef observations(self)

    cdef inline Row* row(self, Py_ssize_t index) noexcept:
        return <Row*>self.data + index

    cdef inline int add(self, Record record, Item* item) except -1:
        if not self.count or (<Row*>self.data)[self.count - 1].record != <PyObject*>record:
            self.records.append(record)
        (<Row*>extend(self, sizeof(Row)))[0] = Row(<PyObject*>record, item)
        self.count += 1
        return 0


cdef Rows new_rows(RowFormat format, Py_ssize_t expected)


cdef inline int read_observation(Row* row, Column column) except -1:
    cdef Cursor cursor
    (<Record>row.record).seek(&cursor, row.item.data_at)
    return column.read(&cursor, 1)


cdef inline int read_global_state(Row* row, Column column) except -1:
    cdef Cursor cursor
    (<Record>row.record).seek(&cursor, row.item.global_state_at)
    return column.read(&cursor, 1)
