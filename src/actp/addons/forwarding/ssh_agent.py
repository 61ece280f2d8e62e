"""Takes the requests on a run's SSH_AUTH_SOCK to the agent of a client that forwards one."""

import asyncio
from contextlib import suppress

from actp.core import events
from actp.core.records import Run
from actp.errors import StreamReset
from actp.server.context import Context
from actp.server.streams import Stream, StreamLink
from actp.wire import forwarding, ssh_agent

AWAY_POLL_SECONDS = 0.1
# A client that has gone to sleep still looks attached. Only signing may wait for a person.
ANSWER_SECONDS = 5.0


class SshAgents:
    def __init__(self, server: Context) -> None:
        self._server = server

    def observe(self, event: events.Event) -> None:
        """From the first time that a forwarding client uses a run, its requests come here."""
        if isinstance(event, events.SessionOpened | events.TurnBegan):
            run = self._server.links.run_of(event.session)
            if run and self._server.forwarders(run, forwarding.SSH_AGENT):
                self._server.run_sockets.take_over_ssh_agent(run)

    async def serve(
        self, run: Run, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """With no client to answer, it closes the connection, and ssh goes on without an agent."""
        client = await self._choose(run)
        if client is None:
            return
        with client.open(forwarding.SSH_AGENT) as stream:
            while True:
                head = await reader.readexactly(ssh_agent.HEAD_BYTES)
                request = head + await reader.readexactly(ssh_agent.body_size(head))
                writer.write(await _ask(stream, request))
                await writer.drain()

    async def _choose(self, run: Run) -> StreamLink | None:
        """The first client that is there and has keys; otherwise the last that is there."""
        clients = [c for c in self._server.forwarders(run, forwarding.SSH_AGENT) if c.attached]
        for client in clients[:-1]:
            with suppress(StreamReset), client.open(forwarding.SSH_AGENT) as stream:
                if ssh_agent.lists_keys(await _ask(stream, ssh_agent.LIST_KEYS)):
                    return client
        return clients[-1] if clients else None


async def _ask(stream: Stream, request: bytes) -> bytes:
    """Raises StreamReset, also as soon as the client is away."""
    loop = asyncio.get_running_loop()
    deadline = float("inf") if ssh_agent.is_signing(request) else loop.time() + ANSWER_SECONDS
    exchange = asyncio.create_task(_exchange(stream, request))
    try:
        while stream.link.attached and loop.time() < deadline:
            await asyncio.wait([exchange], timeout=AWAY_POLL_SECONDS)
            if exchange.done():
                return exchange.result()
        raise StreamReset("away", "the client is away")
    finally:
        exchange.cancel()


async def _exchange(stream: Stream, request: bytes) -> bytes:
    await stream.write(request)
    answer = b""
    while missing := ssh_agent.missing_bytes(answer):
        if not (more := await stream.read(missing)):
            raise StreamReset("closed", "the client's ssh-agent gave no answer")
        answer += more
    return answer
