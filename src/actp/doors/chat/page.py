"""The page, and the WebSocket on which it follows the list or one session.

The page itself holds no data. Its token stays in the browser's storage for this origin and is sent
by its script alone, so no other site can make the browser act with it.
"""

import asyncio
import re
import time
from contextlib import suppress
from importlib.resources import files

from aiohttp import web

from actp import pages
from actp.config.tokens import Token
from actp.doors import viewers
from actp.doors.acp_websocket import protocol_token
from actp.doors.chat import folders, links
from actp.doors.chat.log import Position
from actp.doors.chat.overview import Overview
from actp.doors.chat.receipts import RECEIPTS
from actp.doors.chat.session_view import SessionView, Visit
from actp.doors.chat.socket import PageSocket
from actp.errors import Refused
from actp.net.http import json_response
from actp.net.socket import offered_protocols
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.jobs.orders import MAX_RETRIES
from actp.system.background import in_background
from actp.wire import websocket
from actp.wire.folders import WORKSPACE_SCHEME
from actp.wire.jsontext import Json, text

routes = Routes()

PROTOCOL = "actp.chat"
POLL_SECONDS = 0.5  # between checks for changes that no line announces
FRAME_SECONDS = 0.06  # the least time between two frames
REST_FACTOR = 4  # rendering takes at most one part in this many of the server's time
KEEPALIVE_SECONDS = 4.0  # the script redials after three of these in silence
WORKER = "worker.js"


@routes.get("/chat")
@routes.token_from(None)
async def page(request: web.Request) -> web.Response:
    # Named up front, the scripts load in one round trip.
    names = sorted(file.name for file in (files(__package__) / "static").iterdir())
    scripts = [name for name in names if name.endswith(".js") and name != WORKER]
    values = {"static": "chat/static/", "scripts": scripts, "most_retries": MAX_RETRIES}
    html = pages.render(__package__, "chat.html", **values)
    return pages.html_response(html)


@routes.get("/chat/")
@routes.token_from(None)
async def page_with_slash(request: web.Request) -> web.Response:
    return web.Response(status=308, headers={"Location": "../chat"})


@routes.get("/chat/static/{name}")
@routes.token_from(None)
async def asset(request: web.Request) -> web.Response:
    return pages.asset_response(__package__, request.match_info["name"])


@routes.get(f"/chat/{WORKER}")
@routes.token_from(None)
async def worker(request: web.Request) -> web.Response:
    response = pages.asset_response(__package__, WORKER)
    response.headers["Service-Worker-Allowed"] = "../chat"
    return response


@routes.get("/chat/folders")
async def list_folders(request: web.Request) -> web.Response:
    workspace = request.query.get("workspace", "")
    folder = request.query.get("folder", "")
    workspaces = await folders.workspaces_of(context(request), token_of(request), workspace)
    return json_response(await asyncio.to_thread(folders.listing, workspaces, workspace, folder))


@routes.post("/chat/sessions")
async def new_session(request: web.Request) -> web.Response:
    server = context(request)
    token = token_of(request)
    body = await request.read()
    workspace = text(body, "workspace")
    folder = text(body, "folder")
    # The core checks it too, but in words that are meant for a command line.
    workspaces = await folders.workspaces_of(server, token, workspace)
    await asyncio.to_thread(folders.find, workspaces, workspace, folder)
    cwd = f"{WORKSPACE_SCHEME}{workspace}/{folder}".rstrip("/")
    starting = asyncio.create_task(links.start_session(server, token, text(body, "agent"), cwd))
    try:
        while request.transport:  # an agent that hangs must not hold a link for nobody
            await asyncio.wait([starting], timeout=POLL_SECONDS)
            if starting.done():
                return json_response({"session": starting.result()})
    finally:
        starting.cancel()
    raise Refused(409, "not_started", "the page did not wait for the agent")


@routes.get("/chat/socket", allow_head=False)
@routes.token_from(protocol_token)
async def follow(request: web.Request) -> web.StreamResponse:
    if PROTOCOL not in offered_protocols(request):
        raise Refused(426, "no_common_version", f"offer the subprotocol {PROTOCOL}")
    socket = PageSocket(in_pieces="pieces" in request.query)
    async with in_background(socket.drop_when_silent()):
        serving = asyncio.create_task(socket.serve(request, PROTOCOL))
        code = websocket.INTERNAL_ERROR
        try:
            with request.app[viewers.VIEWERS].counted(token_of(request)):
                await _serve(socket, request)
            code = websocket.NORMAL
        except Refused as refusal:
            await socket.send_json({"ended": {"code": refusal.code, "message": str(refusal)}})
            code = websocket.NORMAL
        finally:
            socket.close(code)
        return await serving


async def _serve(socket: PageSocket, request: web.Request) -> None:
    server = context(request)
    token = token_of(request)
    query = request.query
    view: SessionView | Overview
    if "session" in query:
        view = await SessionView.open(server, token, _read_visit(request), request.app[RECEIPTS])
    else:
        view = Overview(server, token, query.get("search", ""))
    tasks = [
        asyncio.create_task(_listen(socket, view)),
        asyncio.create_task(_send_changes(socket, view, server, token)),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()
        await view.close()


def _read_visit(request: web.Request) -> Visit:
    """Raises Refused for a page that an older release served, which could not show questions."""
    query = request.query
    if "sending" in query:
        raise Refused(409, "outdated", "actp was upgraded. Reload this page.")
    row = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", query.get("from", ""))
    return Visit(
        agent=query.get("agent", ""),
        session=query["session"],
        unsettled=list(filter(None, query.get("unsettled", "").split(","))),
        first_row=Position(int(row[1]), int(row[2])) if row else None,
    )


async def _listen(socket: PageSocket, view: SessionView | Overview) -> None:
    async for action in socket.actions():
        await view.act(action)


async def _send_changes(
    socket: PageSocket, view: SessionView | Overview, server: Context, token: Token
) -> None:
    """Send the keys of the view's state that have changed, and whatever is under `once`."""
    shown: Json = {}
    sent_at = time.monotonic()
    while viewers.is_in_force(token, server.rules.tokens, time.time()):
        view.changed.clear()
        began = time.monotonic()
        state = await view.render_state()
        spent = time.monotonic() - began
        changes = state.pop("once", {})
        changes |= {key: item for key, item in state.items() if shown.get(key) != item}
        if changes or began - sent_at >= KEEPALIVE_SECONDS:
            await socket.send_json(changes)
            shown = state
            sent_at = began
            await asyncio.sleep(min(max(FRAME_SECONDS, spent * REST_FACTOR), POLL_SECONDS))
        with suppress(TimeoutError):
            await asyncio.wait_for(view.changed.wait(), POLL_SECONDS)
    raise Refused(401, "unauthorized", "the token was revoked or has expired")
