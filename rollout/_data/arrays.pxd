# Contiguous numeric arrays, whose rows are copied as bytes: NumPy's own calls take much longer.

cimport numpy as cnp
from libc.string cimport memcpy

from rollout._codec.values cimport is_plain_array, new_array


cdef inline bint has_plain_rows(value) noexcept:
    return (
        is_plain_array(value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) > 0
        and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value)
    )


cdef inline bint have_like_rows(one, other) noexcept:
    """Whether both have plain rows, of one dtype and shape."""
    if not (has_plain_rows(one) and has_plain_rows(other)):
        return False
    cdef cnp.ndarray left = <cnp.ndarray>one, right = <cnp.ndarray>other
    return (
        cnp.PyArray_TYPE(left) == cnp.PyArray_TYPE(right)
        and cnp.PyArray_NDIM(left) == cnp.PyArray_NDIM(right)
        and cnp.PyArray_CompareLists(
            cnp.PyArray_DIMS(left) + 1, cnp.PyArray_DIMS(right) + 1, cnp.PyArray_NDIM(left) - 1
        )
    )


cdef inline cnp.ndarray new_rows_like(cnp.ndarray plain, Py_ssize_t rows):
    cdef cnp.npy_intp[64] shape
    memcpy(shape, cnp.PyArray_DIMS(plain), cnp.PyArray_NDIM(plain) * sizeof(cnp.npy_intp))
    shape[0] = rows
    return new_array(cnp.PyArray_NDIM(plain), shape, cnp.PyArray_TYPE(plain))


cdef inline cnp.ndarray converted(values, int type_number):
    """As a contiguous array of that type: itself, if it is one."""
    if has_plain_rows(values) and cnp.PyArray_TYPE(<cnp.ndarray>values) == type_number:
        if cnp.PyArray_ISALIGNED(<cnp.ndarray>values):
            return <cnp.ndarray>values
    return cnp.PyArray_FROMANY(
        values, type_number, 0, 0, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST
    )


cdef inline cnp.ndarray copy_of(cnp.ndarray array):
    if not has_plain_rows(array):
        return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
    cdef cnp.ndarray copy = new_rows_like(array, cnp.PyArray_DIM(array, 0))
    memcpy(cnp.PyArray_DATA(copy), cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    return copy
