"""The HTTP API. api/openapi.yaml describes it."""

from contextlib import suppress

from aiohttp import web

from actp import __version__
from actp.config.tokens import Token
from actp.core import sessions
from actp.core.board import Board
from actp.core.policy import unknown_session
from actp.core.records import Session
from actp.errors import Refused
from actp.net.http import json_response
from actp.server.auth import token_from
from actp.server.context import TOKEN, context, token_of
from actp.wire import acp, codecs
from actp.wire.jsontext import Json
from actp.wire.rpc import RpcError

routes = web.RouteTableDef()
session_routes = web.RouteTableDef()  # the admin API serves these too, for every user
_SESSION = "/api/v1/agents/{agent}/sessions/{id}"


@routes.get("/health")
@token_from(None)
async def health(request: web.Request) -> web.Response:
    return json_response({"ok": True})


@routes.get("/api/v1/info")
async def info(request: web.Request) -> web.Response:
    settings, public_url = context(request).settings, context(request).public_url
    return json_response(
        ({"name": settings.name} if settings.name else {})
        | ({"publicUrl": public_url} if public_url else {})
        | {
            "version": __version__,
            "wireVersions": list(codecs.CODECS),
            "promptTimeoutSeconds": int(settings.prompt_timeout),
            "sandboxed": token_of(request).sandboxed,
        }
    )


@routes.get("/api/v1/agents")
async def agents(request: web.Request) -> web.Response:
    server, token = context(request), token_of(request)
    workspaces = [
        {"name": space.name} | ({"default": True} if space.name == token.default_workspace else {})
        for space in token.granted(server.settings)
    ]
    usable = token.usable(server.settings)
    listed = [server.readiness.describe(agent) | {"workspaces": workspaces} for agent in usable]
    return json_response({"agents": listed})


def is_visible(board: Board, token: Token | None, session: Session) -> bool:
    """With no token, the caller is this machine's owner."""
    try:
        allowed = token is None or board.rules.grant(token.name, session.agent).may_use(session)
    except RpcError:
        return False
    return allowed and not (session.parent or session.removed or session.adopting)


def list_sessions(board: Board, token: Token | None) -> list[Json]:
    visible = [session for session in board.sessions.values() if is_visible(board, token, session)]
    return [
        {
            "id": session.name,
            "agent": session.agent,
            "user": session.user,
            "title": session.title,
            "cwd": session.cwd,
            "state": sessions.state(board, session),
            "watchers": sum(link.state == "attached" for link in board.watchers(session)),
            "createdAt": session.created_at,
            "updatedAt": session.updated_at,
        }
        for session in sorted(visible, key=lambda session: -session.updated_at)
    ]


def _session(request: web.Request) -> Session:
    board, name = context(request).hub.board, request.match_info["id"]
    session = board.named(request.match_info["agent"], name)
    if session is None or not is_visible(board, request.get(TOKEN), session):
        raise Refused(404, "unknown_session", str(unknown_session(name)))
    return session


@session_routes.get("/api/v1/sessions")
async def all_sessions(request: web.Request) -> web.Response:
    return json_response(
        {"sessions": list_sessions(context(request).hub.board, request.get(TOKEN))}
    )


@session_routes.get(_SESSION + "/transcript")
async def transcript(request: web.Request) -> web.StreamResponse:
    hub, session = context(request).hub, _session(request)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    with hub.reading(), suppress(ConnectionError):
        if session.truncated:
            notice = acp.notice(session.name, sessions.MISSING_BEGINNING, understood=True)
            await response.write(notice + b"\n")
        for data in hub.engine.journal.transcript(session.id):
            await response.write(data)
        return response
    if request.transport:
        request.transport.abort()  # a clean end would pass a part off as the whole
    return response


@session_routes.post(_SESSION + "/cancel")
async def cancel(request: web.Request) -> web.Response:
    with context(request).hub.step() as board:
        return json_response({"cancelled": sessions.cancel(board, _session(request))})


@session_routes.delete(_SESSION)
async def remove(request: web.Request) -> web.Response:
    session = _session(request)
    if session.working or session.opening:
        message = "the session is at work; stop it with `actp sessions cancel`, then try again"
        raise Refused(409, "session_busy", message)
    with context(request).hub.step() as board:
        sessions.remove(board, session, tell_agent=True)
    return json_response({"removed": True})
