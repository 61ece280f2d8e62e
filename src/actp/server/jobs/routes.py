"""The HTTP API of jobs. api/openapi.yaml describes it."""

import asyncio
import time

from aiohttp import web

from actp.errors import Refused
from actp.net.http import json_response, read_body
from actp.server.auth import Routes
from actp.server.context import TOKEN, Context, context, token_of
from actp.server.feature import Feature
from actp.server.jobs import orders
from actp.server.status import describe_session
from actp.system.background import in_background

MAX_BODY_BYTES = 24 << 20
MAX_WAIT_SECONDS = 60
POLL_SECONDS = 0.05

routes = Routes()
outcome_routes = Routes()  # the admin API serves these too, for every user


@routes.post("/api/v1/agents/{agent}/jobs")
async def start(request: web.Request) -> web.Response:
    server = context(request)
    token = token_of(request)
    too_large = f"a job may have {MAX_BODY_BYTES >> 20} MiB"
    wanted = orders.parse(await read_body(request, MAX_BODY_BYTES, too_large))
    sessions = await server.jobs.start(token, request.match_info["agent"], wanted)
    listed = [describe_session(server.sessions, session) for session in sessions]
    return json_response({"sessions": listed})


@outcome_routes.get("/api/v1/agents/{agent}/sessions/{id}/outcome")
async def outcome(request: web.Request) -> web.Response:
    server = context(request)
    named = request.get(TOKEN), request.match_info["agent"], request.match_info["id"]
    session = server.sessions.require(*named)
    before = server.sessions.outcome(session)
    deadline = time.monotonic() + _seconds_to_wait(request)
    while not server.jobs.has_ended(session) and server.sessions.outcome(session) == before:
        if time.monotonic() >= deadline or server.ending.done():
            break
        await asyncio.sleep(POLL_SECONDS)
    session = server.sessions.require(*named)
    return json_response(await server.jobs.describe(session, request.get(TOKEN)))


def _seconds_to_wait(request: web.Request) -> int:
    written = request.query.get("wait", "0")
    if written not in map(str, range(MAX_WAIT_SECONDS + 1)):
        message = f"wait must be a whole number from 0 to {MAX_WAIT_SECONDS}"
        raise Refused(400, "bad_request", message)
    return int(written)


def feature(server: Context) -> Feature:
    runner = server.jobs.runner
    return Feature(
        routes=[routes, outcome_routes],
        admin_routes=list(outcome_routes),
        listener=runner.observe,
        running=lambda: in_background(runner.run()),
    )
