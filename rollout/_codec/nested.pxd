from rollout._codec.layout cimport Layout


cdef class Fields(Layout):
    cdef tuple keys, parts  # sorted, since spaces that agree may list their keys in other orders
    cdef tuple declared  # the index of each key, in the space's order
    cdef bint as_tuple
    cdef bint lenient  # a dict may have more keys, which stay behind

    cdef Fields with_parts(self, list parts)
    cdef list split(self, value)
    cdef combine(self, list values)
