"""Calls to the server's `copies` service. They block, and raise ActpError."""

import re
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from actp.client.bridge import Bridge
from actp.client.streams import BlockingStream
from actp.errors import ActpError, StreamReset
from actp.wire.jsontext import Json, text, value

T = TypeVar("T")

MAX_ANSWER_BYTES = 256 << 20


class Hello(NamedTuple):
    identity: str  # the same by whichever address the server is reached
    area: str  # the server's folder for this user's copies


class CopyService:
    def __init__(self, bridge: Bridge, agent: str, server: str) -> None:
        self.server = server
        self._bridge = bridge
        self._agent = agent
        self._hello: Hello | None = None
        self._hello_lock = threading.Lock()

    def call(self, op: str, use: Callable[[BlockingStream], T], **params: object) -> T:
        """After a restart of the server, `use` is called again with a new stream."""
        params |= {"op": op, "agent": self._agent}
        while True:
            try:
                with self._bridge.open_stream("copies", params) as stream:
                    return use(stream)
            except StreamReset as reset:
                if reset.code != "restarted":
                    raise
            except OSError as error:
                raise ActpError(f"cannot read or write the folder: {error}") from None

    def fetch(self, op: str, **params: object) -> bytes:
        return self.call(op, _read_all, **params)

    def ask(self, op: str, **params: object) -> Json:
        answer = value(self.fetch(op, **params))
        if not isinstance(answer, dict):
            raise ActpError(f"cannot read the answer of {self.server}; upgrade actp on both sides")
        return answer

    def hello(self) -> Hello:
        """Sends nothing about any folder."""
        with self._hello_lock:
            if self._hello is None:
                answer = self.ask("hello")
                hello = Hello(text(answer, "identity"), text(answer, "area"))
                if not (re.fullmatch(r"[0-9a-f]{32}", hello.identity) and hello.area):
                    raise ActpError(f"{self.server} did not say where it keeps copies")
                self._hello = hello
            return self._hello


def _read_all(stream: BlockingStream) -> bytes:
    answer = bytearray()
    while data := stream.read():
        answer += data
        if len(answer) > MAX_ANSWER_BYTES:
            raise ActpError(f"the answer is longer than {MAX_ANSWER_BYTES >> 20} MiB")
    return bytes(answer)
