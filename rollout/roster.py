"""Which envs a pool has: adding and removing workers, and giving out env ids."""

from rollout._books import Book, State
from rollout.crew import Crew
from rollout.errors import UsageError
from rollout.interrupts import Deferral
from rollout.member import Post, combined
from rollout.messages import Packed
from rollout.template import template_if


class Roster:
    def __init__(self, crew: Crew, first_env_id: int) -> None:
        self._crew = crew
        self._exchange = crew.exchange
        self._next_env_id = first_env_id

    def add(self, shares: list[list[Packed]]) -> list[int]:
        """Start a worker for each list of factories, and wait until all have built their envs."""
        crew, env_id = self._crew, self._next_env_id
        posts: list[Post] = []
        try:
            crowded = len(shares) > self._exchange.pace.cpus  # else they import side by side
            with template_if(crowded and not crew.settings.inline) as template:
                for factories in shares:
                    posts.append(Post(factories, env_id, crew.settings))
                    crew.posts.append(posts[-1])
                    crew.launch(posts[-1], template)
                    env_id += len(factories)
            crew.wait_while(lambda: not all(post.members[-1].ready for post in posts))
            self._check_hosts(posts)
            with Deferral():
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

    def _abandon(self, posts: list[Post], wait: bool) -> None:
        with Deferral():
            self._crew.send_off(posts)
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
        self._exchange.unstarted = True

    def _count(self) -> None:
        self._exchange.pace.workers = len(self._crew.posts)
        self._exchange.pace.groups = sum(post.groups for post in self._crew.posts)
