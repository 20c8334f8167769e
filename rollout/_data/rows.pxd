cimport cython
from cpython.object cimport PyObject

from rollout._codec.buffer cimport Buffer, Cursor, extend, take
from rollout._codec.frames cimport Frame, Frames
from rollout._codec.layout cimport Column, Layout
from rollout._data.frame_blocks cimport Block
from rollout._data.targets cimport Placement, Target, Targets
from rollout._protocol.record cimport Item, Record


cdef struct Row:
    PyObject* record
    Item* item


@cython.final
cdef class RowFormat:
    cdef readonly Layout observations, global_state
    cdef public Py_ssize_t reward_size  # 0 until a reward has shown it
    cdef Frames frames  # of the observations, or None
    cdef Frames arrays  # the same or, if an observation is one small array, that
    cdef readonly Placement placement  # None if frames take the rings

    cdef Column column(self, Py_ssize_t expected_rows)


@cython.final
cdef class FramesColumn(Column):
    cdef Frames frames
    cdef Column rest
    cdef list columns  # by frame

    cdef int add(self, Row* row) except -1


@cython.final
cdef class Rows(Buffer):
    cdef readonly RowFormat format
    cdef list records  # keeps the rows' records alive
    cdef Py_ssize_t count

    cpdef observations(self)
    cdef Py_ssize_t end_of_run(self, Py_ssize_t start) noexcept
    cdef list views(self)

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
    """Into a column from `RowFormat.column`."""
    cdef Cursor cursor
    if type(column) is FramesColumn:
        return (<FramesColumn>column).add(row)
    return read_packed(row, column, &cursor)


cdef inline int read_packed(Row* row, Column column, Cursor* cursor) except -1:
    (<Record>row.record).seek(cursor, row.item.data_at)
    return column.read(cursor, 1)


cdef inline Target* target_of(Row* row) noexcept:
    """Where its frames are, or NULL if they are in its record."""
    if not row.item.target:
        return NULL
    return (<Targets>(<Record>row.record).targets).numbered(row.item.target)


cdef inline const char* take_frame(Row* row, Frame frame, Cursor* cursor) except NULL:
    """Each frame in turn, once `cursor` has passed the rest."""
    cdef Target* target = target_of(row)
    if target == NULL:
        return take(cursor, frame.tensor.least_bytes)
    return (<Block>target.block).address(frame, target.row)


cdef inline int read_global_state(Row* row, Column column) except -1:
    cdef Cursor cursor
    (<Record>row.record).seek(&cursor, row.item.global_state_at)
    return column.read(&cursor, 1)
