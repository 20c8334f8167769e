"""Commands are checked and encoded in full before any is published, so a bad one sends nothing."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject

from rollout._scheduler.state cimport EnvState, Group
from rollout._codec.buffer cimport Buffer, extend, put
from rollout._codec.layout cimport Layout
from rollout._data.frame_blocks cimport Block
from rollout._data.rows cimport RowFormat
from rollout._data.targets cimport Placement, Target, Targets
from rollout._protocol.record cimport ALIVE, DO_STEP, Command, Item, Offer, Verb, checksum_of
from rollout._shm cimport RECORD_OVERHEAD

from rollout.errors import Misfit, UsageError
from rollout._tree import leaves


cdef struct RoleActions:  # the objects are borrowed from the lists of one call
    PyObject* layout
    PyObject* batch
    PyObject* placement
    Py_ssize_t rows, sent


@cython.final
cdef class Outbox:
    def __cinit__(self):
        self.groups = []

    cdef list distinct(self, dict envs, list env_ids):
        """The states of `env_ids`, each once."""
        cdef EnvState env
        cdef list found = []
        self.stamp += 1
        for env_id in env_ids:
            env = envs.get(env_id)
            if env is None:
                raise UsageError(f"there is no env {env_id!r}; see pool.env_ids")
            if env.stamp != self.stamp:
                found.append(env)
            elif not env.hosted:
                raise UsageError(f"env {env_id} is listed twice")
            env.stamp = self.stamp
        return found

    cdef Group enlist(self, list envs):
        """Their commands come next. They are of one group, and the list is kept."""
        cdef Group own = (<EnvState>envs[0]).group, group = own
        if self.by_worker and (<Group>own.link.groups[0]).envs is not None:
            group = own.link.groups[0]
        if group is not own:
            group.guest = own
        if group.envs is None:
            group.envs = envs
            self.groups.append(group)
            group.draft.begin()
        else:
            group.envs += envs
        return group

    cdef int add_steps(
        self, list envs, list actions, list checked, list layouts, list formats, list names
    ) except -1:
        """A step for each env, with one action for each of its agents from its role's batch."""
        cdef Buffer buffer = Buffer()
        cdef RoleActions* roles = <RoleActions*>extend(buffer, len(layouts) * sizeof(RoleActions))
        cdef Py_ssize_t index, start, stop = 0, role = 0
        cdef Group group
        for role in range(len(layouts)):
            roles[role] = RoleActions(PyList_GET_ITEM(layouts, role), NULL, NULL, 0, 0)
            roles[role].placement = <PyObject*>(<RowFormat>formats[role]).placement
        for index in range(len(envs)):
            count_rows(<EnvState>PyList_GET_ITEM(envs, index), roles)
        try:
            for role in range(len(layouts)):
                if role == len(actions):  # it has appeared since the batch
                    actions.append(None)
                    checked.append(None)
                if not (checked and checked[role] and checked[role][1] == roles[role].rows):
                    actions[role] = conform(layouts[role], actions[role], roles[role].rows)
                roles[role].batch = PyList_GET_ITEM(actions, role)
            while stop < len(envs):
                start, stop = stop, end_of_group(envs, stop)
                group = self.enlist(envs[start:stop])
                for index in range(start, stop):
                    add_step(group, <EnvState>PyList_GET_ITEM(envs, index), roles, &role)
        except Misfit as misfit:
            raise misfit.within("actions" if names is None else f"actions[{names[role]!r}]")
        return 0

    cdef int add_command(self, EnvState env, Verb verb, arguments) except -1:
        cdef Group group = self.enlist([env])
        group.draft.add_command(verb, env.index, 0)
        group.draft.attach(arguments)
        return 0

    cdef int launch(self, list pending_steps) except -1:
        cdef Group group
        for group in self.groups:
            group.link.outgoing += group.draft.out.size + group.draft.items.size + RECORD_OVERHEAD
        # Growing a ring can fail or be interrupted, so it must not come between two launches.
        for group in self.groups:
            group.link.make_room()
        for group in self.groups:
            pending_steps.append(group.link.launch(group))
        # Only now: a worker that wakes may take our CPU.
        for group in self.groups:
            group.link.channel.wake()
        return 0

    cdef void discard(self) noexcept:
        for group in self.groups:
            (<Group>group).envs = (<Group>group).targets = (<Group>group).guest = None
            (<Group>group).link.outgoing = 0
        self.groups.clear()
        self.by_worker = False


cdef inline Py_ssize_t end_of_group(list envs, Py_ssize_t index) noexcept:
    cdef PyObject* group = <PyObject*>(<EnvState>PyList_GET_ITEM(envs, index)).group
    while index < len(envs) and <PyObject*>(<EnvState>PyList_GET_ITEM(envs, index)).group == group:
        index += 1
    return index


cdef inline void count_rows(EnvState env, RoleActions* roles) noexcept:
    cdef Py_ssize_t index
    for index in range(env.count):
        if env.items[index].flags & ALIVE:
            roles[env.items[index].role].rows += 1


cdef inline int add_step(Group group, EnvState env, RoleActions* roles, Py_ssize_t* at) except -1:
    """`at` tells the role whose action does not fit."""
    cdef Py_ssize_t index
    cdef Item* acting
    cdef RoleActions* role
    cdef Command* command
    for index in range(env.count):
        acting = &env.items[index]
        if acting.flags & ALIVE:
            at[0], role = acting.role, &roles[acting.role]
            command = group.draft.add_command(
                DO_STEP, env.index, acting.agent + acting.env - env.env_id
            )
            (<Layout>role.layout).pack_rows(<object>role.batch, role.sent, 1, group.draft.out)
            if role.placement != <PyObject*>None:
                offer(group, command, <Placement>role.placement, acting, role.rows - role.sent)
            role.sent += 1
    return 0


cdef int offer(
    Group group, Command* command, Placement placement, Item* acting, Py_ssize_t rows_left
) except -1:
    """Tell a command where to put the frames that it leads to."""
    cdef int role = group.link.own_role(acting.role)
    if group.targets is None:
        group.targets = Targets()
    if role < 0 or not placement.assign(acting, rows_left, group.targets):
        return 0
    cdef Target* target = group.targets.numbered(group.targets.count)
    cdef Block block = <Block>target.block
    cdef Offer row
    row.file, row.capacity, row.row = block.file.address, block.capacity, target.row
    row.number = group.targets.count
    row.checksum = checksum_of(&row)
    command.role, command.offer_at = role, group.draft.out.size
    return put(group.draft.out, &row, sizeof(Offer))


cdef conform(Layout layout, batch, Py_ssize_t rows):
    if rows:
        if batch is None:
            raise Misfit(f"expected {rows} rows, found none")
        return layout.conform(batch, rows)
    if any([not hasattr(leaf, "__len__") or len(leaf) for leaf in leaves(batch)]):
        raise UsageError("no rows are waiting for these actions: call recv() before each send()")
