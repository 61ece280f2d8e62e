"""A network that fails on command. "up" is towards the server, and "down" towards the client."""

import socket
import struct
import threading
import time
from contextlib import suppress

from .bottleneck import Bottleneck, DelayedSink, limit_buffers, sleep_until
from .waiting import wait_until

DIRECTIONS = ("up", "down")
IDLE_CHECK_SECONDS = 0.05
HANDSHAKE_ROUND_TRIPS = {"up": 1, "down": 1.5}  # until TCP lets that side send


class Proxy:
    """A TCP relay on loopback to `port`. With `idle_limit`, it cuts sockets silent that long.

    With a `network`, such as FAR or SLOW, it delays and paces bytes, and connecting costs one
    round trip. A cut loses what is on its way.
    """

    def __init__(self, port, idle_limit=None, network=None):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._network = network
        if network:
            limit_buffers(self._listener)
            self._bottlenecks = {direction: Bottleneck(network) for direction in DIRECTIONS}
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.connections = 0  # relayed so far
        self.refused = 0
        self.passed = dict.fromkeys(DIRECTIONS, 0)  # bytes
        self.dropped = dict.fromkeys(DIRECTIONS, 0)
        self._lock = threading.RLock()
        self._flows = set()
        self._refusing = False
        self._swallowing_new = False
        self._closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()
        if idle_limit:
            threading.Thread(target=self._cut_idle, args=(idle_limit,), daemon=True).start()

    def cut(self):
        """Reset every open connection. New ones work."""
        with self._lock:
            for flow in list(self._flows):
                self._end(flow)

    def cut_and_wait(self):
        """Cut, and return once a client has connected again."""
        with self._lock:
            before = self.connections
            self.cut()
        wait_until(lambda: self.connections > before, "a new connection")

    def refuse(self):
        """Go offline: cut, and reset new connections too, until `restore`."""
        with self._lock:
            self._refusing = True
            self.cut()

    def drop(self, *directions):
        """Silently lose all that the open connections carry that way. New ones work."""
        with self._lock:
            for flow in self._flows:
                flow.dropping.update(directions)

    def black_hole(self, new_too=False):
        """Drop both ways; neither end learns of a close. With `new_too`, until `restore`."""
        with self._lock:
            self._swallowing_new = new_too
            self.drop(*DIRECTIONS)

    def forget_broken(self):
        """Close the connections that have lost bytes."""
        with self._lock:
            for flow in [flow for flow in self._flows if flow.dropping]:
                self._end(flow)

    def restore(self):
        """Let new connections through again. One that lost bytes stays broken."""
        self._refusing = self._swallowing_new = False

    def close(self):
        self._closed.set()
        self.refuse()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    self._admit(client)

    def _admit(self, client):
        try:
            if self._refusing:
                raise ConnectionRefusedError
            flow = Flow(client, self._connect())
        except OSError:
            self.refused += 1
            reset_on_close(client)
            client.close()
            return
        if self._swallowing_new:
            flow.dropping.update(DIRECTIONS)
        self._flows.add(flow)
        self.connections += 1
        threading.Thread(target=self._relay, args=(flow,), daemon=True).start()

    def _connect(self):
        server = socket.socket()
        try:
            if self._network:
                limit_buffers(server)
            server.connect(self._target)
        except OSError:
            server.close()
            raise
        return server

    def _relay(self, flow):
        down = threading.Thread(target=self._pump, args=(flow, "down"), daemon=True)
        down.start()
        self._pump(flow, "up")
        down.join()
        with self._lock:
            self._flows.discard(flow)
            flow.client.close()
            flow.server.close()

    def _pump(self, flow, direction):
        source, sink = (flow.client, flow.server)[:: 1 if direction == "up" else -1]

        def deliver(data):
            flow.heard_at = time.monotonic()
            lost = direction in flow.dropping
            with self._lock:
                (self.dropped if lost else self.passed)[direction] += len(data)
            if not lost:
                sink.sendall(data)

        if self._network:
            self._carry_slowly(flow, direction, source, deliver)
        else:
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    deliver(data)
        if direction not in flow.dropping:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

    def _carry_slowly(self, flow, direction, source, deliver):
        sleep_until(flow.opened_at + HANDSHAKE_ROUND_TRIPS[direction] * self._network.round_trip)
        bottleneck = self._bottlenecks[direction]
        delayed = DelayedSink(self._network, bottleneck, deliver)
        with suppress(OSError):
            while data := source.recv(bottleneck.read_size):
                delayed.write(data)
        delayed.finish()

    def _end(self, flow):
        self._flows.discard(flow)
        for end in (flow.client, flow.server):
            with suppress(OSError):
                reset_on_close(end)
                end.shutdown(socket.SHUT_RDWR)

    def _cut_idle(self, limit):
        while not self._closed.wait(IDLE_CHECK_SECONDS):
            with self._lock:
                for flow in list(self._flows):
                    if time.monotonic() - flow.heard_at > limit:
                        self._end(flow)


class Flow:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.dropping = set()
        self.opened_at = self.heard_at = time.monotonic()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def reset_on_close(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
