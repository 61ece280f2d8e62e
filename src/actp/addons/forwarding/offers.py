"""Finds a run's lasting listeners, and offers them to its clients that have `--forward ports`.

An offer is a stream to the client, which answers with the port that it listens on. The offer
stands until the stream ends.
"""

import asyncio
import time
from dataclasses import dataclass, field

from actp.core.records import Run
from actp.errors import StreamReset
from actp.server.context import Context
from actp.server.streams import StreamLink
from actp.system import listeners, networks
from actp.system.listeners import Listener
from actp.wire import forwarding

SCAN_SECONDS = 0.5
LASTING_SECONDS = 2.0
# Tests listen on ports that the system picks. Those must last longer to count.
FIRST_PICKED_PORT = 32768
PICKED_LASTING_SECONDS = 15.0
RESTART_SECONDS = 5.0  # an offer outlives its listener by this much, for a server that restarts
MAX_ANSWER_BYTES = 5


@dataclass
class _Port:
    listener: Listener
    first_seen: float
    last_seen: float
    offers: dict[StreamLink, asyncio.Task[None]] = field(default_factory=dict)

    @property
    def lasting(self) -> bool:
        picked = self.listener.port >= FIRST_PICKED_PORT
        needed = PICKED_LASTING_SECONDS if picked else LASTING_SECONDS
        return self.last_seen - self.first_seen >= needed

    def keep_only(self, clients: list[StreamLink]) -> None:
        for client in self.offers.keys() - clients:
            self.offers.pop(client).cancel()


class Offers:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._ports: dict[tuple[Run, int], _Port] = {}

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(SCAN_SECONDS)
                await self._scan()
                self._review()
        finally:
            for port in self._ports.values():
                port.keep_only([])

    async def _scan(self) -> None:
        server = self._server
        runs = [run for run in server.links.runs() if run.prompted_at and self._clients(run)]
        found = await asyncio.to_thread(lambda: list(map(_listeners_of, runs))) if runs else []
        now = time.monotonic()
        for run, listening in zip(runs, found, strict=True):
            for listener in listening:
                port = self._ports.setdefault((run, listener.port), _Port(listener, now, now))
                port.last_seen = now
        for key, port in list(self._ports.items()):
            if now - port.last_seen > (RESTART_SECONDS if port.offers else 0):
                self._ports.pop(key).keep_only([])

    def _clients(self, run: Run) -> list[StreamLink]:
        return self._server.forwarders(run, forwarding.PORTS)

    def _review(self) -> None:
        for (run, _), port in self._ports.items():
            clients = self._clients(run)
            port.keep_only(clients)
            for client in clients:
                if port.lasting and client not in port.offers and self._has_room(client):
                    offer = self._offer(client, run, port.listener)
                    port.offers[client] = asyncio.create_task(offer)

    def _has_room(self, client: StreamLink) -> bool:
        return sum(client in port.offers for port in self._ports.values()) < forwarding.MAX_OFFERS

    async def _offer(self, client: StreamLink, run: Run, listener: Listener) -> None:
        params = {"run": run.id, "host": listener.host, "port": listener.port}
        network = networks.own_network() if run.sandbox is None else ""
        try:
            with client.open(forwarding.PORTS, params | {"network": network}) as stream:
                answer = b""
                while len(answer) <= MAX_ANSWER_BYTES and (more := await stream.read()):
                    answer += more
                if answer.isdigit() and len(answer) <= MAX_ANSWER_BYTES and client.record:
                    words = _announcement(listener, int(answer))
                    self._server.links.notify(client.record, run, words)
                await stream.wait_reset()
        except StreamReset:
            pass


def _listeners_of(run: Run) -> list[Listener]:
    agent = listeners.agent_process(run.keeper_pid, run.name)
    return listeners.listeners(agent, run.prompted_at) if agent else []


def _announcement(listener: Listener, local: int) -> str:
    moved = "" if local == listener.port else f", since {listener.port} is not free on your machine"
    return f"Port {listener.port} ({listener.program}) is at http://localhost:{local}{moved}"
