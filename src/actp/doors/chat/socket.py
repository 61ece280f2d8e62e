"""The page's WebSocket: JSON both ways, and no cut while a long message is on its way."""

import asyncio
import time
from collections.abc import AsyncIterator

from actp.acp.shapes import mapping
from actp.net.liveness import Liveness, Verdict
from actp.net.queued_socket import QueuedSocket
from actp.wire import websocket
from actp.wire.jsontext import Json, encode, value
from actp.wire.websocket import PING, TEXT, Frame

MAX_ACTION_BYTES = 4 << 20  # the script refuses a prompt that could pass it
PING_SECONDS = 10.0  # of silence
SILENCE_SECONDS = 20.0
CHECK_SECONDS = 1.0
# A script sees only whole messages, and would take the download of a long one for silence.
PIECE_CHARACTERS = 16 << 10
MORE_FOLLOWS = "+"  # starts each piece but the last, which starts with LAST_PIECE
LAST_PIECE = "="


class PageSocket(QueuedSocket):
    def __init__(self, *, in_pieces: bool) -> None:
        super().__init__(MAX_ACTION_BYTES, probes=True)
        self._in_pieces = in_pieces

    async def actions(self) -> AsyncIterator[Json]:
        """Ends when the socket is gone, after all that the page sent."""
        while await self.wait_for_frame():
            opcode, payload = self.unread.popleft()
            if opcode == TEXT:
                yield mapping(value(payload))
                await asyncio.sleep(0)

    async def send_json(self, message: Json) -> None:
        """Waits until the page has caught up."""
        data = websocket.as_text(encode(message))
        in_pieces = self._in_pieces and len(data) > PIECE_CHARACTERS
        self.send(_pieces(data.decode()) if in_pieces else [(TEXT, data)])
        await self.drained.wait()

    async def drop_when_silent(self) -> None:
        liveness = Liveness(time.monotonic(), silence=SILENCE_SECONDS, ping_after=PING_SECONDS)
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            now = time.monotonic()
            liveness.heard(now if self._paused else self.heard_at)
            verdict = liveness.check(now)
            if verdict is Verdict.DEAD:
                self.abort()
            elif verdict is Verdict.PING:
                self.send([(PING, b"")])


def _pieces(text: str) -> list[Frame]:
    frames = []
    for start in range(0, len(text), PIECE_CHARACTERS):
        end = start + PIECE_CHARACTERS
        mark = MORE_FOLLOWS if end < len(text) else LAST_PIECE
        frames.append((TEXT, (mark + text[start:end]).encode()))
    return frames
