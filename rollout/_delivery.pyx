"""The tables of one batch. Building them changes no book; `commit` does, in one piece."""

cimport cython
from libc.stdint cimport int64_t

from rollout._books cimport Book, Entry, Flight, State
from rollout._record cimport ALIVE, FAILED, OUTCOME, RESET, Item, Record
from rollout._rows cimport Rows, new_rows

from operator import itemgetter


cdef Delivery new_delivery(list layouts, Py_ssize_t expected):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.layouts = layouts
    delivery.books = []
    delivery.acting = [new_rows(layout, expected) for layout in layouts]
    delivery.outcomes = [new_rows(layout, expected) for layout in layouts]
    return delivery


cdef int add_items(
    Delivery delivery, Book book, Record record, Item* items, Py_ssize_t count, int shown
) except -1:
    """Add the items that have the flags `shown` to the tables of those flags."""
    cdef Py_ssize_t index, before = delivery.rows
    cdef Item* item
    for index in range(count):
        item = &items[index]
        if item.flags & shown & OUTCOME:
            (<Rows>delivery.outcomes[item.role]).add(record, item)
        if item.flags & shown & ALIVE:
            (<Rows>delivery.acting[item.role]).add(record, item)
            delivery.rows += 1
    if delivery.rows > before:
        delivery.books.append(book)
    return 0


cdef int add_entry(Delivery delivery, Flight flight, Py_ssize_t index, int64_t horizon) except -1:
    cdef Book book = <Book>flight.books[index]
    cdef Entry* entry = &flight.entries[index]
    cdef bint acts = entry.ticket == book.ticket and book.t < horizon and not book.held
    cdef int shown = OUTCOME | ALIVE if acts else OUTCOME
    return add_items(delivery, book, flight.record, entry.items, entry.count, shown)


cdef bint has_lives(Book book) noexcept:
    cdef Py_ssize_t index
    for index in range(book.count):
        if book.items[index].flags & ALIVE:
            return True
    return False


cdef bint is_in_env_order(list flights) noexcept:
    cdef int previous = -1
    for flight in flights:
        for book in (<Flight>flight).books:
            if (<Book>book).env_id < previous:
                return False
            previous = (<Book>book).env_id
    return True


@cython.final
cdef class Delivery:
    def cut(self, Py_ssize_t role):
        """The last observations of the lives that ended with no final step."""
        return new_rows(self.layouts[role], 0) if self.cuts is None else self.cuts[role]

    @property
    def has_cuts(self):
        return self.cuts is not None

    @property
    def blank(self):
        """Whether later commands have superseded all that it would tell. Ask before `commit`."""
        if self.rows or any([(<Rows>rows).count for rows in self.outcomes]):
            return False
        for flight in self.flights:
            for book in (<Flight>flight).books:
                if has_lives(book):  # which its reset cuts
                    return False
        return True

    cdef int add_book(self, Book book, int64_t horizon) except -1:
        cdef Py_ssize_t index
        if book.t < horizon:
            for index in range(book.count):
                book.items[index].t = book.t  # the clock may have been set back since it landed
            add_items(self, book, book.record, book.items, book.count, ALIVE)
        return 0

    cdef int add_flights(self, list flights, bint in_env_order, int64_t horizon) except -1:
        cdef Flight flight
        cdef Py_ssize_t index
        self.flights = flights
        if not in_env_order or is_in_env_order(flights):
            for flight in flights:
                for index in range(len(flight.books)):
                    add_entry(self, flight, index, horizon)
            return 0
        entries = [
            ((<Book>flight.books[index]).env_id, flight, index)
            for flight in flights
            for index in range(len(flight.books))
        ]
        entries.sort(key=itemgetter(0))
        for _, flight, index in entries:
            add_entry(self, flight, index, horizon)
        return 0

    cdef int commit(self) except -1:
        cdef Flight flight
        cdef Book book
        cdef Entry* entry
        cdef Py_ssize_t index, position
        cdef bint alive
        for flight in self.flights:
            flight.gone = True
            for index in range(len(flight.books)):
                book = <Book>flight.books[index]
                entry = &flight.entries[index]
                if entry.flags & FAILED and not entry.flags & OUTCOME:
                    continue  # its agents count as alive until the replacement's reset cuts them
                if entry.flags & RESET:
                    self.cut_lives(book)
                book.record, book.items, book.count = flight.record, entry.items, entry.count
                alive = False
                for position in range(entry.count):
                    if entry.ticket != book.ticket and not entry.items[position].flags & OUTCOME:
                        entry.items[position].flags &= ~ALIVE  # a life that nobody ever saw
                    alive |= entry.items[position].flags & ALIVE
                if entry.ticket == book.ticket and book.state == State.FLYING:
                    book.state = State.WAITING if alive else State.FINISHED
        self.flights = None
        return 0

    cdef int cut_lives(self, Book book) except -1:
        cdef Py_ssize_t index
        for index in range(book.count):
            if book.items[index].flags & ALIVE:
                if self.cuts is None:
                    self.cuts = [new_rows(layout, 0) for layout in self.layouts]
                (<Rows>self.cuts[book.items[index].role]).add(book.record, &book.items[index])
        return 0
