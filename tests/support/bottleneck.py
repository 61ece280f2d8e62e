"""A network's distance and speed, for `Proxy`. Nothing is lost, and there is no slow start."""

import queue
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

SEGMENT_BYTES = 1448  # Ethernet's; loopback's 64 KiB segments would inflate the senders' buffers
RECEIVE_BUFFER_BYTES = 16 * 1024
READ_SECONDS = 0.004  # one read takes this long to cross, which is the grain of the pacing


@dataclass(frozen=True)
class Network:
    round_trip: float  # seconds
    bits_per_second: float  # each way, shared by all connections
    buffer_bytes: int  # waiting at the bottleneck, each way; past it, senders are held back


# Each buffer holds one round trip of data, as routers' buffers are commonly sized.
FAR = Network(round_trip=0.080, bits_per_second=10e6, buffer_bytes=100_000)
SLOW = Network(round_trip=0.300, bits_per_second=1e6, buffer_bytes=37_500)


def limit_buffers(end):
    """Keep the kernel from hiding the bottleneck. Call this before connecting or accepting."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    with suppress(OSError):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


class Bottleneck:
    """One direction of a network: a queue that drains at a fixed rate, then a fixed delay."""

    def __init__(self, network):
        self._rate = network.bits_per_second / 8
        self._delay = network.round_trip / 2
        self._buffer_seconds = network.buffer_bytes / self._rate
        self.read_size = max(SEGMENT_BYTES, int(self._rate * READ_SECONDS))
        self._empty_at = 0
        self._lock = threading.Lock()

    def admit(self, size):
        """Wait for room in the buffer. Returns when these bytes will reach the other end."""
        with self._lock:
            self._empty_at = max(self._empty_at, time.monotonic()) + size / self._rate
            leaves_at = self._empty_at
        sleep_until(leaves_at - self._buffer_seconds)
        return leaves_at + self._delay


class DelayedSink:
    """One connection's way through a bottleneck. `deliver` is given bytes as they arrive."""

    def __init__(self, network, bottleneck, deliver):
        self._bottleneck = bottleneck
        self._deliver = deliver
        in_flight = network.buffer_bytes + network.bits_per_second / 8 * network.round_trip
        self._window = in_flight  # so that a receiver that stops reading stops the sender
        self._room = threading.Condition()
        self._broken = False
        self._packets = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def write(self, data):
        with self._room:
            self._room.wait_for(lambda: self._window > 0 or self._broken)
            if self._broken:
                raise BrokenPipeError
            self._window -= len(data)
        self._packets.put((self._bottleneck.admit(len(data)), data))

    def finish(self):
        """Return when the end of the stream would arrive."""
        self._packets.put((self._bottleneck.admit(0), b""))
        self._thread.join()

    def _run(self):
        while not self._broken:
            arrives_at, data = self._packets.get()
            sleep_until(arrives_at)
            if not data:
                return
            try:
                self._deliver(data)
            except OSError:
                self._broken = True
            with self._room:
                self._window += len(data)
                self._room.notify()
