"""The HTTP API. api/openapi.yaml describes it."""

import asyncio
import os
from contextlib import suppress

from aiohttp import web

from actp import __version__
from actp.core.records import Session
from actp.errors import Refused
from actp.net.http import json_response
from actp.server.auth import Routes
from actp.server.context import TOKEN, context, token_of
from actp.server.sessions import MISSING_BEGINNING, Cursor, Page, Query, Sessions
from actp.server.status import describe_session
from actp.wire import acp, codecs
from actp.wire.jsontext import Json, encode

routes = Routes()
session_routes = Routes()  # the admin API serves these too, for every user
_SESSION = "/api/v1/agents/{agent}/sessions/{id}"

MAX_LIMIT = 1000  # sessions in one page


@routes.get("/health")
@routes.token_from(None)
async def health(request: web.Request) -> web.Response:
    return json_response({"ok": True})


@routes.get("/api/v1/info")
async def info(request: web.Request) -> web.Response:
    server = context(request)
    about = {
        "version": __version__,
        "wireVersions": list(codecs.CODECS),
        "promptTimeoutSeconds": int(server.settings.prompt_timeout),
        "sandboxed": token_of(request).sandboxed,
    }
    if server.settings.name:
        about["name"] = server.settings.name
    if server.public_url:
        about["publicUrl"] = server.public_url
    return json_response(about)


@routes.get("/api/v1/agents")
async def agents(request: web.Request) -> web.Response:
    server = context(request)
    token = token_of(request)
    workspaces = [
        {"name": space.name} | ({"default": True} if space.name == token.default_workspace else {})
        for space in token.granted(server.settings)
    ]
    usable = token.usable(server.settings)
    listed = [server.readiness.describe(agent) | {"workspaces": workspaces} for agent in usable]
    return json_response({"agents": listed})


def _session(request: web.Request) -> Session:
    agent = request.match_info["agent"]
    name = request.match_info["id"]
    return context(request).sessions.require(request.get(TOKEN), agent, name)


def list_query(request: web.Request) -> Query:
    """Raises Refused."""
    cursor = request.query.get("cursor")
    try:
        after = Cursor.parse(cursor) if cursor else None
    except ValueError:
        raise Refused(400, "bad_request", "cursor must be an answer's nextCursor") from None
    filters = {name: request.query.get(name, "") for name in ("agent", "prefix", "title", "user")}
    return Query(**filters, after=after)


def page_limit(request: web.Request) -> int | None:
    """Raises Refused."""
    written = request.query.get("limit")
    if written is None:
        return None
    with suppress(ValueError):
        if 1 <= int(written) <= MAX_LIMIT:
            return int(written)
    raise Refused(400, "bad_request", f"limit must be a whole number from 1 to {MAX_LIMIT}")


def _page_response(sessions: Sessions, page: Page) -> web.Response:
    body: Json = {"sessions": [describe_session(sessions, each) for each in page.sessions]}
    if page.next:
        body["nextCursor"] = str(page.next)
    return json_response(body)


@session_routes.get("/api/v1/sessions")
async def list_sessions(request: web.Request) -> web.StreamResponse:
    sessions = context(request).sessions
    token = request.get(TOKEN)
    query = list_query(request)
    limit = page_limit(request)
    if request.query.get("live") == "true":
        live = sessions.live(token, query)
        cursor = Cursor.of(live[limit - 1]) if limit and len(live) > limit else None
        return _page_response(sessions, Page(live[:limit], cursor))
    if limit is None:
        return await _stream_list(request, query)
    pages = [page async for page in sessions.pages(token, query, limit)]
    found = [session for page in pages for session in page.sessions]
    return _page_response(sessions, Page(found, pages[-1].next))


async def _stream_list(request: web.Request, query: Query) -> web.StreamResponse:
    sessions = context(request).sessions
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    if request.method == "HEAD":
        return response
    with suppress(ConnectionError):
        await response.write(b'{"sessions":[')
        separator = b""
        async for page in sessions.whole_list(request.get(TOKEN), query):
            if page:
                rows = [encode(describe_session(sessions, session)) for session in page]
                await response.write(separator + b",".join(rows))
                separator = b","
        await response.write(b"]}")
    return response


@session_routes.get(_SESSION + "/transcript")
async def transcript(request: web.Request) -> web.StreamResponse:
    sessions = context(request).sessions
    session = _session(request)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    with suppress(ConnectionError, Refused):
        if sessions.is_truncated(session):
            notice = acp.notice(session.client_session_id, MISSING_BEGINNING, understood=True)
            await response.write(notice + b"\n")
        for data in sessions.transcript(session):
            await response.write(data)
            await asyncio.sleep(0)  # a long history must not keep the loop to itself
        return response
    if request.transport:
        request.transport.abort()  # a clean end would pass a part off as the whole
    return response


@session_routes.post(_SESSION + "/cancel")
async def cancel(request: web.Request) -> web.Response:
    return json_response({"cancelled": context(request).sessions.cancel(_session(request))})


@session_routes.delete(_SESSION)
async def remove(request: web.Request) -> web.Response:
    server = context(request)
    session = _session(request)
    copy = server.copies.of_job(session)
    server.sessions.remove(session)
    if copy and not await server.copies.remove_if_spent(copy):
        return json_response({"removed": True, "keptCopy": os.path.basename(copy)})
    return json_response({"removed": True})
