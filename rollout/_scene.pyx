"""From one entity-gym `Observation` to a row, and the ids that its indices stand for."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

import numpy as np

from rollout import fit
from rollout.errors import Misfit

cnp.import_array()


@cython.final
cdef class Scene:
    cdef object schema
    cdef dict ids, spans  # by entity type; a span is (first index, count)
    #: The ids of the actors and actees of each action that the last observation offered.
    cdef readonly dict offers

    def __cinit__(self, schema):
        self.schema = schema

    def read(self, observation):
        cdef dict widths = self.schema.widths, entities = {}, visible = {}, actions = {}
        cdef Py_ssize_t count, total = 0
        features, shown = observation.features, observation.visible
        self.ids, self.spans, self.offers = dict(observation.ids), {}, {}
        for name in features:
            if name not in widths:
                raise Misfit(f"expected entity types among {list(widths)}, found {name!r}")
        for name, width in widths.items():
            ids, values = self.ids.get(name), features.get(name)
            if values is None:  # a type without features may be known by its ids alone
                values = () if width or ids is None else [()] * len(ids)
            try:
                entities[name] = floats(values, width)
                count = len(values)
                if ids is not None and len(ids) != count:
                    raise Misfit(f"expected an id for each of {count} entities, found {len(ids)}")
                visible[name] = flags(shown.get(name), (count,), "visibility")
            except Misfit as misfit:
                raise misfit.within(f"entities[{name!r}]")
            self.spans[name] = total, count
            total += count
        for name, kind in (<dict>self.schema.kinds).items():
            try:
                actions[name] = self.offer(name, kind, observation.actions.get(name), total)
            except Misfit as misfit:
                raise misfit.within(f"actions[{name!r}]")
        whole = np.asarray(observation.global_features if self.schema.global_width else (), "f")
        return {"global": whole, "entities": entities, "visible": visible, "actions": actions}

    cdef dict offer(self, name, kind, offer, Py_ssize_t total):
        actor_ids = actee_ids = actees = ()
        if offer is None:
            return {"actors": (), "actees": (), "mask": ()}
        if kind == "global":
            actors = indices([total])
        else:
            actor_ids, actors = self.find(offer.actor_ids, offer.actor_types)
        if not len(actors):
            mask = ()
        elif kind == "select":
            actee_ids, actees = self.find(offer.actee_ids, offer.actee_types)
            mask = flags(offer.mask, (len(actors), len(actees)), "a mask").ravel()
        else:
            mask = flags(offer.mask, (len(actors), len(self.schema.labels[name])), "a mask")
        self.offers[name] = actor_ids, actee_ids
        return {"actors": actors, "actees": actees, "mask": mask}

    cdef tuple find(self, ids, types):
        """The ids and indices of these entities, or of these types, or else of all with an id."""
        cdef list found = [], places = []
        cdef Py_ssize_t start, count, place
        if ids is not None:
            return ids, indices(self.look_up(ids)) if len(ids) else ()
        if types is None:
            types = [name for name in self.spans if name in self.ids]
        for name in types:
            if name not in self.spans:
                raise Misfit(f"expected entity types among {list(self.spans)}, found {name!r}")
            start, count = self.spans[name]
            if count and name not in self.ids:
                raise Misfit(f"expected ids for the entities of type {name!r}, found none")
            found.extend(self.ids.get(name, ()))
            for place in range(start, start + count):
                places.append(place)
        return found, indices(places)

    cdef list look_up(self, wanted):
        cdef dict index = {}  # None for an id that several entities have
        cdef list places = []
        for name, (start, _) in self.spans.items():
            for place, each in enumerate(self.ids.get(name, ()), start):
                index[each] = None if each in index else place
        for each in wanted:
            if index.get(each) is None:
                found = "several" if each in index else "none"
                raise Misfit(f"expected one entity with the id {each!r}, found {found}")
            places.append(index[each])
        return places


cdef floats(rows, cnp.npy_intp width):
    """Features as an array. NumPy takes several times as long over a few short rows."""
    if cnp.PyArray_Check(rows) or not len(rows):
        return rows
    cdef cnp.npy_intp shape[2]
    shape[:] = len(rows), width
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(2, shape, cnp.NPY_FLOAT32)
    cdef float* out = <float*>cnp.PyArray_DATA(array)
    cdef Py_ssize_t index, column
    try:
        for index in range(shape[0]):
            row = rows[index]
            if len(row) != width:
                raise TypeError
            for column in range(width):
                out[index * width + column] = row[column]
    except TypeError:
        raise Misfit(f"expected {width} numbers each, found {fit.describe(rows[index])}") from None
    return array


cdef cnp.ndarray indices(list places):
    cdef cnp.npy_intp index, count = len(places)
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INT64)
    for index in range(count):
        (<int64_t*>cnp.PyArray_DATA(array))[index] = places[index]
    return array


cdef cnp.ndarray flags(given, tuple shape, str what):
    """The `given` flags in this shape, which has one axis or two. All true if there are none."""
    cdef cnp.npy_intp sizes[2]
    cdef cnp.ndarray array
    if given is None:
        sizes[:] = shape[0], shape[len(shape) - 1]
        array = cnp.PyArray_SimpleNew(len(shape), sizes, cnp.NPY_BOOL)
        memset(cnp.PyArray_DATA(array), 1, cnp.PyArray_NBYTES(array))
        return array
    given = np.asarray(given, bool)
    # An axis of one may be missing or extra: a global action's mask, a column of visibilities.
    if given.shape != shape and given.squeeze().shape != tuple([n for n in shape if n != 1]):
        raise Misfit(f"expected {what} of shape {shape}, found {given.shape}")
    return given.reshape(shape)
