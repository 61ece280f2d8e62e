"""Which ports a token reaches, and connections to them.

A token with no sandbox reaches this machine's loopback. Any token reaches the sandboxes of its user
that it could have started itself. In a sandbox that shares this machine's network, it reaches only
the ports that the sandbox's own processes listen on.
"""

import asyncio
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from actp.addons.forwarding.splice import splice
from actp.core.records import Run
from actp.errors import StreamReset
from actp.server.context import Context
from actp.server.streams import Stream
from actp.system import listeners, networks
from actp.wire import forwarding
from actp.wire.jsontext import encode

CONNECT_SECONDS = 10.0
SWEEP_SECONDS = 5.0

_Way = tuple[Callable[[int], socket.socket], list[str]]  # makes a socket; the hosts to try


class Dialler:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._networks: dict[str, networks.OtherNetwork] = {}  # by the run's name
        self._entering = asyncio.Lock()

    async def describe(self, stream: Stream) -> None:
        """Tells a client what it needs to know before it listens."""
        _check_allowed(stream)
        network = "" if stream.token.sandboxed else networks.own_network()
        await stream.write(encode({"network": network}))

    async def serve(self, stream: Stream) -> None:
        _check_allowed(stream)
        port = stream.params.get("port")
        if type(port) is not int or port not in forwarding.PORT_NUMBERS:
            raise StreamReset("bad_request", "a port is a number from 1 to 65535")
        with await self._connect(stream, port) as connection:
            await splice(stream, connection)

    async def _connect(self, stream: Stream, port: int) -> socket.socket:
        async with aclosing(self._ways(stream, port)) as ways:
            async for new_socket, hosts in ways:
                for host in hosts:
                    with suppress(OSError):
                        return await _connect_to(new_socket, host, port)
        name = self._server.rules.host
        place = f"in your sandboxes on {name}" if stream.token.sandboxed else f"on {name}"
        raise StreamReset("refused", f"nothing accepts connections on port {port} {place}")

    async def _ways(self, stream: Stream, port: int) -> AsyncGenerator[_Way, None]:
        """Yields the networks and addresses at which the port may be, likeliest first.

        The parameters `run` and `host` come from an offer, and only narrow or order these.
        """
        hosts = sorted(forwarding.LOOPBACKS, key=lambda host: host != stream.params.get("host"))
        sandboxes = self._server.links.sandboxes_of(stream.token)
        offering = [run for run in sandboxes if run.id == stream.params.get("run")]
        if not (stream.token.sandboxed or offering):
            yield socket.socket, hosts
        for run in offering or sandboxes:
            try:
                way = await self._way_into(run, port, hosts)
            except OSError:  # it has just ended
                continue
            yield way

    async def _way_into(self, run: Run, port: int, hosts: list[str]) -> _Way:
        async with self._entering:
            if run.name not in self._networks:
                agent = await asyncio.to_thread(listeners.agent_process, run.keeper_pid, run.name)
                if agent is None:
                    raise ProcessLookupError
                if networks.shares_our_network(agent.pid):
                    own = await asyncio.to_thread(listeners.listeners, agent, run.prompted_at)
                    return socket.socket, [each.host for each in own if each.port == port]
                self._networks[run.name] = await asyncio.to_thread(networks.OtherNetwork, agent.pid)
        return self._networks[run.name].new_socket, hosts

    async def close_unused_networks(self) -> None:
        """Lets go of the networks of runs that have ended."""
        try:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                for name in self._networks.keys() - {r.name for r in self._server.links.runs()}:
                    await asyncio.to_thread(self._networks.pop(name).close)
        finally:
            for network in self._networks.values():
                network.close()


def _check_allowed(stream: Stream) -> None:
    if forwarding.PORTS in stream.token.forbidden:
        raise StreamReset("forbidden", forwarding.refusal(stream.token.name, forwarding.PORTS))


async def _connect_to(
    new_socket: Callable[[int], socket.socket], host: str, port: int
) -> socket.socket:
    """Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if new_socket is socket.socket:
        connection = new_socket(family)
    else:
        connection = await asyncio.to_thread(new_socket, family)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
    except BaseException:
        connection.close()
        raise
    return connection
