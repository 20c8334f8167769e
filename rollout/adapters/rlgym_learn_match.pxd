cdef enum Kind:
    STEP, RESET, SET_STATE, LAUNCH, FAILURE


cdef enum End:
    TERMINATED = 1
    TRUNCATED = 2


cdef list each(function, list values)
