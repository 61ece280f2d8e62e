"""Holds a stream of bytes back, at certain words, until some work is done."""

import asyncio
from collections.abc import Awaitable, Callable


class Gate:
    def __init__(
        self, word: bytes, work: Callable[[], Awaitable[None]], deliver: Callable[[bytes], None]
    ) -> None:
        """`work` must not raise."""
        self._word = word
        self._work = work
        self._deliver = deliver
        self._tail = b""  # the word may come in two pieces
        self._held: list[bytes] = []
        self._task: asyncio.Task[None] | None = None

    def feed(self, data: bytes) -> None:
        seam = self._tail + data[: len(self._word)]
        self._tail = (self._tail + data[-len(self._word) :])[1 - len(self._word) :]
        if self._task or self._word in seam or self._word in data:
            self._held.append(data)
            self._task = self._task or asyncio.create_task(self._release())
        else:
            self._deliver(data)

    def drop(self) -> None:
        """Forgets what is held, which the channel sends again on its next socket."""
        if self._task:
            self._task.cancel()
        self._task = None
        self._held = []

    async def _release(self) -> None:
        count = len(self._held)
        await self._work()
        held = self._held
        self._held = []
        self._task = None
        self._tail = b""
        for data in held[:count]:
            self._deliver(data)
        for data in held[count:]:
            self.feed(data)
