"""Values that describe themselves: infos, probes, agent ids, messages and opaque leaves.

A value is its size, a tag and a body. Numbers, text, arrays and plain containers need no pickle.
No value depends on an earlier one, so ever-new keys and names cost no memory.
"""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcmp, memcpy

from rollout._codec.buffer cimport (
    Buffer,
    Cursor,
    Writer,
    corrupt,
    extend,
    put,
    put_count,
    take,
    take_count,
)

from rollout._codec import codecs
from rollout.errors import Misfit

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    enum: NPY_HALF
    bint is_numpy_scalar "PyArray_CheckScalar"(object)
    cnp.dtype scalar_dtype "PyArray_DescrFromScalar"(object)
    void scalar_bytes "PyArray_ScalarAsCtype"(object, void*)
    object make_scalar "PyArray_Scalar"(void*, cnp.dtype, void*)


cdef enum Tag:
    NONE, FALSE, TRUE, INT, FLOAT, STR, BYTES, SCALAR, ARRAY, DICT, LIST, TUPLE, CODED


cdef enum:
    MAX_DEPTH = 6  # deeper containers are pickled, which also copes with cycles
    MAX_RANK = 32
    KNOWN_KEYS = 256

cdef list known_keys = [""] * KNOWN_KEYS


cdef inline bint is_number(int type_number) noexcept:
    return type_number <= cnp.NPY_CLONGDOUBLE or type_number == NPY_HALF


cdef inline int put_tagged(Writer out, Tag tag, const void* body, size_t size) except -1:
    extend(out, 1)[0] = tag
    return put(out, body, size)


cdef int put_value(Writer out, object value, int depth=0) except -1:
    cdef size_t start = out.size
    put_count(out, 0)
    if not put_plain(out, value, depth):
        coded = <bytes>codecs.encode(value)
        put_tagged(out, CODED, <const char*>coded, len(coded))
    return fill_in_size(out, start)


cdef inline int fill_in_size(Writer out, size_t start) noexcept:
    cdef uint32_t size = out.size - start - 4
    memcpy(out.data + start, &size, 4)
    return 0


cdef bint put_plain(Writer out, object value, int depth) except -1:
    """Write a value of a built-in kind. False, with nothing written, for any other."""
    cdef int64_t whole
    cdef double real
    cdef int overflow
    cdef Py_ssize_t size
    cdef const char* text
    cdef cnp.dtype dtype
    kind = type(value)
    if kind is str:
        try:
            text = PyUnicode_AsUTF8AndSize(value, &size)
        except UnicodeEncodeError:  # a lone surrogate
            return False
        put_tagged(out, STR, text, size)
    elif kind is float:
        real = value
        put_tagged(out, FLOAT, &real, 8)
    elif kind is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        put_tagged(out, INT, &whole, 8)
    elif kind is bool or value is None:
        put_tagged(out, NONE if value is None else TRUE if value else FALSE, NULL, 0)
    elif kind is bytes:
        put_tagged(out, BYTES, <const char*>value, len(<bytes>value))
    elif is_plain_array(value):
        array = <cnp.ndarray>cnp.PyArray_GETCONTIGUOUS(value)
        put_array(out, array, 0, 0, cnp.PyArray_NBYTES(array))
    elif kind is dict and depth < MAX_DEPTH:
        put_tagged(out, DICT, NULL, 0)
        for key, item in (<dict>value).items():
            try:
                put_value(out, key, depth + 1)
                put_value(out, item, depth + 1)
            except Misfit as misfit:
                raise misfit.within(f"[{key!r}]")
    elif (kind is list or kind is tuple) and depth < MAX_DEPTH:
        put_tagged(out, LIST if kind is list else TUPLE, NULL, 0)
        for item in value:
            put_value(out, item, depth + 1)
    elif is_numpy_scalar(value) and not cnp.PyArray_Check(value):
        dtype = scalar_dtype(value)
        if not is_number(dtype.type_num):
            return False
        put_tagged(out, SCALAR, NULL, 0)
        put_count(out, dtype.type_num)
        scalar_bytes(value, extend(out, dtype.itemsize))
    else:
        return False
    return True


cdef bint is_plain_array(object value) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and is_number(cnp.PyArray_TYPE(<cnp.ndarray>value))
        and not cnp.PyArray_ISBYTESWAPPED(<cnp.ndarray>value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) <= MAX_RANK
    )


cdef int put_array(
    Writer out, cnp.ndarray array, int skipped_axes, size_t start, size_t size
) except -1:
    cdef int ndim = cnp.PyArray_NDIM(array) - skipped_axes
    put_tagged(out, ARRAY, NULL, 0)
    put_count(out, cnp.PyArray_TYPE(array))
    put_count(out, ndim)
    put(out, cnp.PyArray_DIMS(array) + skipped_axes, ndim * sizeof(cnp.npy_intp))
    return put(out, cnp.PyArray_BYTES(array) + start, size)


cdef int put_array_row(Writer out, cnp.ndarray batch, Py_ssize_t row) except -1:
    """`put_value(batch[row])` for a plain, contiguous array, without making the view."""
    cdef size_t start = out.size, size = cnp.PyArray_ITEMSIZE(batch)
    cdef int axis
    for axis in range(1, cnp.PyArray_NDIM(batch)):
        size *= cnp.PyArray_DIM(batch, axis)
    put_count(out, 0)
    if cnp.PyArray_NDIM(batch) == 1:
        put_tagged(out, SCALAR, NULL, 0)
        put_count(out, cnp.PyArray_TYPE(batch))
        put(out, cnp.PyArray_BYTES(batch) + row * size, size)
    else:
        put_array(out, batch, 1, row * size, size)
    return fill_in_size(out, start)


