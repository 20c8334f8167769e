"""Functions sent to envs, until their results have been heard."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rollout._books import Book
from rollout._values import load
from rollout.errors import EnvError, WorkerFailure
from rollout.member import Member, combined
from rollout.messages import Answer, Call, Failed, Packed


class Tally:
    """What has come back for one call."""

    def __init__(self) -> None:
        self.awaited: set[Member] = set()
        self.results: dict[Book, bytes] = {}
        self.errors: list[WorkerFailure] = []
        self.abandoned = False
        self.heard = False


class Pending:
    """The results of `apply(..., wait=False)`. If it is dropped, a later call raises its errors."""

    def __init__(self, tally: Tally, books: list[Book], wait: Callable[..., bool]) -> None:
        self._tally = tally
        self._books = books
        self._wait = wait

    def __del__(self) -> None:
        self._tally.abandoned = True

    def result(self, timeout: float | None = None) -> list[Any]:
        """One result per env. After a `TimeoutError`, it can be asked again."""
        tally = self._tally
        if tally.awaited and not self._wait(lambda: len(tally.awaited), timeout):
            raise TimeoutError(f"the envs have not answered within {timeout} s")
        if tally.errors:
            if not tally.heard:
                combined(tally.errors)
            tally.heard = True
            raise tally.errors[0]
        return [self._decode(book) for book in self._books]

    def _decode(self, book: Book) -> Any:
        try:
            return load(self._tally.results[book])
        except Exception as error:
            message = f"the result from env {book.env_id} cannot be unpickled: {error}"
            raise EnvError(message, book.env_ids, "call") from error


class Calls:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, Tally] = {}

    def send(self, jobs: list[tuple[Member, Book, Packed]]) -> Tally:
        number, tally = next(self._numbers), Tally()
        by_member = defaultdict(list)
        for member, book, job in jobs:
            by_member[member].append((book.index, job))
        for member, share in by_member.items():
            member.tell(Call(number, share))
            tally.awaited.add(member)
            self._open[number] = tally
        return tally

    def hear(self, member: Member, answer: Answer) -> None:
        tally = self._open[answer.number]
        tally.awaited.remove(member)
        for index, result in answer.results:
            if isinstance(result, Failed):
                tally.errors.append(member.env_error(result))
            else:
                tally.results[member.post.books[index]] = result
        if not tally.awaited and not tally.errors:
            del self._open[answer.number]

    def awaits(self, member: Member) -> bool:
        return any(member in tally.awaited for tally in self._open.values())

    def lose(self, member: Member, error: WorkerFailure) -> None:
        """The worker ended without answering. That has been reported, so nobody must hear of it."""
        for tally in self._open.values():
            if member in tally.awaited:
                tally.awaited.remove(member)
                tally.errors.append(error)
                tally.heard = True

    def raise_unheard(self) -> None:
        for number, tally in list(self._open.items()):
            if not tally.awaited and (tally.heard or tally.abandoned):
                del self._open[number]
                if not tally.heard:
                    raise combined(tally.errors, "An earlier call, not waited for, failed: ")
