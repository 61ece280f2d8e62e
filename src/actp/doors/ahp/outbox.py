"""What goes to one client: numbered, written in batches, and kept a little for `reconnect`."""

import asyncio
from collections import deque

from msgspec import Raw

from actp.net.socket import Socket
from actp.wire import rpc, websocket
from actp.wire.jsontext import Json, encode

REPLAY_BYTES = 1 << 20  # a client that missed more gets snapshots
BATCH_BYTES = 256 << 10  # then write at once: only the socket can tell that a client is behind


class Outbox:
    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.seq = 0
        self._frames: list[websocket.Frame] = []
        self._frame_bytes = 0
        self._kept: deque[tuple[int, str, bytes]] = deque()
        self._kept_bytes = 0

    def send(self, message: bytes) -> None:
        if not self._frames:
            asyncio.get_running_loop().call_soon(self.flush)
        self._frames.append((websocket.TEXT, websocket.as_text(message)))
        self._frame_bytes += len(message)
        if self._frame_bytes >= BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        frames = self._frames
        self._frames = []
        self._frame_bytes = 0
        self.socket.send(frames)

    def notify(self, method: str, params: object) -> None:
        self.send(rpc.notification(method, params))

    def act(self, channel: str, action: Json, origin: Json | None = None) -> None:
        self.seq += 1
        envelope = {"channel": channel, "action": action, "serverSeq": self.seq}
        encoded = encode(envelope | {"origin": origin} if origin else envelope)
        self._kept.append((self.seq, channel, encoded))
        self._kept_bytes += len(encoded)
        while self._kept_bytes > REPLAY_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[2])
        self.notify("action", Raw(encoded))

    def reject(self, channel: str, action: Json, origin: Json, reason: str) -> None:
        envelope = {"channel": channel, "action": action, "serverSeq": self.seq, "origin": origin}
        self.notify("action", envelope | {"rejectionReason": reason})

    def replay(self, after: int, channels: set[str]) -> list[Raw] | None:
        """The actions since number `after`, or None if they are not all kept."""
        if not self.seq - len(self._kept) <= after <= self.seq:
            return None
        return [Raw(data) for seq, on, data in self._kept if seq > after and on in channels]
