"""Gets the user's functions, and what the script has set up, to new workers."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from rollout._codec import pickling
from rollout._inheritance import log_relay, user_modules
from rollout._inheritance.pickle_file import PickleFile, Place
from rollout._os import fork_hazards
from rollout._os.fork_server import ForkServer
from rollout._os.interrupts import Deferral
from rollout._os.process import Process
from rollout._pool.settings import Settings
from rollout._protocol.messages import Functions, Plan, Start
from rollout._shm import Channel, Doorbell
from rollout.errors import WorkerDied

Factory = Callable[[], Any]
_FORK_ATTEMPTS = 12


class Launcher:
    """Starts workers for one list of factories, all from the script as it is at `open`.

    Workers know a factory by its key, which is its `id` here.
    """

    def __init__(self, factories: list[Factory], settings: Settings) -> None:
        distinct = {id(factory): factory for factory in factories}
        self.functions = Functions(settings.setup, settings.probe, settings.roles, distinct)
        self.inline = settings.inline
        self._settings = settings
        self._server: ForkServer | None = None
        self._hazard: str | None = None
        self._logging = log_relay.export()
        self._script: Place | None = None
        self._places: dict[int, Place] = {}  # by key, of a pickle that holds that factory
        self._shares: dict[frozenset[int], Place] = {}

    def open(self, shares: list[list[int]]) -> None:
        """Start the fork server. `shares` has the keys of each worker's factories."""
        method = self._settings.start_method
        if self.inline:
            return
        self._hazard = hazard() if method == "auto" else None
        forks = _FORK_ATTEMPTS if method != "spawn" and self._hazard is None else 0
        for fork in [True] * forks + [False] * (method != "fork"):
            with Deferral():
                self.close()
                self._server = self._fork() if fork else self._spawn(shares)
            try:
                return self._server.wait_until_ready()
            except ConnectionError as error:  # see `forking`, on locks
                failure: OSError = error
            except OSError as error:
                raise _cannot_start(error) from error
        raise _cannot_start(failure) from failure

    def start_message(self, plan: Plan) -> Start:
        keys = [env.factory for env in plan.envs]
        place = self._shares.get(frozenset(keys)) or self._places.get(keys[0])
        return Start(plan, self._logging, self._script, place)

    def launch(self, channel: Channel, doorbell: Doorbell) -> Process:
        assert self._server is not None
        shared = [doorbell.segment, doorbell.bell, *channel.descriptors]
        try:
            return Process(self._server, shared)
        except ConnectionError as error:
            raise _cannot_start(error) from error

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()

    def _fork(self) -> ForkServer:
        pickling.share_classes()
        inherited = self.functions, user_modules.unseeded_generators()
        return ForkServer("rollout._worker.main:forked", inherited, fork=True)

    def _spawn(self, shares: list[list[int]]) -> ForkServer:
        with closing(PickleFile()) as pickles:
            self._pack(pickles, shares)
            return ForkServer("rollout._worker.main:spawned", pickles.fileno(), fork=False)

    def _pack(self, pickles: PickleFile, shares: list[list[int]]) -> None:
        """A worker's factories are pickled together, so that it holds what they share once."""
        from rollout._inheritance.script_state import ScriptState

        self._script = pickles.add(ScriptState())
        whole = self._add(pickles, frozenset(self.functions.factories))
        self._places = dict.fromkeys(self.functions.factories, whole)
        for keys in map(frozenset, shares):
            # A pickle of its own spares a worker the others' data, if there is much of that.
            if self._add(pickles, keys).pickled_bytes > whole.pickled_bytes / 2:
                break

    def _add(self, pickles: PickleFile, keys: frozenset[int]) -> Place:
        if keys not in self._shares:
            factories = {key: self.functions.factories[key] for key in keys}
            try:
                self._shares[keys] = pickles.add(self.functions._replace(factories=factories))
            except Exception as error:
                why = f" ({self._hazard} rules out a fork)" if self._hazard else ""
                raise TypeError(
                    f"the env factory, setup, probe or roles cannot be pickled for the workers"
                    f"{why}: {error}"
                ) from error
        return self._shares[keys]


def hazard() -> str | None:
    """The name of something in use that does not survive a fork."""
    return fork_hazards.hazard() or user_modules.live_resource()


def _cannot_start(error: OSError) -> WorkerDied:
    return WorkerDied(f"a worker could not be started: {error}", phase="build")
