"""Commands are checked and encoded in full before any is published, so a bad one sends nothing."""

cimport cython

from rollout._books cimport Book, Group
from rollout._bytes cimport Buffer, extend
from rollout._layout cimport Layout
from rollout._record cimport ALIVE, DO_STEP, Draft, Item
from rollout._shm cimport RECORD_OVERHEAD

from rollout.errors import Misfit, UsageError
from rollout.tree import leaves


@cython.final
cdef class Outbox:
    def __cinit__(self):
        self.groups = []

    cdef list distinct(self, dict books, list env_ids):
        """The books of `env_ids`, each once."""
        cdef Book book
        cdef list found = []
        self.stamp += 1
        for env_id in env_ids:
            book = books.get(env_id)
            if book is None:
                raise UsageError(f"there is no env {env_id!r}; see pool.env_ids")
            if book.stamp != self.stamp:
                found.append(book)
            elif not book.hosted:
                raise UsageError(f"env {env_id} is listed twice")
            book.stamp = self.stamp
        return found

    cdef Draft draft_for(self, Book book):
        cdef Group group = book.group
        if group.books is None:
            group.books = []
            self.groups.append(group)
            group.draft.begin()
        group.books.append(book)
        return group.draft

    cdef int add_steps(self, list books, list actions, list layouts, list names) except -1:
        """A step for each book, with one action for each of its agents from its role's batch."""
        cdef Buffer counts = Buffer()
        cdef Py_ssize_t* rows = <Py_ssize_t*>extend(counts, len(layouts) * sizeof(Py_ssize_t))
        cdef Py_ssize_t index, role = 0
        cdef Book book
        cdef Draft draft
        cdef Item* waiting
        cdef Item* command
        for role in range(len(layouts)):
            rows[role] = 0
        for book in books:
            for index in range(book.count):
                if book.items[index].flags & ALIVE:
                    rows[book.items[index].role] += 1
        try:
            for role in range(len(layouts)):
                actions[role] = conform(layouts[role], actions[role], rows[role])
                rows[role] = 0
            for book in books:
                draft = self.draft_for(book)
                for index in range(book.count):
                    waiting = &book.items[index]
                    if waiting.flags & ALIVE:
                        role = waiting.role
                        command = draft.add()
                        command.flags = DO_STEP
                        command.env = book.index
                        command.agent = waiting.agent + waiting.env - book.env_id
                        command.data_at = draft.out.size
                        (<Layout>layouts[role]).pack_rows(actions[role], rows[role], 1, draft.out)
                        rows[role] += 1
        except Misfit as misfit:
            raise misfit.within("actions" if names is None else f"actions[{names[role]!r}]")
        return 0

    cdef int add_command(self, Book book, int command, arguments) except -1:
        cdef Draft draft = self.draft_for(book)
        cdef Item* item = draft.add()
        item.flags = command
        item.env = book.index
        item.data_at = draft.attach(arguments)
        return 0

    cdef int launch(self, list flights) except -1:
        cdef Group group
        for group in self.groups:
            group.lane.outgoing += group.draft.out.size + group.draft.items.size + RECORD_OVERHEAD
        # Growing a ring can fail or be interrupted, so it must not come between two launches.
        for group in self.groups:
            group.lane.make_room()
        for group in self.groups:
            flights.append(group.lane.launch(group))
        # Only now: a worker that wakes may take our CPU.
        for group in self.groups:
            group.lane.channel.wake()
        return 0

    cdef void discard(self) noexcept:
        for group in self.groups:
            (<Group>group).books = None
            (<Group>group).lane.outgoing = 0
        self.groups.clear()


cdef conform(Layout layout, batch, Py_ssize_t rows):
    if rows:
        if batch is None:
            raise Misfit(f"expected {rows} rows, found none")
        return layout.conform(batch, rows)
    if any([not hasattr(leaf, "__len__") or len(leaf) for leaf in leaves(batch)]):
        raise UsageError("no rows are waiting for these actions: call recv() before each send()")
