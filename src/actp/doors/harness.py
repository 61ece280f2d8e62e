"""The harness route: each WebSocket gets an agent process of its own, which ends with it."""

import asyncio

from aiohttp import web

from actp.config.harnesses import Harness
from actp.core.records import Link
from actp.doors.acp_messages import client_name
from actp.doors.acp_websocket import carry, protocol_token
from actp.errors import Refused
from actp.net.http import json_response
from actp.net.socket import offered_protocols
from actp.server.auth import token_from
from actp.server.context import Context, context, token_of
from actp.server.links import Caller

routes = web.RouteTableDef()

_admitting = asyncio.Lock()  # no other connection comes between counting and opening


def _harnesses(request: web.Request) -> list[str]:
    settings, token = context(request).settings, token_of(request)
    if not settings.harness_route:
        message = "the harness route is off; set `harness_route: true` in the server's settings"
        raise Refused(404, "not_found", message)
    if request.method != "GET":
        raise Refused(404, "not_found", "the harness route takes only GET")
    return sorted(agent.id for agent in token.usable(settings))


@routes.route("*", "/agent/v1/harnesses")
async def harnesses(request: web.Request) -> web.Response:
    return json_response({"configured": _harnesses(request)})


@routes.route("*", "/agent/v1/acp")
@token_from(protocol_token)
async def attach(request: web.Request) -> web.StreamResponse:
    try:
        link = await _admit(request)
    except Refused as refusal:
        return web.Response(status=refusal.status, text=f"{refusal}\n")
    return await carry(request, link)


async def _admit(request: web.Request) -> Link:
    server, name, known = context(request), request.query.get("harness", ""), _harnesses(request)
    if name not in known:
        message = f"unknown harness; add ?harness=NAME, with one of: {', '.join(known) or 'none'}"
        raise Refused(404, "unknown_harness", message)
    try:
        offered_protocols(request)
    except Refused as refusal:
        raise Refused(400, refusal.code, str(refusal)) from None
    if server.ending.done():
        raise Refused(503, "stopping", "the server is stopping; try again once it is back")
    token, client = token_of(request), client_name(request)
    async with _admitting:
        _check_room(server)
        return await server.links.open(Caller(token, name, client, resumable=False, private=True))


def _check_room(server: Context) -> None:
    """A place is free again only once its processes are gone."""
    limit = next((a.max_links for a in server.settings.agents if isinstance(a, Harness)), 0)
    owners = server.links.process_owners()
    taken = sum(k.private and (k.state != "left" or k.id in owners) for k in server.links.all())
    if limit and taken >= limit:
        message = f"all {limit} connections are in use; close one, or raise maxConnections"
        raise Refused(429, "too_many_links", message)
