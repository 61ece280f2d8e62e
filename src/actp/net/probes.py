"""Pings inside a WebSocket's output, so that a client shows life while it is still downloading.

A ping that is sent later waits behind all that the kernel and every proxy hold. These travel with
the data, between the fragments of a long message too, and each is answered as it is reached.
"""

from actp.wire import websocket
from actp.wire.websocket import PING, Frame

PROBE_BYTES = 64 << 10  # of output between two pings
_NUMBER_BYTES = 8


class Probes:
    """For the end that does not mask."""

    def __init__(self) -> None:
        self.sent = 0
        self._answered = 0
        self._unprobed_bytes = 0

    def encode(self, frames: list[Frame]) -> bytes:
        """The bytes to write."""
        parts = []
        whole: list[Frame] = []
        for frame in frames:
            size = len(frame[1])
            self._unprobed_bytes += size
            if self._unprobed_bytes < PROBE_BYTES or frame[0] >= websocket.CLOSE:
                whole.append(frame)
                continue
            parts.append(websocket.encode(whole))
            whole = []
            for fragment in websocket.encode_fragments(frame, PROBE_BYTES):
                self.sent += 1
                parts += (fragment, websocket.encode([(PING, self.sent.to_bytes(_NUMBER_BYTES))]))
            self._unprobed_bytes = 0
        parts.append(websocket.encode(whole))
        return b"".join(parts)

    def shows_progress(self, pong: bytes) -> bool:
        """Whether this pong answers a later ping than any before it."""
        number = int.from_bytes(pong)
        if not self._answered < number <= self.sent:
            return False
        self._answered = number
        return True
