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


class Effect(NamedTuple):
    """What a call may change in its envs, and whether envs that come later get it too."""

    name: str  # for a warning, and to tell which `set_attr` overwrites which
    kept: bool
    overwrites: bool = False
    for_new_envs: bool = False


_REPLAY = Effect("", kept=False)  # of a kept call, in an env that came later
_MOST_NAMES = 20


class Tally:
    """What has come back for one call."""

    def __init__(self, effect: Effect | None) -> None:
        self.effect = effect  # None if it only reads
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
        # In order, by env. Those under None are for envs that join the pool.
        self._kept: dict[Book | None, list[tuple[Effect, Packed]]] = defaultdict(list)

    def send(self, jobs: list[tuple[Book, Packed]], effect: Effect | None) -> Tally:
        tally = Tally(effect)
        self._request(tally, jobs)
        return tally

    def replay(self, book: Book) -> None:
        """Run the env's kept calls again, in its new worker."""
        for _, job in self._kept.get(book, ()):
            self.send([(book, job)], _REPLAY)

    def welcome(self, book: Book) -> None:
        """Give a new env the kept calls that all envs have had."""
        if None in self._kept:
            self._kept[book] = self._kept[None].copy()
            self.replay(book)

    def forget(self, books: list[Book]) -> None:
        for book in books:
            self._kept.pop(book, None)

    def may_yet_keep(self) -> bool:
        effects = [request.tally.effect for request in self._open.values()]
        return any(effect and effect.for_new_envs for effect in effects)

    def hear(self, member: Member, answer: Answer) -> None:
        _, tally, jobs = self._open.pop(answer.number)
        tally.awaited -= 1
        effect = tally.effect
        for (book, job), result in zip(jobs, answer.results, strict=True):
            if isinstance(result, Failed):
                self._fail(tally, member.env_error(result))
                continue
            tally.results[book] = result
            if effect and effect.kept:
                self._keep(book, effect, job)
                if book.lane not in (member.lane, None):  # the env has moved on meanwhile
                    self.send([(book, job)], _REPLAY)
            elif effect and effect is not _REPLAY and len(member.unkept) < _MOST_NAMES:
                member.unkept[effect.name] = None
        if effect and effect.for_new_envs and not (tally.awaited or tally.errors):
            self._keep(None, effect, jobs[0][1])

    def awaits(self, member: Member) -> bool:
        return any(request.member is member for request in self._open.values())

    def lose(self, member: Member) -> None:
        """The worker has ended. What it had not begun goes to the worker that replaces it."""
        begun = member.doing()[0] == "call"
        for number in [n for n, request in self._open.items() if request.member is member]:
            _, tally, jobs = self._open.pop(number)
            tally.awaited -= 1
            if tally.effect is _REPLAY:  # a successor gets all the kept calls anyway
                pass
            elif member.replace and not begun and not member.lane.deaf:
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

    def _keep(self, book: Book | None, effect: Effect, job: Packed) -> None:
        """A `set_attr` replaces its last one, unless a call in between may have read that."""
        kept = self._kept[book]
        for at in reversed(range(len(kept)) if effect.overwrites else ()):
            if kept[at][0].name == effect.name or not kept[at][0].overwrites:
                if kept[at][0].overwrites:
                    del kept[at]
                break
        kept.append((effect, job))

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
