cdef enum Kind:
    STEP, RESET, SET_STATE, LAUNCH, FAILURE


cdef list each(function, list values)
