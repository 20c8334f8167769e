"""What the parent makes of each reply from a worker."""

from rollout._codec.values import load
from rollout._inheritance import log_relay
from rollout._inheritance.log_relay import Logged
from rollout._pool.calls import Calls
from rollout._pool.roles import Roles
from rollout._pool.worker_handle import WorkerHandle, envs_in_words
from rollout._protocol.messages import Answer, Built, Closed, Failed, NewRole, RewardSize
from rollout.errors import CorruptRecord, EnvError, WorkerDied


def hear_replies(worker: WorkerHandle, calls: Calls, roles: Roles) -> None:
    """Act on all that have come. A worker that has damaged its rings is killed."""
    link = worker.link
    if link.corrupted:
        return
    try:
        while (record := link.channel.replies.take()) is not None:
            _hear(worker, _opened(record, link.channel.replies.count), calls, roles)
    except CorruptRecord as error:
        link.damage = error
    if link.damage is not None:
        link.corrupted = True
        worker.kill(WorkerDied, f"was killed for a {link.damage}")


def _opened(record: bytes, serial: int) -> object:
    match load(record):
        case (int(found), bytes(message)) if found == serial:
            return load(message)
    raise CorruptRecord("damaged record in shared memory: it is not the next reply")


def _hear(worker: WorkerHandle, reply: object, calls: Calls, roles: Roles) -> None:
    match reply:
        case Answer():
            calls.receive(worker, reply)
        case Failed():
            worker.fail(worker.env_error(reply))
        case Built(sizes, last_needs_process):
            _check_sizes(worker, sizes)
            worker.sizes, worker.last_needs_process = sizes, last_needs_process
        case Closed(index):
            worker.closed.add(index)
        case Logged():
            log_relay.deliver(reply)
        case NewRole() | RewardSize():
            try:
                if isinstance(reply, NewRole):
                    roles.admit(worker, reply)
                else:
                    roles.set_reward_size(worker, reply)
            except EnvError as error:
                worker.fail(error, permanent=True)


def _check_sizes(worker: WorkerHandle, sizes: list[int | None]) -> None:
    before = [env.size if env.hosted else None for env in worker.shard.envs]
    if before and sizes != before:
        env_ids = worker.shard.env_ids()
        message = (
            f"{envs_in_words(env_ids)} came back from a restart with other sizes: "
            f"expected {before}, found {sizes}"
        )
        worker.fail(EnvError(message, env_ids, "build"), permanent=True)
