"""Large arrays cross the sockets outside their pickles, and messages keep their order."""

import asyncio
import socket
from itertools import islice

import numpy as np
import pytest

from luce.engine.ipc.messages import frames, read_framed, read_messages
from luce.engine.ipc.outbox import Outbox

LARGE = np.random.default_rng(0).integers(256, size=(700, 500, 3), dtype=np.uint8)
MESSAGES = ["first", [LARGE, LARGE[:3].copy(), LARGE[::-1], LARGE + 1], "third", [LARGE], np.empty((0, 0, 3))]


async def read_all(reader):
    return [await read_framed(reader) for _ in MESSAGES]


@pytest.mark.parametrize("is_blocking", [False, True])
def test_messages_arrive_whole_and_in_order(is_blocking):
    async def exchange():
        ours, theirs = socket.socketpair()
        _, writer = await asyncio.open_connection(sock=ours)
        outbox = Outbox(writer)
        for message in MESSAGES:
            outbox.send(message)
        assert writer.transport.get_write_buffer_size() < LARGE.nbytes
        if is_blocking:
            with theirs, theirs.makefile("rb") as stream:
                received = await asyncio.to_thread(list, islice(read_messages(stream), len(MESSAGES)))
        else:
            reader, other = await asyncio.open_connection(sock=theirs)
            received = await read_all(reader)
            other.close()
        writer.close()
        outbox.send([LARGE])
        return received

    np.testing.assert_equal(asyncio.run(exchange()), MESSAGES)


def test_a_large_array_is_not_copied():
    _, data, body = frames({"pixels": LARGE})
    assert np.shares_memory(data, LARGE) and len(body) < 1000


def test_a_process_that_ends_inside_an_array_has_ended():
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(b"".join(frames(LARGE))[:100000])
        reader.feed_eof()
        await read_framed(reader)

    with pytest.raises(EOFError):
        asyncio.run(read())
