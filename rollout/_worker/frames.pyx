"""Writes an observation's frames to the row that its command offers, or else to the ring."""

cimport cython
from libc.string cimport memcpy

from rollout._codec.buffer cimport Cursor, put, take
from rollout._codec.frames cimport Frame, Frames
from rollout._os.memory_files cimport FileAddress, GuardedFile
from rollout._protocol.record cimport ALIVE, Command, Draft, Item, Offer, checksum_of

cdef enum:
    # Mapped pages count in a worker's resident size, by which job schedulers judge it.
    MOST_MAPPED_BYTES = 8 << 20


@cython.final
cdef class FrameWriter:
    def __cinit__(self):
        self.files, self.written = {}, set()

    cdef int write(self, Frames frames, Item* item, Draft draft) except -1:
        """The frames that `frames.rest` has just noted."""
        cdef Frame frame
        cdef Offer offer
        if self.take_offer(item, &offer) and self.write_to_block(frames, &offer):
            item.target = offer.number
        for frame in frames.frames:
            if not item.target:
                put(draft.out, frame.data, frame.tensor.least_bytes)
            frame.source = None
        return 0

    cdef bint take_offer(self, Item* item, Offer* offer) except -1:
        cdef Command* command
        cdef Cursor cursor
        cdef Py_ssize_t _
        for _ in range(self.count if item.flags & ALIVE else 0):
            self.position = (self.position + 1) % self.count  # they mostly come in order
            command = &self.commands[self.position]
            if command.agent == item.agent:
                if not command.offer_at or command.role != item.role:
                    return False
                self.record.seek(&cursor, command.offer_at)
                memcpy(offer, take(&cursor, sizeof(Offer)), sizeof(Offer))
                command.offer_at = 0
                return offer.checksum == checksum_of(offer)
        return False

    cdef bint write_to_block(self, Frames frames, Offer* offer) except -1:
        cdef Frame frame
        if self.file is None or self.file.address.inode != offer.file.inode:
            self.file = self.file_at(offer.file)
            self.written.add(self.file)
        for frame in frames.frames:
            if not self.file.write(
                frame.offset(offer.capacity, offer.row), frame.data, frame.tensor.least_bytes
            ):
                return False
        self.written_bytes += frames.row_bytes
        return True

    cdef GuardedFile file_at(self, FileAddress address):
        cdef GuardedFile file = self.files.get(address.inode)
        if file is None:
            self.files = still_offered(self.files, self.written)
            file = self.files[address.inode] = GuardedFile(address)
        return file

    cdef int end_step(self) except -1:
        cdef GuardedFile file
        self.record, self.count = None, 0
        if self.written_bytes > MOST_MAPPED_BYTES:
            for file in self.written:
                file.unmap_pages()
            self.files = still_offered(self.files, self.written)
            self.written, self.written_bytes, self.file = set(), 0, None
        return 0


cdef dict still_offered(dict files, set written):
    """A caller that has forked cannot free a block's memory while a worker has it mapped."""
    cdef GuardedFile file
    return {inode: file for inode, file in files.items() if file in written or file.is_offered()}
