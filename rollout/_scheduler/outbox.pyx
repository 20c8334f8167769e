"""Commands are checked and encoded in full before any is published, so a bad one sends nothing."""

cimport cython

from rollout._scheduler.state cimport EnvState, Group
from rollout._codec.buffer cimport Buffer, extend, put
from rollout._codec.layout cimport Layout
from rollout._data.frame_blocks cimport Block
from rollout._data.rows cimport RowFormat
from rollout._data.targets cimport Target, Targets
from rollout._protocol.record cimport ALIVE, DO_STEP, Draft, Item, Offer, checksum_of
from rollout._shm cimport RECORD_OVERHEAD

from rollout.errors import Misfit, UsageError
from rollout._tree import leaves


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

    cdef Draft draft_for(self, EnvState env):
        cdef Group group = env.group
        if group.envs is None:
            group.envs = []
            self.groups.append(group)
            group.draft.begin()
        group.envs.append(env)
        return group.draft

    cdef int add_steps(
        self, list envs, list actions, list checked, list layouts, list formats, list names
    ) except -1:
        """A step for each env, with one action for each of its agents from its role's batch."""
        cdef Buffer counts = Buffer()
        cdef Py_ssize_t* rows = <Py_ssize_t*>extend(counts, 2 * len(layouts) * sizeof(Py_ssize_t))
        cdef Py_ssize_t* sent = rows + len(layouts)
        cdef Py_ssize_t index, role = 0
        cdef EnvState env
        cdef Draft draft
        cdef Item* waiting
        cdef Item* command
        for role in range(len(layouts)):
            rows[role] = sent[role] = 0
        for env in envs:
            for index in range(env.count):
                if env.items[index].flags & ALIVE:
                    rows[env.items[index].role] += 1
        try:
            for role in range(len(layouts)):
                if role == len(actions):  # it has appeared since the batch
                    actions.append(None)
                    checked.append(None)
                if not (checked and checked[role] and checked[role][1] == rows[role]):
                    actions[role] = conform(layouts[role], actions[role], rows[role])
            for env in envs:
                draft = self.draft_for(env)
                for index in range(env.count):
                    waiting = &env.items[index]
                    if waiting.flags & ALIVE:
                        role = waiting.role
                        command = draft.add()
                        command.flags = DO_STEP
                        command.env = env.index
                        command.agent = waiting.agent + waiting.env - env.env_id
                        command.data_at = draft.out.size
                        (<Layout>layouts[role]).pack_rows(actions[role], sent[role], 1, draft.out)
                        if (<RowFormat>formats[role]).placement is not None:
                            offer(env.group, formats[role], waiting, rows[role] - sent[role])
                        sent[role] += 1
        except Misfit as misfit:
            raise misfit.within("actions" if names is None else f"actions[{names[role]!r}]")
        return 0

    cdef int add_command(self, EnvState env, int command, arguments) except -1:
        cdef Draft draft = self.draft_for(env)
        cdef Item* item = draft.add()
        item.flags = command
        item.env = env.index
        item.data_at = draft.attach(arguments)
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
            (<Group>group).envs = (<Group>group).targets = None
            (<Group>group).link.outgoing = 0
        self.groups.clear()


cdef int offer(Group group, RowFormat format, Item* waiting, Py_ssize_t rows_left) except -1:
    """Tell the latest command where to put the frames that it leads to."""
    cdef Item* command = group.draft.item(group.draft.count - 1)
    cdef int role = group.link.own_role(waiting.role)
    if group.targets is None:
        group.targets = Targets()
    if role < 0 or not format.placement.assign(waiting, rows_left, group.targets):
        return 0
    cdef Target* target = group.targets.numbered(group.targets.count)
    cdef Block block = <Block>target.block
    cdef Offer row
    row.file, row.capacity, row.row = block.file.address, block.capacity, target.row
    row.number = group.targets.count
    row.checksum = checksum_of(&row)
    command.role, command.target = role, group.draft.out.size
    return put(group.draft.out, &row, sizeof(Offer))


cdef conform(Layout layout, batch, Py_ssize_t rows):
    if rows:
        if batch is None:
            raise Misfit(f"expected {rows} rows, found none")
        return layout.conform(batch, rows)
    if any([not hasattr(leaf, "__len__") or len(leaf) for leaf in leaves(batch)]):
        raise UsageError("no rows are waiting for these actions: call recv() before each send()")
