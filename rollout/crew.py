"""Looks after the workers: starts them, judges their failures, replaces them and sees them off."""

import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from rollout import forks
from rollout._blocks import keep_spares
from rollout._books import Book, Lane, State
from rollout._exchange import Exchange
from rollout.calls import Calls
from rollout.errors import RestartWarning, StallWarning, UsageError, WorkerFailure
from rollout.interrupts import Deferral
from rollout.launcher import Launcher
from rollout.member import Member, Post, combined, envs_in_words
from rollout.placement import Placement
from rollout.replies import hear_replies
from rollout.roles import Roles
from rollout.selector import Selector
from rollout.settings import Settings
from rollout.watch import Watch

_SETTLE_SECONDS = 0.3  # for other failures of the same moment to come in


class Crew:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.exchange = Exchange()
        self.exchange.roles = [] if settings.has_roles else None
        self.roles = Roles(self.exchange)
        self.posts: list[Post] = []
        self.launchers: list[Launcher] = []  # the first serves `add_workers` too, and so stays
        self.restarts = self.recycles = 0
        self._warnings: list[Warning] = []  # given only when the books are in order
        members: dict[Lane, Member] = {}
        self._members = members
        self.calls = Calls(lambda book: members[book.lane])
        self._watch = Watch(settings.step_timeout)
        self._placement = Placement(self.exchange.pace)
        try:
            self._selector = Selector(self.exchange)
        except OSError:  # out of descriptors
            self.exchange.doorbell.close()
            raise
        if settings.inline:
            self._selector.run_inline = self._run_inline
        forks.owned.add(self.exchange)
        keep_spares(True)

    def launch(self, post: Post) -> None:
        with Deferral():
            member = Member(post, self.settings, self.exchange.doorbell)
            post.members.append(member)
            member.lane.channel.set_spin(self.exchange.pace.worker_spin_ns())
            self._members[member.lane] = member
            self.exchange.lanes.append(member.lane)

    def wait(self, missing: Callable[[], int], timeout: float | None = None) -> bool:
        return self._selector.wait(missing, self.attend, timeout)

    def wait_while(self, unfinished: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for something other than a batch."""

        def missing() -> int:
            self.exchange.poll()
            return int(bool(unfinished()))

        return self.wait(missing, timeout)

    def hand_over(self, books: list[Book]) -> None:
        """Move these envs, which have nothing in flight, to the newest worker of their post."""
        self._move_parked()  # before a reset can be sent after them
        self._move(books)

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
                if member.awaits_judgement and member.post in self.posts:
                    self._judge(member)
                if member.ended:
                    self._retire(member)
            self.exchange.attention = bool(self.exchange.parked)
            self._warn()
            self.calls.raise_unheard()

    def send_off(self, posts: list[Post], hastily: bool = False) -> list[Member]:
        """Ask these posts' workers to leave for good."""
        with Deferral():
            members = [member for post in posts for member in post.members]
            self.posts = [post for post in self.posts if post not in posts]
            for member in members:
                member.replace = False
                member.leave(hastily)
        return members

    def dismiss(self, posts: list[Post], hastily: bool = False) -> list[WorkerFailure]:
        """End these posts' workers, in bounded time. Returns the errors of their envs' close()."""
        members = self.send_off(posts, hastily)
        self._run_inline()
        while any(member.lane in self._members for member in members):
            with Deferral():
                self._listen(0 if self.settings.inline else 0.002)
                for member in members:
                    member.hurry()
                    if member.ended and member.lane in self._members:
                        self._retire(member)
        with Deferral():
            used = {member.post.launcher for member in self._members.values()}
            for launcher in set(self.launchers[1:]) - used:
                self.launchers.remove(launcher)
                launcher.close()
        self._warn()
        return [error for member in members for error in member.errors if error.phase == "close"]

    def close(self, hastily: bool = True) -> list[WorkerFailure]:
        """End all workers. After a Ctrl-C, they are killed with no more waiting."""
        if self.exchange not in forks.owned:
            return []
        with Deferral() as deferral:
            self.exchange.attention = True
            self.exchange.refusal = UsageError("the pool is closed")
            try:
                deferral.open = True
                deferral.check()
                posts = list({member.post for member in self._members.values()})
                return self.dismiss(posts, hastily)
            finally:
                deferral.open = False
                for member in self.send_off([member.post for member in self._members.values()]):
                    if member.lane in self._members:
                        member.bury()
                        self._retire(member)
                while self.launchers:
                    self.launchers.pop().close()
                self._selector.close()
                self.exchange.doorbell.close()
                forks.owned.discard(self.exchange)
                keep_spares(bool(forks.owned))

    def _relaunch(self, post: Post) -> None:
        try:
            self.launch(post)
        except WorkerFailure as error:  # its fork server is gone for good
            error.env_ids = post.env_ids()
            self.exchange.refusal = error
            raise

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=1)

    def _run_inline(self) -> None:
        for member in self._members.values() if self.settings.inline else ():
            member.process.run()
            self.exchange.attention |= member.process.ended

    def _listen(self, pause: float = 0) -> None:
        if pause:
            time.sleep(pause)
        for member in self._members.values():
            ended = member.ended or member.process.ended  # first, so that all its replies are in
            hear_replies(member, self.calls, self.roles)
            if ended:
                member.bury()

    def _check(self) -> None:
        if self.settings.inline:
            return
        awaited = []
        for member in list(self._members.values()):
            member.hurry()
            if member.left_at is not None or member.errors:
                continue
            if member.busy or self.calls.awaits(member):
                awaited.append(member)
            elif member is not member.post.members[-1] and not member.books:
                member.leave()
            if member.post.members == [member] and member.exceeds(self.settings.max_worker_memory):
                self._recycle(member)
        self._watch.check(awaited)
        self._placement.update(list(self._members.values()))

    def _recycle(self, member: Member) -> None:
        """Start a successor, which takes over each env at the end of its episode."""
        self.recycles += 1
        self._warn_of_recycling(member)
        if any(book.hosted for book in member.books):  # a host's episodes never all end at once
            member.replace = True
            member.leave()
        else:
            self._relaunch(member.post)
            member.lane.channel.drain()

    def _warn_of_recycling(self, member: Member) -> None:
        if member.unkept:
            envs = envs_in_words(member.post.env_ids())
            message = f"the worker of {envs} is replaced for its memory"
            self._warnings.append(RestartWarning(f"{message}. {_dropped_calls(member)}"))

    def _move(self, books: list[Book]) -> None:
        for book in books:
            post = self._members[book.lane].post
            if post.members[-1].lane is not book.lane:
                post.members[-1].lane.adopt(book, post.group_of(book.index))
                self.calls.replay(book)

    def _move_parked(self) -> None:
        books, self.exchange.parked = self.exchange.parked, []
        self._move([book for book in books if book.state == State.FLYING])
        self._reset_flying(books)

    def _reset_flying(self, books: list[Book]) -> None:
        flying = [book for book in books if book.state == State.FLYING]
        self.exchange.start_lives(flying, [(None, None)] * len(flying))

    def _judge(self, member: Member) -> None:
        most = self.settings.max_restarts
        if most is None or member.hopeless:
            self._give_up(member, "")
        if self.restarts >= most:
            self._give_up(member, f"Giving up after max_restarts={most}: ")
        self.restarts += 1
        member.post.restarts += 1
        member.replace = member.forgiven = True
        member.leave()
        message = f"restart {self.restarts} of at most {most}: {member.errors[0]}"
        self._warnings.append(RestartWarning(f"{message}\n{_dropped_calls(member)}".strip()))

    def _give_up(self, failed: Member, preface: str) -> NoReturn:
        deadline = time.monotonic() + (0 if self.settings.inline else _SETTLE_SECONDS)
        while time.monotonic() < deadline and any(m.busy for m in self._members.values()):
            self._listen(0.01)
        self._listen()
        # A worker that has no envs in the pool yet fails only the call that adds it.
        fatal = bool(failed.post.books)
        members = [m for m in self._members.values() if bool(m.post.books) == fatal]
        error = combined([e for m in members if m.awaits_judgement for e in m.errors], preface)
        if fatal:
            self.exchange.refusal = error
        raise error

    def _retire(self, member: Member) -> None:
        books, post = member.books, member.post
        if member.replace and member is post.members[-1]:
            self._relaunch(post)
        if member.replace:
            self._move(books)
        self.exchange.retire(member.lane, not member.hopeless and self.exchange.refusal is None)
        if member.replace:
            self.exchange.parked = [book for book in self.exchange.parked if book not in books]
            # A waiting env starts anew when its action comes, which the caller still may send.
            self._reset_flying(books)
        self.calls.lose(member)
        post.drop(member)
        del self._members[member.lane]
        if post in self.posts:
            self._warn_of_recycling(member)
        if loss := member.loss_at_end():
            self._warnings.append(StallWarning(loss))


def _dropped_calls(member: Member) -> str:
    """Each is named only once."""
    names, member.unkept = ", ".join(member.unkept), {}
    return names and f"The new envs lack what these calls changed: {names}. Pass keep=True to them."