cdef Cursor take_body(Cursor* cursor) except *:
    cdef Py_ssize_t size = take_count(cursor)
    cdef const char* start = take(cursor, size)
    return Cursor(start, start + size)


cdef bytes take_blob(Cursor* cursor):
    """A private copy of the next value, for `load`."""
    cdef Cursor body = take_body(cursor)
    return body.at[:body.end - body.at]


cdef object take_value(Cursor* cursor, int depth):
    return decode(take_body(cursor), depth)


cdef object decode(Cursor body, int depth):
    cdef int64_t whole
    cdef double real
    cdef cnp.dtype dtype
    cdef char tag = take(&body, 1)[0]
    if tag == FLOAT:
        memcpy(&real, take(&body, 8), 8)
        return real
    if tag == INT:
        memcpy(&whole, take(&body, 8), 8)
        return whole
    if tag == STR:
        try:
            return body.at[:body.end - body.at].decode("utf-8")
        except UnicodeDecodeError:
            corrupt("text is not UTF-8")
    if tag == NONE or tag == FALSE or tag == TRUE:
        return None if tag == NONE else tag == TRUE
    if tag == BYTES:
        return body.at[:body.end - body.at]
    if tag == SCALAR:
        dtype = take_dtype(&body)
        return new_scalar(take(&body, dtype.itemsize), dtype)
    if tag == ARRAY:
        return take_array(&body)
    if tag == CODED:
        return codecs.decode(body.at[:body.end - body.at])
    if depth >= MAX_DEPTH or not DICT <= tag <= TUPLE:
        corrupt("a value has no known type")
    if tag == DICT:
        return take_dict(&body, depth + 1)
    items = []
    while body.at < body.end:
        items.append(take_value(&body, depth + 1))
    return items if tag == LIST else tuple(items)


cdef object decode_key(Cursor body, int depth):
    """Each row's info has the same few keys, so a recent one is not built and hashed again."""
    cdef Py_ssize_t known_size, size = body.end - body.at - 1
    if not 0 < size <= 64 or body.at[0] != STR:
        return decode(body, depth)
    cdef size_t place = <size_t>(31 * size + 7 * body.at[1] + body.at[size]) % KNOWN_KEYS
    key = known_keys[place]
    cdef const char* text = PyUnicode_AsUTF8AndSize(key, &known_size)
    if known_size != size or memcmp(text, body.at + 1, size):
        key = known_keys[place] = decode(body, depth)
    return key


cdef dict take_dict(Cursor* body, int depth):
    items = {}
    while body.at < body.end:
        key = decode_key(take_body(body), depth)
        item = take_value(body, depth)
        try:
            items[key] = item
        except TypeError:
            corrupt("a key cannot be hashed")
    return items


cdef cnp.dtype take_dtype(Cursor* body):
    cdef Py_ssize_t type_number = take_count(body)
    if type_number > NPY_HALF or not is_number(type_number):
        corrupt("an array has no numeric type")
    return cnp.PyArray_DescrFromType(type_number)


cdef cnp.ndarray take_array(Cursor* body):
    cdef cnp.npy_intp shape[MAX_RANK]
    cdef cnp.dtype dtype = take_dtype(body)
    cdef Py_ssize_t axis, ndim = take_count(body)
    cdef double size = dtype.itemsize, extent = 1  # floats cannot overflow
    if not 0 <= ndim <= MAX_RANK:
        corrupt("an array has too many axes")
    memcpy(shape, take(body, ndim * sizeof(cnp.npy_intp)), ndim * sizeof(cnp.npy_intp))
    for axis in range(ndim):
        size *= shape[axis]
        extent *= max(shape[axis], 1) if shape[axis] >= 0 else 1e18
    if size != body.end - body.at or extent > 1e15:
        corrupt("an array's shape does not match its size")
    cdef cnp.ndarray array = new_array(ndim, shape, dtype.type_num)
    memcpy(cnp.PyArray_DATA(array), body.at, body.end - body.at)
    return array


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, int type_number):
    return <cnp.ndarray>cnp.PyArray_SimpleNew(ndim, shape, type_number)


cdef object new_scalar(const char* source, cnp.dtype dtype):
    cdef long double aligned[2]
    memcpy(aligned, source, dtype.itemsize)
    return make_scalar(aligned, dtype, NULL)


cdef inline Cursor over(bytes blob) noexcept:
    return Cursor(<const char*>blob, <const char*>blob + len(blob))


def dump(value):
    cdef Buffer out = Buffer()
    put_value(out, value)
    return out.data[4:out.size]


cpdef object load(bytes blob):
    return decode(over(blob), 0)


def load_dicts(list blobs not None):
    """The dict in each blob; an empty blob stands for an empty dict."""
    return [load(blob) if blob else {} for blob in blobs]


def pick(list blobs not None, str key not None, default):
    """One key's value in each dict, without building the others."""
    cdef Cursor body, name, item
    cdef bytes blob, wanted = dump(key)
    cdef Py_ssize_t size = len(wanted)
    values = []
    for blob in blobs:
        body = over(blob)
        value = default
        if blob and take(&body, 1)[0] != DICT:
            corrupt("an info is no dict")
        while body.at < body.end:
            name = take_body(&body)
            item = take_body(&body)
            if name.end - name.at == size and not memcmp(name.at, <char*>wanted, size):
                value = decode(item, 1)
                break
        values.append(value)
    return values


def place_of(marker, list values not None):
    """Where that very object first is, or -1. `list.index` would compare arrays with it."""
    cdef Py_ssize_t index
    for index in range(len(values)):
        if values[index] is marker:
            return index
    return -1
