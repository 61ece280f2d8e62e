"""The Agent Host Protocol at /ahp. AHP clients take a snapshot of a channel, then apply actions.

connection   a socket, `initialize` and `reconnect`     client       subscriptions, the session list
methods      a client's requests                        actions      what a client dispatches
view         one session's two channels                 links        the ACP links that act for it
chat         transcript to actions                      reducer      actions to snapshots
content      messages and tool calls, both ways         outbox       numbering and replay
credentials  protected resources                        folders      the folder picker
protocol     codes, URIs and times
"""

from contextlib import AbstractAsyncContextManager
from functools import cache

from aiohttp import web

from actp.doors import own_links, viewers
from actp.doors.ahp.connection import Connection, Host
from actp.doors.ahp.links import DOOR
from actp.net.socket import offered_protocols
from actp.server.auth import token_from
from actp.server.context import Context, context, token_of
from actp.system.background import in_background

routes = web.RouteTableDef()


@cache
def _host(server: Context) -> Host:
    host = Host()
    server.control.listen(host.observe)
    return host


def running(server: Context) -> AbstractAsyncContextManager[None]:
    return in_background(own_links.expire(server, DOOR, keep_agents=False))


@routes.get("/ahp")
@token_from(lambda request: request.query.get("tkn", ""))
async def ahp_door(request: web.Request) -> web.StreamResponse:
    offered_protocols(request)  # refuses what is not a WebSocket
    server, token = context(request), token_of(request)
    with viewers.counted(server, token):
        return await Connection(server, _host(server), token).serve(request)
