"""Starts the process that forks the actors, as `_pool/launcher` does for workers."""

from contextlib import closing

from rollout._codec import pickling
from rollout._inheritance import user_modules
from rollout._inheritance.pickle_file import PickleFile, Place
from rollout._os.fork_server import ForkServer
from rollout._os.interrupts import Deferral
from rollout._os.mailbox import Mailbox
from rollout._os.process import Process
from rollout._pool import launcher
from rollout.actors.spec import ActorSpec
from rollout.errors import WorkerDied

_FORK_ATTEMPTS = 12  # see `forking`, on locks


class Launcher:
    """Every actor, and every replacement, has the script as it is at `open`."""

    def __init__(self) -> None:
        self.places: tuple[Place, Place] | None = None
        self._server: ForkServer | None = None

    def open(self, spec: ActorSpec, method: str) -> None:
        hazard = launcher.hazard() if method == "auto" else None
        forks = _FORK_ATTEMPTS if method != "spawn" and hazard is None else 0
        for fork in [True] * forks + [False] * (method != "fork"):
            with Deferral():
                self.close()
                self._server = self._fork(spec) if fork else self._spawn(spec, hazard)
            try:
                return self._server.wait_until_ready()
            except OSError as error:
                failure = error
                if not isinstance(error, ConnectionError):
                    break
        raise WorkerDied(f"an actor could not be started: {failure}", phase="build") from failure

    def launch(self) -> tuple[Process, Mailbox]:
        assert self._server is not None
        ours, theirs = Mailbox.pair()
        with closing(theirs):
            try:
                return Process(self._server, [theirs.fileno()]), ours
            except BaseException:
                ours.close()
                raise

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()

    def _fork(self, spec: ActorSpec) -> ForkServer:
        pickling.share_classes()
        inherited = spec, user_modules.unseeded_generators()
        return ForkServer("rollout.actors.local.main:forked", inherited, fork=True)

    def _spawn(self, spec: ActorSpec, hazard: str | None) -> ForkServer:
        from rollout._inheritance.script_state import ScriptState

        with closing(PickleFile()) as pickles:
            script = pickles.add(ScriptState())
            try:
                self.places = script, pickles.add(spec)
            except Exception as error:
                why = f" ({hazard} rules out a fork)" if hazard else ""
                message = f"the env and policy cannot be pickled for the actors{why}: {error}"
                raise TypeError(message) from error
            return ForkServer("rollout.actors.local.main:spawned", pickles.fileno(), fork=False)
