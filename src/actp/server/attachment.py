"""A link for a door whose protocol has no numbers or acks: send it lines, and iterate over its own.

async with Attachment(hub, link) as attachment:
    await attachment.send(b'{"jsonrpc": ...}\\n')
    async for data in attachment: ...
"""

import asyncio
from typing import Self

from actp.core.records import Link
from actp.server.hub import Hub
from actp.wire.channel import Batch


class Attachment:
    """Make it with no `await` since the link was opened or resumed.

    Leaving the `with` is a lost socket: the link is detached, or, if it is not resumable, quits.
    """

    def __init__(self, hub: Hub, link: Link) -> None:
        self.link = link
        self.ended: tuple[str, str] | None = None  # the code and reason, once the server ends it
        self._hub = hub
        self._channel = hub.channel(link)
        self._channel.rewind(self._channel.acked)
        self._next: Batch | None = None
        self._given = self._channel.acked
        self._ready = asyncio.Event()
        hub.ports[link.id] = self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        self._hub.detach(self.link, self)
        self.end("", "")

    async def send(self, data: bytes) -> None:
        """Whole lines from the client. They are in the journal on return, unless the link ended."""
        await self._hub.writable.wait()
        if self.ended is None:
            self._hub.receive(self.link, data)
            await self._hub.writable.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """The next whole lines for the client. Asking acknowledges the previous ones."""
        self._channel.acknowledge(self._given)
        await asyncio.sleep(0)  # a long backlog must not keep the loop to itself
        self._hub.flush(self.link.id)
        while self._next is None and self.ended is None:
            self._ready.clear()
            await self._ready.wait()
        batch = self._next
        self._next = None
        if batch is None:
            raise StopAsyncIteration
        self._given = batch.last
        return batch.data

    # Port

    def flush(self) -> None:
        if self._next is None and self.ended is None:
            self._next = self._channel.take()
            self._ready.set()

    def tick(self) -> None:
        pass

    def pause(self, paused: bool) -> None:
        pass

    def end(self, code: str, message: str) -> None:
        self.ended = self.ended or (code, message)
        self._ready.set()
