cimport cython

from rollout._codec.frames cimport Frames
from rollout._protocol.record cimport Command, Draft, Item, Offer, Record
from rollout._os.memory_files cimport FileAddress, GuardedFile


@cython.final
cdef class FrameWriter:
    cdef Record record
    cdef Command* commands  # of the env that is stepping
    cdef Py_ssize_t count, position
    cdef dict files  # by inode
    cdef GuardedFile file  # the latest
    cdef set written  # files, since their pages were last unmapped
    cdef size_t written_bytes

    cdef int write(self, Frames frames, Item* item, Draft draft) except -1
    cdef bint take_offer(self, Item* item, Offer* offer) except -1
    cdef bint write_to_block(self, Frames frames, Offer* offer) except -1
    cdef GuardedFile file_at(self, FileAddress address)
    cdef int end_step(self) except -1
