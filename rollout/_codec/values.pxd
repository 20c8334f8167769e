cimport numpy as cnp

from rollout._codec.buffer cimport Cursor, Writer


cdef int put_value(Writer out, object value, int depth=*) except -1
cdef int put_array_row(Writer out, cnp.ndarray batch, Py_ssize_t row) except -1
cdef bint is_plain_array(object value) noexcept
cdef bytes take_blob(Cursor* cursor)
cdef object take_value(Cursor* cursor, int depth)
cpdef object load(bytes blob)
cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, int type_number)
cdef object new_scalar(const char* source, cnp.dtype dtype)
