"""Messages over a stream, which may be cut anywhere."""

import random
import socket
from contextlib import closing

from rollout._os import mailbox
from rollout._os.mailbox import MOST_BYTES, Mailbox, SharedBytes


def content(file):
    file.read_into([buffer := memoryview(bytearray(4))], 0)
    return bytes(buffer)


def test_messages_keep_their_bytes_and_files_through_a_narrow_socket():
    generator, ends = random.Random(0), socket.socketpair()
    ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    files = [SharedBytes.of([memoryview(b"%4d" % number)]) for number in range(20)]
    sizes, counts = (0, 1, 5000, MOST_BYTES), (0, 0, 0, 1, 3, 250, 251, 501)
    sent = [
        (generator.randbytes(size), generator.choices(files, k=generator.choice(counts)))
        for size in generator.choices(sizes, k=40)
    ]
    received = []
    with closing(Mailbox(ends[0].detach())) as one, closing(Mailbox(ends[1].detach())) as other:
        for message in sent:
            one.send(*message)
        while len(received) < len(sent):
            mailbox.wait([one, other], 1)
            while message := other.receive():
                received.append((message[0], list(map(content, message[1]))))
    assert received == [(data, list(map(content, own))) for data, own in sent]


def test_a_message_whose_sender_ends_halfway_never_arrives():
    ends = socket.socketpair()
    ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    with closing(Mailbox(ends[1].detach())) as other:
        with closing(Mailbox(ends[0].detach())) as one:
            one.send(b"whole", [])
            one.send(bytes(MOST_BYTES), [])
        assert list(iter(other.receive, None)) == [(b"whole", [])] and other.ended
