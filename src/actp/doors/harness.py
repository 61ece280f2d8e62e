"""The harness route: each WebSocket gets an agent process of its own, which ends with it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from actp.config.harnesses import Harness
from actp.core.records import Link
from actp.doors.acp_messages import client_name
from actp.doors.acp_websocket import carry, protocol_token
from actp.errors import Refused
from actp.net.http import json_response
from actp.net.socket import offered_protocols
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature
from actp.server.links import Caller

routes = Routes()

EXIT_SECONDS = 8.0  # a keeper kills a stubborn agent after 5
POLL_SECONDS = 0.02

# Held so that no other connection comes between counting and opening.
_ADMITTING = web.AppKey("harness_admitting", asyncio.Lock)


def feature(server: Context) -> Feature:
    running = partial(_running, server)
    return Feature(routes=[routes], state={_ADMITTING: asyncio.Lock()}, running=running)


@asynccontextmanager
async def _running(server: Context) -> AsyncIterator[None]:
    yield
    if server.ending.result() == "leave":
        await _end_connections(server)


async def _end_connections(server: Context) -> None:
    """Waits for their processes, since a keeper stays until a server has seen its agent exit."""
    private = [link for link in server.links.all() if link.private]
    for link in private:
        server.hub.leave(link)
    with suppress(TimeoutError):
        async with asyncio.timeout(EXIT_SECONDS):
            while server.links.process_owners().intersection(link.id for link in private):
                await asyncio.sleep(POLL_SECONDS)


def _harnesses(request: web.Request) -> list[str]:
    settings = context(request).settings
    token = token_of(request)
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
@routes.token_from(protocol_token)
async def attach(request: web.Request) -> web.StreamResponse:
    try:
        link = await _admit(request)
    except Refused as refusal:
        return web.Response(status=refusal.status, text=f"{refusal}\n")
    # `acpremote mirror` names only its WebSocket library.
    may_be_mirror = "websockets/" in request.headers.get("User-Agent", "")
    return await carry(request, link, offers_resume=not may_be_mirror)


async def _admit(request: web.Request) -> Link:
    server = context(request)
    name = request.query.get("harness", "")
    known = _harnesses(request)
    if name not in known:
        message = f"unknown harness; add ?harness=NAME, with one of: {', '.join(known) or 'none'}"
        raise Refused(404, "unknown_harness", message)
    try:
        offered_protocols(request)
    except Refused as refusal:
        raise Refused(400, refusal.code, str(refusal)) from None
    if server.ending.done():
        raise Refused(503, "stopping", "the server is stopping; try again once it is back")
    token = token_of(request)
    client = client_name(request)
    async with request.app[_ADMITTING]:
        _check_capacity(server)
        return await server.links.open(Caller(token, name, client, resumable=False, private=True))


def _check_capacity(server: Context) -> None:
    """Raises Refused at the limit. A connection counts until its processes have exited."""
    limit = next((a.max_links for a in server.settings.agents if isinstance(a, Harness)), 0)
    owners = server.links.process_owners()
    private = [link for link in server.links.all() if link.private]
    taken = sum(link.state != "left" or link.id in owners for link in private)
    if limit and taken >= limit:
        message = f"all {limit} connections are in use; close one, or raise maxConnections"
        raise Refused(429, "too_many_links", message)
