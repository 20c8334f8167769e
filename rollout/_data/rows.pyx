"""A table of rows that still lie in their records. Columns are built when asked for."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy

from rollout._codec.buffer cimport Buffer, Cursor, take
from rollout._codec.frames cimport Frame, frames_of
from rollout._codec.layout cimport Column, Layout, Tensor
from rollout._data.frame_blocks cimport Block
from rollout._data.targets cimport Target, new_placement
from rollout._protocol.record cimport (
    EPISODE_OVER,
    MID_GAME,
    MONITORED,
    TERMINATED,
    TRUNCATED,
    VECTOR,
    Item,
    Record,
)
from rollout._codec.values cimport load, new_array

cnp.import_array()


cdef enum Form:
    WIDE, NARROW, REAL, BIT, ZERO


cdef enum:
    LEAST_VIEW_BYTES = 32 << 10  # less is quicker to copy than to map


cdef Item sample


cdef size_t at(void* field) noexcept:
    return <char*>field - <char*>&sample


cdef dict columns = {
    "env_id": (NARROW, at(&sample.env)),
    "agent": (NARROW, at(&sample.agent)),
    "agent_index": (NARROW, at(&sample.agent_index)),
    "life": (WIDE, at(&sample.life)),
    "step": (WIDE, at(&sample.step)),
    "t": (WIDE, at(&sample.t)),
    "reward": (REAL, at(&sample.reward)),
    "total": (REAL, at(&sample.total)),
    "first": (ZERO, at(&sample.step)),
    "terminated": (BIT, TERMINATED),
    "truncated": (BIT, TRUNCATED),
    "episode_over": (BIT, EPISODE_OVER),
    "monitored": (BIT, MONITORED),
    "mid_game": (BIT, MID_GAME),
}
cdef dict value_offsets = {
    "info": at(&sample.info_at),
    "name": at(&sample.name_at),
    "probe": at(&sample.probe_at),
}


@cython.final
cdef class RowFormat:
    """How to read the rows of one role."""

    def __cinit__(self, Layout observations not None, Layout global_state):
        self.observations = observations
        self.global_state = global_state
        self.frames = frames_of(observations)
        self.arrays = frames_of(observations, 0) if type(observations) is Tensor else self.frames
        self.placement = new_placement(self.frames)

    cdef Column column(self, Py_ssize_t expected_rows):
        """For `read_observation`."""
        if self.frames is None:
            return self.observations.column(expected_rows)
        cdef FramesColumn column = FramesColumn.__new__(FramesColumn)
        column.frames, column.rest = self.frames, self.frames.rest.column(expected_rows)
        column.columns = [(<Frame>each).tensor.column(expected_rows) for each in self.frames.frames]
        return column


@cython.final
cdef class FramesColumn(Column):
    cdef int add(self, Row* row) except -1:
        cdef Cursor cursor, source
        cdef Frame frame
        read_packed(row, self.rest, &cursor)
        for frame in self.frames.frames:
            source.at = take_frame(row, frame, &cursor)
            source.end = source.at + frame.tensor.least_bytes
            (<Column>self.columns[frame.index]).read(&source, 1)
        return 0

    cpdef finish(self):
        arrays = [(<Column>column).finish() for column in self.columns]
        return self.frames.join(self.rest.finish(), arrays)


cdef Rows new_rows(RowFormat format, Py_ssize_t expected):
    cdef Rows rows = Rows.__new__(Rows)
    rows.format = format
    rows.records = []
    if expected:
        rows.grow(expected * sizeof(Row) + 1)
    return rows


@cython.final
@cython.no_gc
cdef class Rows(Buffer):
    def __len__(self):
        return self.count

    cpdef observations(self):
        cdef list views = None if self.format.placement is None else self.views()
        cdef Column column = (
            self.format.frames.rest.column(self.count) if views else self.format.column(self.count)
        )
        cdef Py_ssize_t start = 0, stop
        cdef Cursor cursor
        while start < self.count:
            if self.format.frames is None:
                stop = self.end_of_run(start)
                (<Record>self.row(start).record).seek(&cursor, self.row(start).item.data_at)
                column.read(&cursor, stop - start)
            else:
                stop = start + 1
                read_observation(self.row(start), column)
            start = stop
        return self.format.frames.join(column.finish(), views) if views else column.finish()

    cdef Py_ssize_t end_of_run(self, Py_ssize_t start) noexcept:
        """Of the rows whose observations follow each other in one record."""
        cdef size_t width = self.format.observations.least_bytes
        cdef Row* row = self.row(start)
        cdef Row* last = self.row(self.count - 1)
        while row < last and row[1].record == row.record:
            if row[1].item.data_at != row.item.data_at + width:
                break
            row += 1
        return row - self.row(0) + 1

    cdef list views(self):
        """An array for each frame, if the rows follow each other in one block. Or None."""
        cdef Py_ssize_t index
        cdef Target* target
        if self.count * self.format.frames.row_bytes < LEAST_VIEW_BYTES:
            return None
        cdef Target* first = target_of(self.row(0))
        for index in range(self.count):
            target = target_of(self.row(index))
            if target == NULL or target.block != first.block or target.row != first.row + index:
                return None
        views = [
            (<Block>first.block).view(frame, first.row, first.row + self.count)
            for frame in self.format.frames.frames
        ]
        return None if any([view is None for view in views]) else views

    def global_states(self):
        """One for each row, or None if the pool does not ask for them."""
        if self.format.global_state is None:
            return None
        cdef Column column = self.format.global_state.column(self.count)
        cdef Py_ssize_t index
        for index in range(self.count):
            read_global_state(self.row(index), column)
        return column.finish()

    def take(self, indices):
        """These rows, in a table of their own."""
        cdef Rows taken = new_rows(self.format, len(indices))
        cdef Py_ssize_t index
        for index in indices:
            if not 0 <= index < self.count:
                raise IndexError(f"expected a row below {self.count}, found {index}")
            taken.add(<Record>self.row(index).record, self.row(index).item)
        return taken

    def column(self, str name):
        cdef Form form
        cdef size_t where
        form, where = <tuple>columns[name]
        cdef cnp.npy_intp index, count = self.count
        cdef int number = cnp.NPY_DOUBLE if form == REAL else cnp.NPY_INT64
        cdef cnp.ndarray array = new_array(1, &count, cnp.NPY_BOOL if form >= BIT else number)
        cdef char* out = cnp.PyArray_BYTES(array)
        cdef Item* item
        for index in range(count):
            item = self.row(index).item
            if form == BIT:
                out[index] = item.flags & where != 0
            elif form == ZERO:
                out[index] = (<int64_t*>(<char*>item + where))[0] == 0
            elif form == NARROW:
                (<int64_t*>out)[index] = (<int32_t*>(<char*>item + where))[0]
            else:
                memcpy(out + 8 * index, <char*>item + where, 8)
        return array

    def rewards(self):
        """Floats, with a column for each part of a vector, or objects if any is neither."""
        cdef Py_ssize_t index
        if self.format.reward_size > 1:
            return vectors(self, 0)
        rewards = self.column("reward")
        for index in range(self.count):
            if self.row(index).item.reward_at:
                rewards = rewards.astype(object, copy=False)
                record = <Record>self.row(index).record
                rewards[index] = load(record.blob(self.row(index).item.reward_at))
        return rewards

    def returns(self):
        return vectors(self, 1) if self.format.reward_size > 1 else self.column("total")

    def blobs(self, str name):
        """Each row's info, name or probe, still encoded; empty where it has none."""
        cdef size_t where = value_offsets[name]
        cdef Py_ssize_t index
        return [
            (<Record>self.row(index).record).blob(
                (<uint32_t*>(<char*>self.row(index).item + where))[0]
            )
            for index in range(self.count)
        ]


cdef vectors(Rows rows, size_t which):
    """Each row's reward (0) or total (1). A row that has no vector has had only zeros."""
    cdef cnp.npy_intp[2] shape = [rows.count, rows.format.reward_size]
    cdef cnp.ndarray array = cnp.PyArray_ZEROS(2, shape, cnp.NPY_DOUBLE, False)
    cdef size_t width = 8 * rows.format.reward_size
    cdef Py_ssize_t index
    cdef Cursor cursor
    for index in range(rows.count):
        if rows.row(index).item.flags & VECTOR:
            (<Record>rows.row(index).record).seek(&cursor, rows.row(index).item.reward_at)
            take(&cursor, which * width)
            memcpy(cnp.PyArray_BYTES(array) + index * width, take(&cursor, width), width)
    return array
