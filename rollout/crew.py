"""Looks after the workers: starts them, hears their replies, replaces them and sees them off."""

import os
import time
import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn

from rollout._books import Book, Lane, State
from rollout._exchange import Exchange
from rollout._values import load
from rollout.calls import Calls, Tally
from rollout.errors import (
    CorruptRecord,
    EnvError,
    RestartWarning,
    UsageError,
    WorkerDied,
    WorkerFailure,
)
from rollout.interrupts import Deferral
from rollout.member import Member, Post, combined, envs_in_words
from rollout.messages import Answer, Built, Failed, NewRole, Packed
from rollout.process import resident_bytes
from rollout.roles import Roles
from rollout.selector import Selector
from rollout.settings import Settings
from rollout.watch import Watch

_SETTLE_SECONDS = 0.4  # for other failures of the same moment to come in


class Crew:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.exchange = Exchange()
        self.exchange.roles = [] if settings.has_roles else None
        self.roles = Roles(self.exchange)
        self.calls = Calls()
        self.posts: list[Post] = []
        self.attributes: dict[Book, dict[str, Packed]] = {}  # set again in a replacement
        self.restarts = self.recycles = 0
        self.closed = False
        self._members: dict[Lane, Member] = {}
        self._watch = Watch(settings.step_timeout)
        self._selector = Selector(self.exchange)
        if settings.inline:
            self._selector.run_inline = self._run_inline
        _crews.add(self)

    def launch(self, post: Post) -> None:
        with Deferral():
            member = Member(post, self.settings, self.exchange.doorbell)
            post.members.append(member)
            self._members[member.lane] = member
            self.exchange.lanes.append(member.lane)
            if not self.settings.inline:
                self._selector.watch(member.process.descriptor)

    def wait(self, missing: Callable[[], int], timeout: float | None = None) -> bool:
        return self._selector.wait(missing, self.attend, timeout)

    def wait_while(self, unfinished: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for something other than a batch."""

        def missing() -> int:
            self.exchange.poll()
            return int(bool(unfinished()))

        return self.wait(missing, timeout)

    def call(self, jobs: list[tuple[Book, Packed]]) -> Tally:
        return self.calls.send([(self._members[book.lane], book, job) for book, job in jobs])

    def hand_over(self, books: list[Book]) -> None:
        """Move these envs, which have nothing in flight, to the newest worker of their post."""
        for book in books:
            post = self._members[book.lane].post
            if post.members[-1].lane is not book.lane:
                post.members[-1].lane.adopt(book, post.group_of(book.index))
                jobs = [(book, job) for job in self.attributes.get(book, {}).values()]
                self.call(jobs).abandoned = True

    def attend(self) -> None:
        """The slow side of the selector loop. Raises what the caller has to know."""
        if self.exchange.refusal is not None:  # closed by a signal handler
            raise self.exchange.refusal
        with Deferral():
            self._listen()
            if self.exchange.check_is_due():
                self._check()
            self._move_parked()
            for member in list(self._members.values()):
                if member.errors and not member.replace and member.post in self.posts:
                    self._judge(member)
                if member.ended:
                    self._retire(member)
            self.exchange.attention = bool(self.exchange.parked)
            self.calls.raise_unheard()

    def send_off(self, posts: list[Post]) -> list[Member]:
        """Ask these posts' workers to leave for good."""
        with Deferral():
            members = [member for post in posts for member in post.members]
            self.posts = [post for post in self.posts if post not in posts]
            for member in members:
                member.replace = False
                member.leave()
        return members

    def dismiss(self, posts: list[Post]) -> list[WorkerFailure]:
        """End these posts' workers, in bounded time. Returns the errors of their envs' close()."""
        members = self.send_off(posts)
        self._run_inline()
        while any(member.lane in self._members for member in members):
            with Deferral():
                self._listen(0 if self.settings.inline else 0.02)
                for member in members:
                    member.hurry()
                    if member.ended and member.lane in self._members:
                        self._retire(member)
        return [error for member in members for error in member.errors if error.phase == "close"]

    def close(self) -> list[WorkerFailure]:
        if self.closed:
            return []
        self.closed = self.exchange.attention = True
        self.exchange.refusal = UsageError("the pool is closed")
        try:
            return self.dismiss(list({member.post for member in self._members.values()}))
        finally:
            with Deferral():
                for member in list(self._members.values()):  # left only after a Ctrl-C
                    if not member.ended:
                        member.bury()
                    self._retire(member)
                self._selector.close()
                self.exchange.doorbell.close()

    def _run_inline(self) -> None:
        for member in self._members.values() if self.settings.inline else ():
            member.process.run()
            self.exchange.attention |= member.process.ended

    def _listen(self, timeout: float = 0) -> None:
        ended = self._selector.ended(timeout)
        for member in self._members.values():
            if member.ended:
                continue
            try:
                while not member.lane.deaf and (reply := member.lane.channel.replies.take()):
                    self._hear(member, load(reply))
            except CorruptRecord as error:
                member.lane.damage = error
            if member.lane.damage is not None and not member.lane.deaf:
                member.lane.deaf = True
                member.kill(WorkerDied, f"was killed for a {member.lane.damage}")
            if member.process.ended if self.settings.inline else member.process.descriptor in ended:
                member.bury()

    def _hear(self, member: Member, reply: object) -> None:
        match reply:
            case Answer():
                self.calls.hear(member, reply)
            case Failed():
                member.fail(member.env_error(reply))
            case Built(sizes) if member.post.books and sizes != _sizes(member.post.books):
                env_ids = member.post.env_ids()
                message = f"{envs_in_words(env_ids)} came back from a restart with sizes {sizes}"
                member.fail(EnvError(message, env_ids, "build"))
            case Built(sizes):
                member.sizes = sizes
            case NewRole():
                try:
                    self.roles.admit(member, reply)
                except EnvError as error:
                    member.fail(error)
                    member.hopeless = True
            case _:
                raise CorruptRecord("damaged record in shared memory: it is no reply")

    def _check(self) -> None:
        for member in list(self._members.values()):
            member.hurry()
            if member.left_at is not None or member.errors or self.settings.inline:
                continue
            self._watch.check(member, member.busy or self.calls.awaits(member))
            if member is not member.post.members[-1]:
                if not member.books and not member.busy and not self.calls.awaits(member):
                    member.leave()
            elif self._is_bloated(member):
                self._recycle(member)

    def _is_bloated(self, member: Member) -> bool:
        bound = self.settings.max_worker_memory
        alone = len(member.post.members) == 1 and member.lane.process_steps > 0
        return bound is not None and alone and resident_bytes(member.process.pid) > bound

    def _recycle(self, member: Member) -> None:
        """Start a successor, which takes over each env at the end of its episode."""
        self.recycles += 1
        if any(book.hosted for book in member.books):  # a host's episodes never all end at once
            member.replace = True
            member.leave()
        else:
            self.launch(member.post)
            member.lane.channel.drain()

    def _move_parked(self) -> None:
        books, self.exchange.parked = self.exchange.parked, []
        books = [book for book in books if book.state == State.FLYING]
        self.hand_over(books)
        self.exchange.start_lives(books, [(None, None)] * len(books))

    def _judge(self, member: Member) -> None:
        most = self.settings.max_restarts
        if most is None or member.hopeless:
            self._give_up(member, "")
        if self.restarts >= most:
            self._give_up(member, f"Giving up after max_restarts={most}: ")
        self.restarts += 1
        member.replace = True
        member.leave()
        warnings.warn(f"restarting a worker: {member.errors[0]}", RestartWarning, stacklevel=1)

    def _give_up(self, failed: Member, preface: str) -> NoReturn:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline and not self.settings.inline:
            busy = any(m.busy and m.sizes is not None for m in self._members.values())
            self._listen(0.01 if busy else 0)
            if not busy:
                break
        # A worker that has no envs in the pool yet fails only the call that adds it.
        fatal = bool(failed.post.books)
        members = [m for m in self._members.values() if bool(m.post.books) == fatal]
        error = combined([e for m in members if not m.replace for e in m.errors], preface)
        if fatal:
            self.exchange.refusal = error
        raise error

    def _retire(self, member: Member) -> None:
        books, post = member.books, member.post
        if member.replace and member is post.members[-1]:
            self.launch(post)
        if member.replace:
            self.hand_over(books)
        self.exchange.retire(member.lane, not member.hopeless and not self.closed)
        if member.replace:
            self.exchange.parked = [book for book in self.exchange.parked if book not in books]
            # A waiting env starts anew when its action comes, which the caller still may send.
            flying = [book for book in books if book.state == State.FLYING]
            self.exchange.start_lives(flying, [(None, None)] * len(flying))
        ended = member.death(WorkerDied, "ended", "", 0)
        self.calls.lose(member, member.errors[0] if member.errors else ended)
        post.drop(member)
        del self._members[member.lane]


def _sizes(books: list[Book]) -> list[int | None]:
    return [book.size if book.hosted else None for book in books]


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


def _before_fork() -> None:
    # The child's copies of batches must not point into rings that go on being written.
    for crew in _crews:
        for lane in crew.exchange.lanes:
            lane.detach()


def _in_forked_child() -> None:
    for crew in _crews:
        crew.closed = True
        crew.exchange.refusal = UsageError(
            "the pool belongs to the process that this one forked from"
        )


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
