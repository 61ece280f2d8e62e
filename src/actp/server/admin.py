"""The API behind `actp status`, `links`, `stop` and `restart`.

It has its own loopback port, which no tunnel or proxy carries, and its secret is in a file that
only the server's user can read.
"""

import hmac
import os

from aiohttp import web

from actp import __version__
from actp.core import lifecycle, questions
from actp.core.board import Board
from actp.errors import Refused
from actp.net.http import Handler, bearer, json_response, refusals
from actp.server import api, storage
from actp.server.context import CONTEXT, Context, context
from actp.server.features import features
from actp.server.hub import Hub
from actp.wire.jsontext import Json

routes = web.RouteTableDef()


def make_app(server: Context, secret: str) -> web.Application:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(bearer(request).encode(errors="replace"), secret.encode()):
            raise Refused(401, "unauthorized", "missing or invalid secret")
        return await handler(request)

    app = web.Application(middlewares=[refusals, check])
    app[CONTEXT] = server
    app.add_routes([*routes, *api.session_routes])
    for feature in features():
        app.add_routes(getattr(feature, "admin_routes", []))
    return app


def describe(server: Context) -> Json:
    hub, board = server.hub, server.hub.board
    return {
        "version": __version__,
        "pid": os.getpid(),
        "url": server.url,
        **{key: part() for key, part in server.status_parts.items()},
        "name": board.rules.host,
        "startedAt": server.started_at,
        "problem": hub.problem or storage.damage_note(server.settings.state_dir) or None,
        "agents": [
            {"error": "", "authHint": ""} | server.readiness.describe(agent)
            for agent in server.settings.agents
        ],
        "links": _links(hub),
        "runs": _runs(board),
        "sessions": api.list_sessions(board, None),
        "questions": _questions(board),
    }


def _links(hub: Hub) -> list[Json]:
    board = hub.board
    working = {r.link for r in board.requests.values() if r.method == "session/prompt"}
    return [
        {
            "id": link.label,
            "agent": link.agent,
            "token": link.token,
            "user": link.user,
            "client": link.client,
            "state": link.state,
            "since": link.since,
            "running": link.id in working,
            "backlogBytes": hub.engine.backlog_bytes(link.id),
        }
        for link in board.links.values()
        if link.state != "left" or link.id in working
    ]


def _runs(board: Board) -> list[Json]:
    return [
        {
            "id": run.name,
            "agent": run.agent,
            "token": run.token,
            "state": run.state,
            "spare": not run.link,
            "keeperPid": run.keeper_pid,
            "since": run.since,
        }
        for run in board.runs.values()
    ]


def _questions(board: Board) -> list[Json]:
    return [
        {
            "agent": board.runs[question.run].agent,
            "session": board.sessions[question.session].name if question.session else "",
            "method": question.method,
            "title": questions.title(question),
            "since": question.since,
        }
        for question in board.questions.values()
    ]


@routes.get("/status")
async def status(request: web.Request) -> web.Response:
    return json_response(describe(context(request)))


@routes.post("/{how:stop|restart}")
async def end_server(request: web.Request) -> web.Response:
    context(request).end(request.match_info["how"])
    return json_response({"ok": True})


@routes.post("/links/{id}/end")
async def end_link(request: web.Request) -> web.Response:
    label = request.match_info["id"]
    with context(request).hub.step() as board:
        links = [link for link in board.links.values() if link.label == label]
        if not links:
            raise Refused(404, "unknown_link", f"no link {label}; `actp status` lists them")
        lifecycle.end(board, links[0], "ended_by_admin", "ended by an operator")
    return json_response({"ok": True})
