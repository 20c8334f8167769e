"""From one entity-gym `Observation` to a row, and from the answer to that row to its actions."""

cimport cython
cimport numpy as cnp
from libc.math cimport isinf
from libc.stdint cimport int64_t
from libc.string cimport memset

import numpy as np

from rollout._codec import fit
from rollout.drivers import entity_rows
from rollout.errors import Misfit

cnp.import_array()


@cython.final
@cython.internal
cdef class Leaf:
    """One array of a row. It is used again while its length stays, as rows are copied at once."""

    cdef dict parent  # of the row, which holds the array under `key`
    cdef object key
    cdef cnp.ndarray array
    cdef int type_number, ndim
    cdef Py_ssize_t width

    def __cinit__(self, int type_number, tuple item_shape=()):
        self.type_number, self.ndim = type_number, 1 + len(item_shape)
        self.width = item_shape[0] if item_shape else 1

    cdef int put(self, array) except -1:
        self.parent[self.key] = array
        return 0

    cdef void* put_empty(self, cnp.npy_intp count) except NULL:
        """Put an array of `count` items in the row, for the caller to fill."""
        cdef cnp.npy_intp shape[2]
        if self.array is None or cnp.PyArray_DIM(self.array, 0) != count:
            shape[:] = count, self.width
            self.array = cnp.PyArray_SimpleNew(self.ndim, shape, self.type_number)
        self.put(self.array)
        return cnp.PyArray_DATA(self.array)

    cdef int put_rows(self, rows) except -1:
        """NumPy takes several times as long over a few short rows."""
        if cnp.PyArray_Check(rows):
            return self.put(rows)
        cdef Py_ssize_t index, count = len(rows)
        cdef float* out = <float*>self.put_empty(count)
        for index in range(count):
            put_floats(rows[index], self.width, out + index * self.width)
        return 0

    cdef int put_indices(self, list places) except -1:
        cdef Py_ssize_t index
        cdef int64_t* out = <int64_t*>self.put_empty(len(places))
        for index in range(len(places)):
            out[index] = places[index]
        return 0

    cdef int put_true(self, Py_ssize_t count) except -1:
        memset(self.put_empty(count), 1, count * self.width)
        return 0


cdef dict bound(dict parent):
    """Tell each `Leaf` in these nested dicts where it is."""
    for key, part in parent.items():
        if isinstance(part, Leaf):
            (<Leaf>part).parent, (<Leaf>part).key = parent, key
        else:
            bound(part)
    return parent


cdef int put_floats(numbers, Py_ssize_t width, float* out) except -1:
    cdef Py_ssize_t index
    cdef double number
    try:
        if len(numbers) != width:
            raise TypeError
        for index in range(width):
            number = numbers[index]
            out[index] = number
            if isinf(out[index]) and not isinf(number):
                raise Misfit(f"found {number}, which float32 cannot hold")
    except TypeError:
        raise Misfit(f"expected {width} numbers, found {fit.describe(numbers)}") from None
    return 0


cdef flags(given, tuple shape, str what):
    given = np.asarray(given, bool)
    # An axis of one may be missing or extra: a global action's mask, a column of visibilities.
    if given.shape != shape and given.squeeze().shape != tuple([n for n in shape if n != 1]):
        raise Misfit(f"expected {what} of shape {shape}, found {given.shape}")
    return given.reshape(shape)


@cython.final
@cython.internal
cdef class Entities:
    """Those of one type. They have the indices from `start` on."""

    cdef object ids
    cdef Py_ssize_t start, count
    cdef Leaf features, visible

    def __cinit__(self, Py_ssize_t width):
        self.features, self.visible = Leaf(cnp.NPY_FLOAT32, (width,)), Leaf(cnp.NPY_BOOL)

    cdef int read(self, values, ids) except -1:
        if values is None:  # a type without features may be known by its ids alone
            values = () if self.features.width or ids is None else [()] * len(ids)
        self.ids, self.count = ids, len(values)
        if ids is not None and len(ids) != self.count:
            raise Misfit(f"expected an id for each of {self.count} entities, found {len(ids)}")
        return self.features.put_rows(values)


@cython.final
@cython.internal
cdef class Offer:
    """One action, and the ids that its indices stand for. Unless it is offered, those are None."""

    cdef object name, labels, make, actor_ids, actee_ids
    cdef bint selects, is_global
    cdef Leaf actors, actees, mask

    def __cinit__(self, name, schema, makers):
        kind = schema.kinds[name]
        self.name, self.labels, self.make = name, schema.labels.get(name), makers[kind]
        self.selects, self.is_global = kind == entity_rows.SELECT, kind == entity_rows.GLOBAL
        self.actors, self.actees = Leaf(cnp.NPY_INT64), Leaf(cnp.NPY_INT64)
        self.mask = Leaf(cnp.NPY_BOOL, schema.mask_shape(name))

    cdef int put(self, list actors, list actees, mask) except -1:
        cdef Py_ssize_t count = len(actors)
        cdef Py_ssize_t width = len(actees) if self.selects else self.mask.width
        if mask is not None and count:
            mask = flags(mask, (count, width), "a mask")
            self.mask.put(mask.ravel() if self.selects else mask)
        else:
            self.mask.put_true(count * width if self.selects else count)
        self.actors.put_indices(actors)
        return self.actees.put_indices(actees)

    cdef answer(self, choices):
        """The action as the env takes it, or None if it was not offered."""
        if self.is_global:
            return None if self.actor_ids is None else self.make(int(choices), self.labels[choices])
        cdef Py_ssize_t count = 0 if self.actor_ids is None else len(self.actor_ids)
        if len(choices) != count:
            raise Misfit(f"expected a choice for each of {count} actors, found {len(choices)}")
        if self.actor_ids is None:
            return None
        if not self.selects:
            return self.make(self.actor_ids, choices, self.labels)
        places = choices.tolist()
        if places and max(places) >= len(self.actee_ids):
            raise Misfit(
                f"expected an index into {len(self.actee_ids)} actees, found {max(places)}"
            )
        return self.make(self.actor_ids, [self.actee_ids[place] for place in places])


