"""Which envs a pool has: adding and removing workers, and giving out env ids."""

from rollout._books import Book, State
from rollout.arguments import count
from rollout.crew import Crew
from rollout.errors import UsageError
from rollout.interrupts import Deferral
from rollout.launcher import Factory, Launcher
from rollout.member import Post, combined
from rollout.settings import MAX_WORKERS


class Roster:
    def __init__(self, crew: Crew, first_env_id: int) -> None:
        self._crew = crew
        self._exchange = crew.exchange
        self._next_env_id = first_env_id

    def add(
        self, shares: list[list[Factory]], launcher: Launcher | None = None, may_split: bool = False
    ) -> list[int]:
        """Start a worker for each list of factories, and wait until all have built their envs.

        With `may_split`, envs that turn out to need a process of their own get one.
        """
        crew, env_id = self._crew, self._next_env_id
        keys = [list(map(id, share)) for share in shares]
        posts: list[Post] = []
        try:
            launcher = launcher or self._new_launcher(shares, keys)
            for factories in keys:
                posts.append(Post(launcher, factories, env_id, may_split))
                env_id += len(factories)
            while unlaunched := [post for post in posts if not post.launches]:
                for post in unlaunched:
                    crew.posts.append(post)
                    crew.launch(post)
                crew.wait_while(lambda: not all(post.members[-1].ready for post in posts))
                posts[:] = [part for post in posts for part in self._split(post)]
                count("the number of envs that need a process each", len(posts), 1, MAX_WORKERS)
            self._check_hosts(posts)
            crew.wait_while(crew.calls.may_yet_keep)
            with Deferral():
                crew.posts.sort(key=lambda post: post.first_env_id)
                for post in posts:
                    self._enrol(post)
                self._count()
        except BaseException as error:
            self._abandon([post for post in posts if not post.books], isinstance(error, Exception))
            raise
        return [env_id for post in posts for env_id in post.env_ids()]

    def remove(self, posts: list[Post]) -> list[int]:
        crew = self._crew
        crew.wait_while(
            lambda: any(
                member.lane.in_flight or member.replace or crew.calls.awaits(member)
                for post in posts
                for member in post.members
            )
        )
        with Deferral():
            self._exchange.remove([book for post in posts for book in post.books])
            crew.send_off(posts)
            crew.calls.forget([book for post in posts for book in post.books])
            self._count()
        if errors := crew.dismiss(posts):
            raise combined(errors)
        return [env_id for post in posts for env_id in post.env_ids()]

    def start(self) -> None:
        """Reset the envs that never were, the first group of every worker first."""
        if not self._exchange.unstarted:
            return
        fresh = [
            (post.group_of(book.index), book)
            for post in self._crew.posts
            for book in post.books
            if book.state == State.FRESH
        ]
        books = [book for _, book in sorted(fresh, key=lambda pair: pair[0])]
        self._exchange.start_lives(books, [(None, None)] * len(books))
        self._exchange.unstarted = False

    def _new_launcher(self, shares: list[list[Factory]], keys: list[list[int]]) -> Launcher:
        launcher = Launcher([each for share in shares for each in share], self._crew.settings)
        with Deferral():
            launcher.open(keys)
            self._crew.launchers.append(launcher)
        launcher.wait_until_ready()
        return launcher

    def _split(self, post: Post) -> list[Post]:
        """The post, or if its worker has stopped at an env that needs a process, its parts."""
        member, keys = post.members[-1], post.factories
        splits, post.may_split = post.may_split and member.last_needs_process, False
        if not splits:
            return [post]
        shared = len(member.sizes or ()) - 1
        first, launcher = post.first_env_id, post.launcher
        alone = [Post(launcher, [key], first + at, False) for at, key in enumerate(keys)][shared:]
        if not shared:  # it has a process of its own already
            post.factories = keys[:1]
            return [post, *alone[1:]]
        self._crew.dismiss([post])
        return [Post(launcher, keys[:shared], first, False), *alone]

    def _abandon(self, posts: list[Post], wait: bool) -> None:
        with Deferral():
            self._crew.send_off(posts, hastily=True)
            # A factory that never works must not use up the restarts of the envs that do.
            self._crew.restarts -= sum(post.restarts for post in posts)
        if wait:
            self._crew.dismiss(posts)

    def _check_hosts(self, posts: list[Post]) -> None:
        settings = self._crew.settings
        hosted = any(size is not None for post in posts for size in post.members[-1].sizes or ())
        if hosted and not settings.autoreset:
            raise UsageError("a hosted vector env resets itself, so it needs autoreset=True")
        if hosted and settings.has_roles:
            raise UsageError("the envs of a hosted vector env cannot have roles")

    def _enrol(self, post: Post) -> None:
        member = post.members[-1]
        for index, size in enumerate(member.sizes or ()):
            book = Book(self._next_env_id, size or 1, size is not None, index)
            member.lane.adopt(book, post.group_of(index))
            post.books.append(book)
            self._exchange.books.update(dict.fromkeys(book.env_ids, book))
            self._next_env_id += book.size
            self._crew.calls.welcome(book)
        self._exchange.unstarted = True

    def _count(self) -> None:
        self._exchange.pace.workers = len(self._crew.posts)
        self._exchange.pace.groups = sum(post.groups for post in self._crew.posts)
