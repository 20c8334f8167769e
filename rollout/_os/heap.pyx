"""Finds objects by their class, among all that the garbage collector tracks."""

cimport cython
from cpython.object cimport Py_TYPE, PyTypeObject

import gc
import sys
import weakref

cdef extern from "Python.h":
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)
    bint PyObject_GC_IsTracked(object)
    void PyObject_GC_Track(void*)
    void PyObject_GC_UnTrack(void*)


def instances(*bases):
    """Those that `gc.freeze()` has not hidden."""
    return of_class(gc.get_objects(), bases)


@cython.final
cdef class Finder:
    """Finds frozen ones too. It looks at those only once per freeze, since they are many."""

    cdef tuple bases
    cdef list frozen  # weak references
    cdef object witness  # out of sight after the next freeze

    def __init__(self, *bases):
        self.bases, self.frozen, self.witness = bases, [], sys.modules

    def instances(self):
        cdef list objects = gc.get_objects()
        for each in objects:
            if each is self.witness:
                break
        else:
            self.frozen = list(map(weakref.ref, of_class(frozen_objects(objects), self.bases)))
            self.witness = []
        return of_class(objects, self.bases) + of_class([r() for r in self.frozen], self.bases)


cdef list of_class(list objects, tuple bases):
    """By exact type, since `isinstance` would wake lazy proxies."""
    return [
        each
        for each in objects
        for base in bases
        if PyType_IsSubtype(Py_TYPE(each), <PyTypeObject*>base)
    ]


cdef list frozen_objects(list others):
    """`others` are untracked meanwhile: frozen with the rest, their cycles would never be freed."""
    for each in others:
        PyObject_GC_UnTrack(<void*>each)
    try:
        gc.unfreeze()
        return gc.get_objects()
    finally:
        gc.freeze()
        for each in others:
            if not PyObject_GC_IsTracked(each):
                PyObject_GC_Track(<void*>each)
