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


@cython.final
cdef class Generators:
    cdef object python, numpy, lock

    def __cinit__(self):
        self.python = random.Random()
        self.numpy = np.random.RandomState()
        self.lock = np.random.get_bit_generator().lock

    def swap(self):
        """Exchange them with those in force."""
        python, numpy = random._inst, np.random.mtrand._rand
        python.gauss_next, self.python.gauss_next = self.python.gauss_next, python.gauss_next
        swap_fields(python, self.python, Random.__basicsize__, self.lock)
        with self.lock:  # another thread may be drawing, without the GIL
            swap_fields(numpy, self.numpy, np.random.RandomState.__basicsize__, self.lock)


cdef void swap_fields(one, other, size_t size, lock) noexcept:
    """Those of two objects of one compiled class, but for the lock and pointers into itself."""
    cdef uintptr_t* left = <uintptr_t*><PyObject*>one
    cdef uintptr_t* right = <uintptr_t*><PyObject*>other
    cdef size_t at
    for at in range(sizeof(PyObject) // sizeof(uintptr_t), size // sizeof(uintptr_t)):
        if left[at] - <uintptr_t>left != right[at] - <uintptr_t>right:
            if left[at] != <uintptr_t><PyObject*>lock:
                left[at], right[at] = right[at], left[at]