@cython.final
cdef class EntityPacker:
    """`makers` has entity-gym's class of action for each kind."""

    #: The masks and visibilities that the last observation gave itself.
    cdef readonly list given
    cdef dict types, row
    cdef list offers
    cdef Leaf global_features
    cdef Py_ssize_t global_width, total

    def __cinit__(self, schema, makers):
        cdef Entities each
        cdef Offer offer
        self.types = {name: Entities(width) for name, width in schema.widths.items()}
        self.offers = [Offer(name, schema, makers) for name in schema.kinds]
        self.global_features, self.global_width = Leaf(cnp.NPY_FLOAT32), schema.global_width
        features = {name: each.features for name, each in self.types.items()}
        visible = {name: each.visible for name, each in self.types.items()}
        offers = {offer.name: (offer.actors, offer.actees, offer.mask) for offer in self.offers}
        self.row = bound(entity_rows.row(self.global_features, features, visible, offers))

    def read(self, observation):
        """The row, which is good until the next call."""
        cdef Offer offer
        self.given = []
        self.read_global(observation.global_features if self.global_width else ())
        self.read_entities(
            as_dict(observation.features), as_dict(observation.ids), as_dict(observation.visible)
        )
        offered = as_dict(observation.actions)
        for offer in self.offers:
            try:
                self.read_offer(offer, offered.get(offer.name))
            except Misfit as misfit:
                raise misfit.within(f"actions[{offer.name!r}]")
        return self.row

    def answer(self, dict choices not None):
        """Actions as the env takes them: by entity id, and only those that it offered."""
        cdef Offer offer
        actions = {}
        for offer in self.offers:
            try:
                action = offer.answer(choices[offer.name])
            except Misfit as misfit:
                raise misfit.within(f"actions[{offer.name!r}]")
            if action is not None:
                actions[offer.name] = action
        return actions

    cdef int read_global(self, numbers) except -1:
        if cnp.PyArray_Check(numbers):
            return self.global_features.put(numbers)
        cdef float* out = <float*>self.global_features.put_empty(self.global_width)
        try:
            return put_floats(numbers, self.global_width, out)
        except Misfit as misfit:
            raise misfit.within("global_features")

    cdef int read_entities(self, dict features, dict ids, dict visible) except -1:
        cdef Entities each
        for name in features:
            self.of_type(name)
        self.total = 0
        for name, each in self.types.items():
            try:
                each.read(features.get(name), ids.get(name))
                shown = visible.get(name)
                if shown is None:
                    each.visible.put_true(each.count)
                else:
                    each.visible.put(flags(shown, (each.count,), "visibility"))
                    self.given.append(("visible", name))
            except Misfit as misfit:
                raise misfit.within(f"entities[{name!r}]")
            each.start = self.total
            self.total += each.count
        return 0

    cdef int read_offer(self, Offer offer, given) except -1:
        cdef list actors = [], actees = []
        offer.actor_ids, offer.actee_ids, mask = None, (), None
        if given is not None:
            if offer.is_global:
                offer.actor_ids, actors = (), [self.total]
            else:
                offer.actor_ids = self.find(given.actor_ids, given.actor_types, actors)
            if offer.selects and actors:
                offer.actee_ids = self.find(given.actee_ids, given.actee_types, actees)
            mask = given.mask
            if mask is not None:
                self.given.append(("mask", offer.name))
        return offer.put(actors, actees, mask)

    cdef find(self, ids, types, list places):
        """The ids of these entities, or of these types, or else of all. Adds their indices."""
        cdef Entities each
        cdef Py_ssize_t place
        if ids is not None:
            if len(ids):
                self.look_up(ids, places)
            return ids
        if types is None:
            types = [name for name, each in self.types.items() if each.ids is not None]
        cdef list found = []
        for name in types:
            each = self.of_type(name)
            if each.ids is not None:
                found.extend(each.ids)
            elif each.count:
                raise Misfit(f"expected ids for the entities of type {name!r}, found none")
            for place in range(each.start, each.start + each.count):
                places.append(place)
        return found

    cdef int look_up(self, wanted, list places) except -1:
        cdef dict index = {}  # None for an id that several entities have
        cdef Entities each
        for each in self.types.values():
            for place, name in enumerate(() if each.ids is None else each.ids, each.start):
                index[name] = None if name in index else place
        for name in wanted:
            if index.get(name) is None:
                found = "several" if name in index else "none"
                raise Misfit(f"expected one entity with the id {name!r}, found {found}")
            places.append(index[name])
        return 0

    cdef Entities of_type(self, name):
        entities = self.types.get(name)
        if entities is None:
            raise Misfit(f"expected entity types among {list(self.types)}, found {name!r}")
        return <Entities>entities


cdef inline dict as_dict(mapping):
    return <dict>mapping if type(mapping) is dict else dict(mapping)
