cimport numpy as cnp

from rollout._collect.store cimport Store


cdef cnp.ndarray order_of(Store store)
