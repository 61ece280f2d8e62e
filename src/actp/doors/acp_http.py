"""ACP's Streamable HTTP transport: the client POSTs its messages, and reads ours as events.

Every message goes on the connection's stream, in order; a session's stream stays open and silent.
Split over several streams, a reply can overtake the updates that came before it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from actp.doors import acp_websocket
from actp.doors.acp_connection import DOOR, HttpConnection, Stream
from actp.doors.acp_messages import NO_BATCHES, client_name, is_batch, to_server
from actp.errors import Refused
from actp.net.http import read_body
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature
from actp.server.links import Caller
from actp.wire import lines, rpc
from actp.wire.jsontext import text

routes = Routes()

CONNECTION_HEADER = "Acp-Connection-Id"
SESSION_HEADER = "Acp-Session-Id"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache, no-transform",
    "X-Accel-Buffering": "no",  # nginx would hold events back
}


def feature(server: Context) -> Feature:
    return Feature(routes=[routes], running=partial(_running, server))


@asynccontextmanager
async def _running(server: Context) -> AsyncIterator[None]:
    """Take up the last server's connections, so that those which nobody comes back for expire."""
    for link in server.links.detached(DOOR):
        HttpConnection.recover(server, link)
    yield


def _connection(request: web.Request) -> HttpConnection:
    server = context(request)
    token = token_of(request)
    agent = request.match_info["agent"]
    server.links.require_agent(token, agent)
    if not (secret := request.headers.get(CONNECTION_HEADER)):
        message = f"send {CONNECTION_HEADER}, from the answer to a POST of `initialize`"
        raise Refused(400, "bad_request", message)
    link = server.links.by_secret(secret)
    if link is None or (link.door, link.token, link.agent) != (DOOR, token.name, agent):
        raise _gone("")
    if link.state == "detached":
        HttpConnection.recover(server, link)
    if not isinstance(connection := server.hub.ports.get(link.id), HttpConnection):
        raise _gone(link.ended)
    connection.touch(request)
    return connection


def _gone(reason: str) -> Refused:
    why = f" ({reason})" if reason else ""
    message = f"there is no such connection{why}. Initialize again, and load the session."
    return Refused(404, "unknown_connection", message)


@routes.post("/acp/{agent}")
async def post(request: web.Request) -> web.StreamResponse:
    context(request).links.require_agent(token_of(request), request.match_info["agent"])
    message = await _read_message(request)
    if message.method == "initialize" and message.id is not None:
        if CONNECTION_HEADER in request.headers:
            raise Refused(400, "bad_request", "this connection is initialized already")
        return await _initialize(request, message)
    named = text(message.params, "sessionId")
    claimed = request.headers.get(SESSION_HEADER)
    if named and claimed and named != claimed:
        raise Refused(400, "bad_request", f"{SESSION_HEADER} is not the message's sessionId")
    connection = _connection(request)
    if not await connection.send(to_server(message.line, connection.paths)):
        raise _gone(connection.link.ended)
    return web.Response(status=202)


async def _read_message(request: web.Request) -> rpc.Message:
    if request.content_type != "application/json":
        raise Refused(415, "unsupported_media_type", "send Content-Type: application/json")
    limit = lines.MAX_MESSAGE_BYTES
    too_large = f"a message may be {limit >> 20} MiB; send less at once"
    body = await read_body(request, limit, too_large)
    if is_batch(body):
        raise Refused(501, "not_implemented", str(NO_BATCHES))
    if (message := rpc.parse(body)) is None:
        raise Refused(400, "bad_request", "the body is not a JSON-RPC message")
    return message


async def _initialize(request: web.Request, message: rpc.Message) -> web.Response:
    server = context(request)
    agent = request.match_info["agent"]
    client = client_name(request)
    link = await server.links.open(Caller(token_of(request), agent, client))
    connection = HttpConnection.open(server, link)
    connection.touch(request)
    answer = await connection.initialize(Stream(request), to_server(message.line, connection.paths))
    if answer is None or answer.failed:
        server.hub.leave(link)  # its client will never come back for it
    if answer is None:
        raise Refused(503, "agent_unavailable", link.ended or "the agent did not answer")
    headers = {CONNECTION_HEADER: link.secret}
    return web.Response(body=answer.line, content_type="application/json", headers=headers)


@routes.get("/acp/{agent}", allow_head=False)
@routes.token_from(acp_websocket.protocol_token)
async def get(request: web.Request) -> web.StreamResponse:
    if request.headers.get("Upgrade", "").lower() == "websocket":
        return await acp_websocket.door(request, lines.MAX_MESSAGE_BYTES)
    if "text/event-stream" not in request.headers.get("Accept", "").lower():
        raise Refused(406, "not_acceptable", "open a WebSocket, or send Accept: text/event-stream")
    connection = _connection(request)
    stream = Stream(request)
    session = request.headers.get(SESSION_HEADER, "")
    cursor = request.headers.get("Last-Event-ID")
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 20):
        raise Refused(400, "bad_request", "Last-Event-ID must be the id of an event")
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    last = int(cursor) if cursor else None
    with connection.reading(stream, session, last), suppress(ConnectionError):
        await response.prepare(request)
        async for events in connection.events(stream, session):
            await response.write(events)
    return response


@routes.delete("/acp/{agent}")
async def delete(request: web.Request) -> web.Response:
    context(request).hub.leave(_connection(request).link)
    return web.Response(status=202)
