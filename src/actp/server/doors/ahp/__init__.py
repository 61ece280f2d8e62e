"""The Agent Host Protocol at /ahp. AHP clients take a snapshot of a channel, then apply actions.

connection   a socket, `initialize` and `reconnect`     client       subscriptions, the session list
methods      a client's requests                        actions      what a client dispatches
view         one session's two channels                 links        the ACP links that act for it
chat         transcript to actions                      reducer      actions to snapshots
content      messages and tool calls, both ways         outbox       numbering and replay
credentials  protected resources                        folders      the folder picker
protocol     codes, URIs and times
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

from aiohttp import web

from actp.server.auth import token_from
from actp.server.context import Context, context, token_of
from actp.server.doors.ahp import links
from actp.server.doors.ahp.connection import LOOK_SECONDS, Connection, Host
from actp.server.hub import Hub
from actp.server.socket import offered_protocols

routes = web.RouteTableDef()


@cache
def _host(server: Context) -> Host:
    host = Host()
    server.hub.listeners.append(host.observe)
    return host


@asynccontextmanager
async def running(server: Context) -> AsyncIterator[None]:
    task = asyncio.create_task(_let_go(server.hub))
    try:
        yield
    finally:
        task.cancel()


async def _let_go(hub: Hub) -> None:
    """A link that no client has taken up quits once its work is done."""
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        lost_before = hub.board.now - hub.board.rules.server.reopen_grace
        links.drop_idle(hub, [k for k in links.detached(hub.board) if k.since <= lost_before])


@routes.get("/ahp")
@token_from(lambda request: request.query.get("tkn", ""))
async def ahp_door(request: web.Request) -> web.StreamResponse:
    offered_protocols(request)  # refuses what is not a WebSocket
    server = context(request)
    return await Connection(server, _host(server), token_of(request)).serve(request)
