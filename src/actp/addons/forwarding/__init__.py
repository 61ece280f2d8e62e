"""The server's side of `--forward`, `actp forward` and `actp login`.

dialling   which ports a token reaches, and connections to them
splice     copies between a stream and a socket
offers     finds a run's lasting listeners, and offers them to its clients
ssh_agent  takes a run's SSH_AUTH_SOCK to a client's agent
mcp        takes an agent's MCP shim to a client; `mcp_answers` stand in while there is none
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from actp.addons.forwarding import mcp
from actp.addons.forwarding.dialling import Dialler
from actp.addons.forwarding.offers import Offers
from actp.addons.forwarding.ssh_agent import SshAgents
from actp.server.context import Context
from actp.server.feature import Feature
from actp.system.background import in_background
from actp.wire import forwarding


def feature(server: Context) -> Feature:
    dialler = Dialler(server)
    ssh_agents = SshAgents(server)
    server.run_sockets.handlers[forwarding.SSH_AGENT] = ssh_agents.serve
    server.run_sockets.handlers[forwarding.MCP] = partial(mcp.serve, server)

    @asynccontextmanager
    async def running() -> AsyncIterator[None]:
        await server.run_sockets.recover(server.links.runs())
        try:
            async with (
                in_background(Offers(server).watch()),
                in_background(dialler.close_unused_networks()),
            ):
                yield
        finally:
            server.run_sockets.close()

    services = {forwarding.CONNECT: dialler.serve, forwarding.NETWORK: dialler.describe}
    return Feature(services=services, listener=ssh_agents.observe, running=running)
