"""A second set of `random`'s and NumPy's global generators, for envs in the caller's process.

Modules hold bound methods of the global generators, so the objects have to stay. Their
`getstate` and `setstate` take longer than several quick envs, so the contents trade places.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

import random
from _random import Random

import numpy as np

cdef size_t PYTHON_BYTES = Random.__basicsize__, NUMPY_BYTES = np.random.RandomState.__basicsize__


@cython.final
cdef class Generators:
    cdef object python, numpy, global_python, global_numpy
    cdef object lock, acquire, release

    def __cinit__(self):
        self.python, self.global_python = random.Random(), random._inst
        self.numpy, self.global_numpy = np.random.RandomState(), np.random.mtrand._rand
        self.lock = np.random.get_bit_generator().lock
        self.acquire, self.release = self.lock.acquire, self.lock.release

    def swap(self):
        """Exchange them with those in force."""
        ours, theirs = self.python.gauss_next, self.global_python.gauss_next
        if ours is not theirs:
            self.python.gauss_next, self.global_python.gauss_next = theirs, ours
        swap_numbers(self.global_python, self.python, PYTHON_BYTES)
        self.acquire()  # another thread may be drawing, without the GIL
        swap_fields(self.global_numpy, self.numpy, NUMPY_BYTES, self.lock)
        self.release()


cdef void swap_numbers(one, other, size_t size) noexcept:
    """The fields of two objects of one compiled class that holds no pointers."""
    cdef char* left = <char*><PyObject*>one
    cdef char* right = <char*><PyObject*>other
    cdef size_t at
    for at in range(sizeof(PyObject), size):
        left[at], right[at] = right[at], left[at]


cdef void swap_fields(one, other, size_t size, lock) noexcept:
    """Those of two objects of one compiled class, but for the lock and pointers into itself."""
    cdef uintptr_t* left = <uintptr_t*><PyObject*>one
    cdef uintptr_t* right = <uintptr_t*><PyObject*>other
    cdef size_t at
    for at in range(sizeof(PyObject) // sizeof(uintptr_t), size // sizeof(uintptr_t)):
        if left[at] - <uintptr_t>left != right[at] - <uintptr_t>right:
            if left[at] != <uintptr_t><PyObject*>lock:
                left[at], right[at] = right[at], left[at]
