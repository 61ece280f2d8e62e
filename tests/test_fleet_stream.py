"""Two ends of a fleet's stream, joined in memory by a NATS that drops messages."""

import asyncio
import random
from collections import deque

import pytest

from actp.fleet.stream import HEAD, Stream
from actp.wire.streams import MAX_WINDOW_BYTES


class End:
    """The bus and the socket of one end."""

    problem, max_payload = "", 4096

    def __init__(self):
        self.sent, self.written = deque(), bytearray()
        self.reading, self.closed = True, False
        self.stream = Stream(self, "subject")
        self.stream.connection_made(self)

    def send(self, subject, data, reply):
        assert len(data) <= self.max_payload
        self.sent.append(data)

    def write(self, data):
        self.written += data

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0


def exchange(one, other, lose=lambda: False):
    """Deliver until both are quiet, and let half a second pass."""
    while one.sent or other.sent:
        for sender, receiver in ((one, other), (other, one)):
            if sender.sent and (message := sender.sent.popleft()) and not lose():
                receiver.stream.receive(message)
    one.stream.tick()
    other.stream.tick()


def in_a_loop(scenario):
    async def main():
        scenario(End(), End())

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(10))
def test_every_byte_arrives_once_before_the_end(seed):
    dice = random.Random(seed)

    def scenario(one, other):
        def lose():
            return dice.random() < 0.2

        up, down = dice.randbytes(200_000), dice.randbytes(200_000)
        one.stream.data_received(up)
        while len(other.written) < len(up):
            exchange(one, other, lose)
        other.stream.data_received(down)
        other.close()
        other.stream.connection_lost(None)
        while not one.closed:
            exchange(one, other, lose)
        assert (other.written, one.written) == (up, down)

    in_a_loop(scenario)


def test_a_full_socket_stops_the_sender_for_as_long_as_it_takes():
    def scenario(one, other):
        other.stream.pause_writing()
        one.stream.data_received(bytes(3 * MAX_WINDOW_BYTES))
        for _ in range(200):
            exchange(one, other)
        assert not one.reading and not one.closed
        assert not other.written
        other.stream.resume_writing()
        exchange(one, other)
        assert one.reading and len(other.written) == 3 * MAX_WINDOW_BYTES

    in_a_loop(scenario)


def test_an_end_of_the_released_version_is_named_in_the_log(caplog):
    def scenario(one, other):
        one.stream.receive(HEAD.pack(0, 0, 1, 0) + b"GET / HTTP/1.1")
        assert one.closed and not one.written

    in_a_loop(scenario)
    assert "upgrade gateways and hosts together" in caplog.text


def test_silence_ends_a_stream_unless_nats_is_down():
    def scenario(one, other):
        other.problem = "NATS is down"
        for _ in range(200):
            exchange(one, other, lambda: True)
        assert one.closed and not other.closed

    in_a_loop(scenario)
