cimport numpy as cnp


cdef cnp.ndarray new_column(int ndim, cnp.npy_intp* shape, int type_number, size_t size)
