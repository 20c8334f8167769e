"""What the parent makes of each reply from a worker."""

from rollout import log_relay
from rollout._values import load
from rollout.calls import Calls
from rollout.errors import CorruptRecord, EnvError, WorkerDied
from rollout.member import Member, envs_in_words
from rollout.messages import Answer, Built, Closed, Failed, Logged, NewRole
from rollout.roles import Roles


def hear_replies(member: Member, calls: Calls, roles: Roles) -> None:
    """Act on all that have come. A worker that has damaged its rings is killed."""
    lane = member.lane
    if lane.deaf:
        return
    try:
        while (record := lane.channel.replies.take()) is not None:
            _hear(member, _opened(record, lane.channel.replies.count), calls, roles)
    except CorruptRecord as error:
        lane.damage = error
    if lane.damage is not None:
        lane.deaf = True
        member.kill(WorkerDied, f"was killed for a {lane.damage}")


def _opened(record: bytes, serial: int) -> object:
    match load(record):
        case (int(found), bytes(message)) if found == serial:
            return load(message)
    raise CorruptRecord("damaged record in shared memory: it is not the next reply")


def _hear(member: Member, reply: object, calls: Calls, roles: Roles) -> None:
    match reply:
        case Answer():
            calls.hear(member, reply)
        case Failed():
            member.fail(member.env_error(reply))
        case Built(sizes, last_needs_process):
            _check_sizes(member, sizes)
            member.sizes, member.last_needs_process = sizes, last_needs_process
        case Closed(index):
            member.closed.add(index)
        case Logged():
            log_relay.deliver(reply)
        case NewRole():
            try:
                roles.admit(member, reply)
            except EnvError as error:
                member.fail(error, hopeless=True)


def _check_sizes(member: Member, sizes: list[int | None]) -> None:
    before = [book.size if book.hosted else None for book in member.post.books]
    if before and sizes != before:
        env_ids = member.post.env_ids()
        message = (
            f"{envs_in_words(env_ids)} came back from a restart with other sizes: "
            f"expected {before}, found {sizes}"
        )
        member.fail(EnvError(message, env_ids, "build"), hopeless=True)
