"""The Agent Host Protocol at /ahp. AHP clients take a snapshot of a channel, then apply actions.

connection   a socket, `initialize` and `reconnect`
client       a client's subscriptions, and its session list
methods      a client's requests
actions      the actions that a client dispatches
view         one session's two channels
links        the ACP links that act for a client
chat         turns a transcript into actions
reducer      applies actions to snapshots
content      converts content between ACP and AHP
outbox       numbers actions, and replays them
credentials  protected resources
folders      the folder picker
protocol     codes, URIs and times
"""

from aiohttp import web

from actp.doors import own_links
from actp.doors.ahp.connection import AhpConnection, Host
from actp.doors.ahp.links import DOOR
from actp.doors.viewers import VIEWERS, Viewers
from actp.net.socket import offered_protocols
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature
from actp.system.background import in_background

routes = Routes()

_HOST = web.AppKey("ahp_host", Host)


def feature(server: Context, viewers: Viewers) -> Feature:
    host = Host()
    return Feature(
        routes=[routes],
        state={_HOST: host, VIEWERS: viewers},
        listener=host.observe,
        running=lambda: in_background(own_links.expire(server, DOOR, keep_agents=False)),
    )


@routes.get("/ahp")
@routes.token_from(lambda request: request.query.get("tkn", ""))
async def ahp_door(request: web.Request) -> web.StreamResponse:
    offered_protocols(request)  # refuses what is not a WebSocket
    server = context(request)
    token = token_of(request)
    with request.app[VIEWERS].counted(token):
        return await AhpConnection(server, request.app[_HOST], token).serve(request)
