"""Clients that send much, or much that is wrong, to a test's own server."""

import json
import socket
import sys
from contextlib import ExitStack, contextmanager

from actp.wire import codecs, rpc
from actp.wire.channel import Batch
from actp.wire.websocket import BINARY

from .programs import ACTP
from .server import Server
from .waiting import PATIENCE_SECONDS
from .web import INITIALIZE, open_socket

LINK_PATH = "/actp/v1/agents/test/link"


class RawLink:
    """An initialized link that sends any lines, compressed. `lines` holds all that came."""

    def __init__(self, server, token=...):
        self._codec = codecs.BatchCodec()
        self._stack = ExitStack()
        options = {"subprotocols": [self._codec.name], "max_size": None, "max_queue": None}
        self._socket = self._stack.enter_context(open_socket(server, LINK_PATH, token, **options))
        self.sent = 0
        self.lines = []
        self.call("initialize", **INITIALIZE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def send(self, data):
        batch = Batch(self.sent + 1, data.count(b"\n"), data)
        self.sent = batch.last
        for _, payload in self._codec.encode(batch, len(self.lines)):
            self._socket.send(payload)

    def say_bye(self):
        self._socket.send(json.dumps({"t": "bye"}))

    def call(self, method, /, **params):
        """Returns the reply."""
        id = f"call-{self.sent}"
        self.send(rpc.request(id, method, params) + b"\n")
        while True:
            frame = self._socket.recv(PATIENCE_SECONDS)
            if isinstance(frame, str):
                continue
            came = self._codec.decode(BINARY, frame)[1].data.splitlines()
            self.lines += came
            self._socket.send(json.dumps({"t": "ack", "ack": len(self.lines)}))
            if replies := [line for line in came if f'"{id}"'.encode() in line]:
                return json.loads(replies[0])

    def new_session(self):
        return self.call("session/new", cwd="actp://project", mcpServers=[])["result"]["sessionId"]

    def catch_up(self):
        """Returns once all that was sent has been routed."""
        self.call("_test/unknown")


def repeated(count, method, /, **params):
    """So many requests, as lines."""
    return b"".join(rpc.request(number, method, params) + b"\n" for number in range(count))


def agent_writes(text, count):
    """A prompt that makes the test agent write `text` so many times, at once."""
    return "raw " + json.dumps(text * count)


def start_with_few_descriptors(server: Server, limit):
    """`limit` is the hard limit too, which the server cannot raise."""
    code = (
        "import os, resource, sys;"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    return server.start(command=[sys.executable, "-c", code, *ACTP])


@contextmanager
def idle_connections(server, count, first_words=b""):
    with ExitStack() as stack:
        for _ in range(count):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            idle.sendall(first_words)
        yield
