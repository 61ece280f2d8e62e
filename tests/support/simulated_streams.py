"""The simulation's side streams. Each end opens some, and the other end echoes them."""

import random
from contextlib import ExitStack
from unittest.mock import patch

from actp.errors import StreamReset

MAX_OPEN = 3
# So small that ordinary messages go in pieces, wait for room and pass one another.
SMALL_LIMITS = {
    "backlog.LONG_LINE_BYTES": 120,
    "multiplexed.RECEIPT_AFTER_BYTES": 64,
    "pacing.RECEIPT_AFTER_BYTES": 64,
    "pacing.MIN_PIECE_BYTES": 64,
    "pacing.MIN_WINDOW_BYTES": 256,
    "pacing.FIRST_WINDOW_BYTES": 256,
    "pacing.MAX_WINDOW_BYTES": 512,
    "streams.FIRST_WINDOW_BYTES": 100,
    "streams.MAX_WINDOW_BYTES": 300,
    "streams.SEND_BUFFER_BYTES": 200,
}


def small_limits():
    stack = ExitStack()
    for name, size in SMALL_LIMITS.items():
        stack.enter_context(patch(f"actp.wire.{name}", size))
    return stack


class StreamUser:
    """Works one end's streams. A stream may fail only if the server has been restarted."""

    def __init__(self, outcomes):
        self.outcomes = outcomes
        self.jobs = []

    def open(self, multiplexer, rng):
        if len(self.jobs) < MAX_OPEN:
            data = random.Random(rng.random()).randbytes(rng.randrange(800))
            self.jobs.append(self._send_and_compare(multiplexer.open("echo", {}), data))

    def accept(self, stream):
        self.jobs.append(self._echo(stream))

    def work(self):
        for job in list(self.jobs):
            try:
                next(job)
            except StopIteration:
                self.jobs.remove(job)
            except StreamReset as reset:
                assert reset.code == "restarted", f"a stream failed: {reset}"
                self.outcomes["stream", False] += 1
                self.jobs.remove(job)

    def _send_and_compare(self, stream, data):
        unsent = data
        echoed = b""
        while (part := stream.read(150)) != b"":
            echoed += part or b""
            assert data.startswith(echoed), "a stream's bytes were lost, repeated or out of order"
            if unsent:
                unsent = unsent[stream.write(unsent) :]
            if not unsent:
                stream.write_eof()
            yield
        assert echoed == data, "a stream ended early"
        stream.close()
        self.outcomes["stream", True] += 1

    def _echo(self, stream):
        while (part := stream.read(150)) != b"":
            while part and (part := part[stream.write(part) :]):
                yield
            yield
        stream.close()
