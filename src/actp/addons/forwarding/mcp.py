"""Joins an agent's shim to the client that runs its MCP server. The shim does all recovering."""

import asyncio
import math
import time
from contextlib import suppress

from actp.addons.forwarding.mcp_answers import MAX_ANSWERS_BYTES, Answers
from actp.core.records import Run
from actp.errors import StreamReset
from actp.server.context import Context
from actp.server.streams import READ_BYTES, Stream, StreamLink
from actp.wire import forwarding
from actp.wire.jsontext import Json
from actp.wire.mcp_tunnel import UNKNOWN_SERVER, control, read_control

POLL_SECONDS = 0.25
TAKEOVER_SECONDS = 5.0  # that a client may be away before another takes its place
ASK_AGAIN_SECONDS = 5.0  # a client that had no such server
_HELLO_FIELDS = ("name", "id", "process", "received")


async def serve(
    server: Context, run: Run, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        first = read_control(await reader.readline()) or {}
    except ValueError:  # too long
        return
    answers = Answers(server.settings.state_dir, run, first)
    if first.get("kind") == "hello":
        await _Relay(server, run, reader, writer).serve(first, answers)
    elif first.get("kind") == "remember":
        try:
            await reader.readexactly(MAX_ANSWERS_BYTES)
        except asyncio.IncompleteReadError as whole:
            await asyncio.to_thread(answers.save, whole.partial)


class _Relay:
    def __init__(
        self, server: Context, run: Run, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._server = server
        self._run = run
        self._reader = reader
        self._writer = writer
        self._asked_at: dict[StreamLink, float] = {}

    async def serve(self, hello: Json, answers: Answers) -> None:
        params = {key: hello.get(key) for key in _HELLO_FIELDS}
        said_away = False
        while not self._reader.at_eof():
            if client := self._next_client():
                self._asked_at[client] = time.monotonic()
                if await self._carry(client, params):
                    return
                continue
            if not said_away:
                said_away = True
                await self._tell("away", answers=await asyncio.to_thread(answers.load))
            await asyncio.sleep(POLL_SECONDS)

    def _clients(self) -> list[StreamLink]:
        return self._server.forwarders(self._run, forwarding.MCP)

    def _next_client(self) -> StreamLink | None:
        now = time.monotonic()
        for client in self._clients():
            if now - self._asked_at.get(client, -math.inf) < ASK_AGAIN_SECONDS:
                continue
            if client.attached:
                return client
            if now - client.away_since < TAKEOVER_SECONDS:
                return None
        return None

    async def _tell(self, kind: str, **fields: object) -> None:
        self._writer.write(control(kind, **fields) + b"\n")
        await self._writer.drain()

    async def _carry(self, client: StreamLink, params: Json) -> bool:
        """Until either end or the client's socket is gone. False if it has no such server."""
        stream = client.open(forwarding.MCP, params)
        upward = asyncio.create_task(self._to_client(stream))
        downward = asyncio.create_task(self._to_shim(stream))
        try:
            while client.attached and client in self._clients():
                await asyncio.wait([downward], timeout=POLL_SECONDS)
                if downward.done():
                    return downward.result()
            return True
        finally:
            # A call that waited in the stream might run long after the shim had failed it.
            stream.reset("away", "the connection was lost")
            upward.cancel()
            downward.cancel()

    async def _to_client(self, stream: Stream) -> None:
        with suppress(StreamReset):
            with suppress(OSError):
                while data := await self._reader.read(READ_BYTES):
                    await stream.write(data)
            stream.write_eof()  # the agent is done with this process, so the client ends it

    async def _to_shim(self, stream: Stream) -> bool:
        try:
            while data := await stream.read():
                with suppress(OSError, RuntimeError):  # the shim is gone; the client ends next
                    self._writer.write(data)
                    await self._writer.drain()
        except StreamReset as reset:
            if reset.code == "failed":
                await self._tell("ended", reason=str(reset))
            return reset.code != UNKNOWN_SERVER
        return True
