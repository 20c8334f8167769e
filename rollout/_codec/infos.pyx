"""Encoded infos that differ only in their numbers become columns, without a dict for each."""

cimport numpy as cnp
from libc.string cimport memcmp, memcpy

from rollout._codec.buffer cimport Cursor
from rollout._codec.values cimport load, take_blob

import numpy as np

from rollout._codec.values import dump

cnp.import_array()

cdef char false_tag = dump(False)[0], true_tag = dump(True)[0]
cdef set number_tags = {dump(each)[0] for each in (False, True, 0, 0.0, np.int8(0), np.empty(0))}


def alike_columns(list blobs not None):
    """An array by key, or None unless all infos have the same keys, types and shapes.

    A number or an array is encoded as a description, and then its bytes. So the first info shows
    where those lie in the others, which must equal it everywhere else.
    """
    cdef bytes first = blobs[0]
    cdef const char* start = first
    cdef Cursor cursor = Cursor(start + 1, start + len(first))  # past the dict's tag
    cdef Py_ssize_t begin
    for blob in blobs:
        if len(<bytes?>blob) != len(first):
            return None
    columns = {}
    while cursor.at < cursor.end:
        begin = cursor.at - start
        key = load(take_blob(&cursor))
        column = column_like(take_blob(&cursor), blobs, begin, cursor.at - start)
        if column is None:
            return None
        columns[key] = column
    return columns


cdef column_like(bytes encoded, list blobs, Py_ssize_t begin, Py_ssize_t end):
    """The column of the key and value that lie from `begin` to `end`."""
    if encoded[0] not in number_tags:
        return None
    value = load(encoded)
    if type(value) is np.bool_:  # Gymnasium batches these as objects
        return None
    cdef cnp.ndarray example = np.asarray(value)
    cdef Py_ssize_t row, width = cnp.PyArray_NBYTES(example), middle = end - width
    cdef bint is_flag = type(value) is bool  # which is nothing but its tag
    cdef cnp.ndarray column = np.empty((len(blobs), *(<object>example).shape), example.dtype)
    cdef char* out = cnp.PyArray_BYTES(column)
    cdef const char* first = <bytes>blobs[0]
    cdef const char* other
    for row in range(len(blobs)):
        other = <bytes>blobs[row]
        if memcmp(other + begin, first + begin, middle - begin):
            return None
        if not is_flag:
            memcpy(out + row * width, other + middle, width)
        elif other[middle] == true_tag or other[middle] == false_tag:
            out[row] = other[middle] == true_tag
        else:
            return None
    return column
