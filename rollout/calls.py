"""Functions sent to envs, until their results have been heard."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout._books import Book
from rollout._values import load
from rollout.errors import EnvError, WorkerFailure
from rollout.member import Member, combined
from rollout.messages import Answer, Call, Failed, Packed


class Tally:
    """What has come back for one call."""

    def __init__(self, attribute: str | None) -> None:
        self.attribute = attribute  # the name that it sets, if it is to outlast restarts
        self.awaited = 0  # requests
        self.results: dict[Book, bytes] = {}
        self.errors: list[WorkerFailure] = []
        self.heard = False
        # Not a __del__ of the listener: that would swallow a Ctrl-C that lands in it.
        self.listener: Callable[[], object] = lambda: None


class Request(NamedTuple):
    """One worker's share of a call."""

    member: Member
    tally: Tally
    jobs: list[tuple[Book, Packed]]


class Pending:
    """The results of `apply(..., wait=False)`. If it is dropped, a later call raises its errors."""

    def __init__(self, tally: Tally, books: list[Book], wait: Callable[..., bool]) -> None:
        self._tally = tally
        self._books = books
        self._wait = wait
        tally.listener = weakref.ref(self)

    def result(self, timeout: float | None = None) -> list[Any]:
        """One result per env. After a `TimeoutError`, it can be asked again."""
        tally = self._tally
        if tally.awaited and not self._wait(lambda: tally.awaited, timeout):
            raise TimeoutError(f"the envs have not answered within {timeout} s")
        if tally.errors:
            tally.heard = True
            raise combined(tally.errors)
        return [self._decode(book) for book in self._books]

    def _decode(self, book: Book) -> Any:
        try:
            return load(self._tally.results[book])
        except Exception as error:
            message = f"the result from env {book.env_id} cannot be unpickled: {error}"
            raise EnvError(message, book.env_ids, "call") from error


class Calls:
    def __init__(self, member_of: Callable[[Book], Member]) -> None:
        self._member_of = member_of
        self._numbers = itertools.count()
        self._open: dict[int, Request] = {}  # oldest first
        self._failed: list[Tally] = []

    def send(self, jobs: list[tuple[Book, Packed]], attribute: str | None = None) -> Tally:
        """Send each env its job. One that sets an `attribute` is run again after a restart."""
        tally = Tally(attribute)
        self._request(tally, jobs)
        return tally

    def restore_attributes(self, book: Book) -> None:
        """Set again, in the env's new worker, what `set_attr` has set."""
        for job in self._member_of(book).post.attributes[book].values():
            self.send([(book, job)])

    def hear(self, member: Member, answer: Answer) -> None:
        _, tally, jobs = self._open.pop(answer.number)
        tally.awaited -= 1
        for (book, job), result in zip(jobs, answer.results, strict=True):
            if isinstance(result, Failed):
                self._fail(tally, member.env_error(result))
                continue
            tally.results[book] = result
            if tally.attribute is not None:
                attributes = member.post.attributes[book]
                attributes.pop(tally.attribute, None)  # keeps them in the order of last change
                attributes[tally.attribute] = job
                if book.lane not in (member.lane, None):  # the env has moved on meanwhile
                    self.send([(book, job)])

    def awaits(self, member: Member) -> bool:
        return any(request.member is member for request in self._open.values())

    def lose(self, member: Member) -> None:
        """The worker has ended. What it had not begun goes to the worker that replaces it."""
        begun = member.doing()[0] == "call"
        for number in [n for n, request in self._open.items() if request.member is member]:
            _, tally, jobs = self._open.pop(number)
            tally.awaited -= 1
            if member.replace and not begun and not member.lane.deaf:
                self._request(tally, jobs)
            else:
                self._fail(tally, member.cause_of_end())
                tally.heard = True  # the worker's end is reported by itself
            begun = False

    def raise_unheard(self) -> None:
        for tally in list(self._failed):
            if not tally.awaited and (tally.heard or tally.listener() is None):
                self._failed.remove(tally)
                if not tally.heard:
                    raise combined(tally.errors, "An earlier call, not waited for, failed: ")

    def _request(self, tally: Tally, jobs: list[tuple[Book, Packed]]) -> None:
        shares = defaultdict(list)
        for book, job in jobs:
            shares[self._member_of(book)].append((book, job))
        for member, share in shares.items():
            number = next(self._numbers)
            member.tell(Call(number, [(book.index, job) for book, job in share]))
            self._open[number] = Request(member, tally, share)
            tally.awaited += 1

    def _fail(self, tally: Tally, error: WorkerFailure) -> None:
        if not tally.errors:
            self._failed.append(tally)
        tally.errors.append(error)
