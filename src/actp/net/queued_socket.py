"""A WebSocket for an owner that awaits its frames."""

import asyncio
from collections import deque

from actp.net.socket import Socket
from actp.wire.websocket import Frame


class QueuedSocket(Socket):
    """Reads no more until its owner has emptied `unread`, so nobody can fill our memory."""

    def __init__(self, limit: int, *, masks: bool = False, probes: bool = False) -> None:
        super().__init__(limit, masks=masks, probes=probes)
        self.unread: deque[Frame] = deque()
        self._arrived = asyncio.Event()
        self.on_frames = self._queue

    def _queue(self, frames: list[Frame]) -> None:
        self.unread += frames
        self._arrived.set()
        self.pause(True)

    async def wait_for_frame(self) -> bool:
        """Returns True once `unread` has a frame, or False if it is empty and the socket gone."""
        while not self.unread:
            if self._lost.is_set():
                return False
            self._arrived.clear()
            self.pause(False)
            await self._arrived.wait()
        return True

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._arrived.set()
