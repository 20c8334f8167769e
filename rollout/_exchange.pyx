"""The parent's books: which envs are in flight, what has landed, and what makes the next batch.

The interpreter acts on Ctrl-C after a call, but not after an assignment. So the steps that commit
a `recv` or `send` are assignments (`delivered = ...`, `exchange[env_ids] = actions`): an
interrupt comes either before them, with nothing done, or after the pool's method has returned.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t

from rollout._books cimport Book, Flight, Lane, State, new_flight
from rollout._delivery cimport Delivery, new_delivery
from rollout._outbox cimport Outbox
from rollout._pace cimport Pace
from rollout._record cimport ALIVE, DO_RESET, DO_SET_STATE, PARKED, RESET, Record
from rollout._shm cimport Doorbell
from rollout._sys cimport now_ns, poll_again

from collections.abc import Mapping

from rollout import fit
from rollout.errors import CorruptRecord, UsageError

cdef enum:
    CHECK_NS = 50_000_000  # how often a busy caller looks after its workers

STATES = ("not reset yet", "in flight", "waiting", "finished", "removed")


@cython.final
cdef class Exchange:
    cdef readonly Doorbell doorbell
    cdef readonly Pace pace
    cdef readonly list lanes
    cdef readonly dict books  # by env id, in order
    cdef readonly list observations, actions  # layouts, by role
    cdef public list roles  # their names; None without roles
    cdef public int64_t horizon  # envs whose clock has reached it are kept out of batches
    cdef public list parked  # books that wait to move to another worker
    cdef public bint attention  # something needs the selector loop's Python side
    cdef public object refusal  # the error that every call raises from now on
    cdef public bint unstarted  # some envs were never reset
    cdef list flights  # in the order they were sent
    cdef list last  # the books of the last batch
    cdef Outbox outbox
    cdef int32_t seats
    cdef bint lock_step
    cdef int64_t next_check, rest_until
    cdef unsigned long thread
    cdef int depth

    def __cinit__(self):
        self.doorbell = Doorbell()
        self.pace = Pace()
        self.outbox = Outbox()
        self.lanes, self.flights, self.parked, self.last = [], [], [], []
        self.observations, self.actions = [], []
        self.books = {}
        self.horizon = INT64_MAX

    @property
    def busy(self):
        """Set around each of the pool's methods. It refuses a second thread, and a failed pool."""
        return self.depth > 0

    @busy.setter
    def busy(self, bint entering):
        if entering:
            self.check_thread()
            if self.refusal is not None:
                raise self.refusal.with_traceback(None)
            self.thread = PyThread_get_thread_ident()
        self.depth += 1 if entering else -1

    cpdef check_thread(self):
        if self.depth and self.thread != PyThread_get_thread_ident():
            raise UsageError("the pool is in use by another thread")

    # Gathering

    cpdef poll(self):
        """Land the results that workers have published."""
        cdef Lane lane
        cdef uint64_t published
        self.doorbell.mark()
        for lane in self.lanes:
            if lane.deaf:
                continue
            published = lane.channel.results.available()
            # A worker replies before it publishes the results that the reply explains.
            if lane.channel.replies.available():
                self.attention = True
            elif published and not lane.halted:
                self.land(lane, published)
        if now_ns() >= self.next_check:
            self.attention = True

    cdef int land(self, Lane lane, uint64_t count) except -1:
        cdef Flight flight
        cdef Py_ssize_t index
        try:
            while count:
                flight = lane.land(&self.seats)
                self.pace.land(flight.record.header.busy_ns)
                for index in range(len(flight.books)):
                    if (
                        flight.entries[index].flags & PARKED
                        and flight.entries[index].ticket == (<Book>flight.books[index]).ticket
                    ):
                        self.parked.append(flight.books[index])
                        self.attention = True
                count -= 1
        except CorruptRecord as error:
            lane.damage = error
            lane.halted = self.attention = True
        return 0

    def check_is_due(self):
        cdef int64_t now = now_ns()
        if now < self.next_check:
            return False
        self.next_check = now + CHECK_NS
        return True

    def ask(self, bint lock_step, timeout=None):
        """Start on the next batch. True if it is complete, at once or after a short poll."""
        cdef int64_t now = now_ns(), deadline = now + self.pace.spin_ns()
        cdef bint patient
        if timeout is not None and timeout * 1e9 < deadline - now:
            deadline = now  # the selector does all of so short a wait
        if not self.flights:
            raise UsageError("nothing is in flight: send() actions or reset() before this recv()")
        self.pace.ask(now)
        self.lock_step = lock_step
        while self.missing():
            with nogil:
                patient = not self.attention and poll_again(deadline, &self.rest_until)
            if not patient:
                return False
        return not self.attention

    cpdef Py_ssize_t missing(self) except -1:
        """How many more process steps the batch needs."""
        cdef Py_ssize_t index, landed = 0, wanted = self.wanted()
        self.poll()
        for index in range(wanted if self.pace.ordered else len(self.flights)):
            landed += (<Flight>self.flights[index]).record is not None
        return max(0, wanted - landed)

    cdef Py_ssize_t wanted(self) noexcept:
        if self.lock_step:
            return len(self.flights)
        cdef bint patient = now_ns() < self.pace.patience_ends()
        return min(len(self.flights), self.pace.minimum() if patient else 1)

    def nap(self):
        """For how many seconds the selector may sleep."""
        cdef int64_t now = now_ns(), until = self.pace.patience_ends()
        if until <= now or self.lock_step or until > self.next_check:
            until = self.next_check
        return max(0, until - now) / 1e9

    # Delivering

    def peek(self):
        """The batch that is ready. Nothing changes until it is assigned to `delivered`."""
        cdef Flight flight
        cdef list ready = []
        cdef Py_ssize_t expected = 0, most = self.wanted()
        self.pace.gathered_at = now_ns()
        for flight in self.flights:
            if self.pace.ordered and (flight.record is None or len(ready) == most):
                break
            if flight.record is not None:
                ready.append(flight)
                expected += flight.record.header.items
        cdef Delivery delivery = new_delivery(self.observations, expected)
        delivery.add_flights(ready, self.lock_step, self.horizon)
        return delivery

    def peek_waiting(self):
        """A batch of the envs that wait for an action."""
        cdef Delivery delivery = new_delivery(self.observations, 0)
        cdef Book book
        for env_id, book in self.books.items():
            if book.state == State.WAITING and book.env_id == env_id and not book.held:
                delivery.add_book(book, self.horizon)
        return delivery

    def peek_living(self):
        """The latest delivered observation of every life, also of those in flight."""
        cdef Delivery delivery = new_delivery(self.observations, 0)
        cdef Book book
        leaving = [book for flight in self.flights for book in (<Flight>flight).books]
        for book in dict.fromkeys([*self.books.values(), *leaving]):
            delivery.add_book(book, INT64_MAX)
        return delivery

    @property
    def delivered(self):
        """Write-only: assigning a peeked delivery hands it over, and makes it the last batch."""
        return None

    @delivered.setter
    def delivered(self, Delivery delivery not None):
        if delivery.flights is not None:
            self.pace.deliver(len(delivery.flights), delivery.rows)
            delivery.commit()
            self.forget_gone()
        self.last = delivery.books

    cdef int forget_gone(self) except -1:
        self.flights = [flight for flight in self.flights if not (<Flight>flight).gone]
        return 0

    @property
    def in_flight(self):
        return len(self.flights)

    def restart_clocks(self):
        for book in self.books.values():
            (<Book>book).t = 0

    # Commanding

    def book(self, env_id):
        return self.outbox.distinct(self.books, [env_id])[0]

    def lookup(self, list env_ids not None):
        """The books of these envs. A host's envs must be listed together, in order."""
        cdef Book book
        books = self.outbox.distinct(self.books, env_ids)
        for book in books:
            if book.hosted:
                raise_if_partial(books, env_ids)
                break
        return books

    def __setitem__(self, env_ids, actions):
        """Send `actions` to these envs or, for None, to the last batch's that still wait."""
        cdef Book book
        self.pace.answer(now_ns())
        if env_ids is None:
            books = [book for book in self.last if book.state == State.WAITING]
        else:
            books = self.lookup(env_ids)
            for book in books:
                if book.state != State.WAITING:
                    raise UsageError(
                        f"env {book.env_id} is {STATES[book.state]}, not waiting for an action"
                    )
        try:
            self.outbox.add_steps(books, self.by_role(actions), self.actions, self.roles)
            self.outbox.launch(self.flights)
        finally:
            self.outbox.discard()

    cdef list by_role(self, actions):
        if self.roles is None:
            return [actions]
        if not isinstance(actions, Mapping) or not actions.keys() <= set(self.roles):
            found = list(actions) if isinstance(actions, Mapping) else fit.describe(actions)
            raise UsageError(f"expected a dict of actions by role {self.roles}, found {found}")
        return [actions.get(name) for name in self.roles]

    def start_lives(self, list books not None, list arguments not None, bint from_state=False):
        """Reset each book with its (seed, options), or set its state."""
        try:
            for book, argument in zip(books, arguments, strict=True):
                self.outbox.add_command(book, DO_SET_STATE if from_state else DO_RESET, argument)
            self.outbox.launch(self.flights)
        finally:
            self.outbox.discard()

    def remove(self, list books not None):
        """End these envs' lives, after what is in flight for them."""
        if not books:
            return
        cdef Flight flight = new_flight(books)
        cdef Book book
        cdef Py_ssize_t index
        flight.record = Record()
        for index, book in enumerate(books):
            flight.entries[index].flags = RESET
            book.state = State.REMOVED
            for env_id in book.env_ids:
                del self.books[env_id]
        self.flights.append(flight)

    def retire(self, Lane lane not None, bint salvage):
        """Keep what a worker published before it ended, if `salvage`, and forget the rest."""
        if salvage and lane.damage is None:
            self.land(lane, lane.channel.results.available())
        lane.close()
        self.lanes.remove(lane)
        self.forget_gone()


cdef int raise_if_partial(list books, list env_ids) except -1:
    cdef Book book
    cdef Py_ssize_t index
    whole = [env_id for book in books for env_id in book.env_ids]
    living = [
        book.items[index].env
        for book in books
        for index in range(book.count)
        if book.items[index].flags & ALIVE
    ]
    if env_ids != whole and env_ids != living:
        raise UsageError(
            f"a hosted vector env takes commands for all its envs at once: "
            f"expected env ids {whole}, found {env_ids}"
        )
    return 0
