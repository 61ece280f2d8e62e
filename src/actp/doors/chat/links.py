"""A phone's links: one for each session that it looks at, taken up again when it wakes."""

from contextlib import AbstractAsyncContextManager

from actp.acp.client import Client, Request
from actp.acp.shapes import string
from actp.config.tokens import Token
from actp.core.records import Link, Session
from actp.doors import own_links
from actp.errors import Refused
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.links import Caller
from actp.system.background import in_background
from actp.wire import acp, lines
from actp.wire.jsontext import Json, encode, text

DOOR = "chat"
CLIENT = "chat page"
QUESTION_CLOSED = "That question was already answered or withdrawn."
_INITIALIZE = own_links.initialize(DOOR, forms=True)


async def _open(server: Context, token: Token, agent: str) -> Link:
    """At `max_links`, the device's idle links make room. Raises Refused."""
    caller = Caller(token, agent, CLIENT, initialize=_INITIALIZE)
    while True:
        try:
            return await own_links.open_for(server, caller, DOOR)
        except Refused as refusal:
            own = [link for link in server.links.detached(DOOR) if link.token == token.name]
            idle = server.links.idle(own)
            if refusal.code != "too_many_links" or not idle:
                raise
            server.hub.leave(idle[0])


def _own_link(server: Context, token: Token, session: Session) -> Link | None:
    watchers = server.sessions.watchers(session)
    return next((link for link in watchers if link.token == token.name and link.door == DOOR), None)


async def attach(server: Context, token: Token, session: Session) -> Attachment:
    """This device's link to the session, taken from any older socket. Raises Refused."""
    own = _own_link(server, token, session)
    if own is None:
        opened = await _open(server, token, session.agent)
        own = _own_link(server, token, session)  # another tab may have been quicker
        if own is None:
            return Attachment(server.hub, opened)
        server.hub.leave(opened)
    return Attachment(server.hub, server.links.take_up(token, own))


async def answer(
    server: Context, token: Token, session: Session, question: int, result: Json
) -> None:
    """Answer without a page, and without taking the link from one. Raises Refused."""
    own = _own_link(server, token, session)
    port = server.hub.ports.get(own.id) if own else None
    if isinstance(port, Attachment):
        await _answer_on(server, port, question, result)
        return
    async with await attach(server, token, session) as attachment:
        server.sessions.subscribe(attachment.link, session, "answering", replay=False)
        await _answer_on(server, attachment, question, result)


async def _answer_on(server: Context, attachment: Attachment, question: int, result: Json) -> None:
    if question not in [each.id for each in server.sessions.questions()]:
        raise Refused(410, "question_closed", QUESTION_CLOSED)
    await server.sessions.answer(attachment, question, result)


async def start_session(server: Context, token: Token, agent: str, cwd: str) -> str:
    """The new session's id. Its link waits for the page's socket.

    Raises Refused. Then, or if this is cancelled, the link has quit.
    """
    async with Attachment(server.hub, await _open(server, token, agent)) as attachment:
        try:
            return await _ask_for_session(attachment, cwd)
        except BaseException:
            server.hub.leave(attachment.link)
            raise


async def _ask_for_session(attachment: Attachment, cwd: str) -> str:
    client = Client()
    call = client.request("session/new", {"cwd": cwd, "mcpServers": []})
    await attachment.send(client.take_output())
    async for data in attachment:
        for message in map(client.receive, lines.split(data)):
            if isinstance(message, Request):  # there is no page yet that could show it
                await attachment.send(acp.unanswered(encode(message.id), message.method) + b"\n")
        if call.error:
            raise Refused(409, "not_started", call.error.message)
        if call.done:
            if name := string(call.result().get("sessionId")):
                return name
            raise Refused(409, "not_started", "the agent named no session")
    raise Refused(409, "not_started", attachment.link.ended)


def running(server: Context) -> AbstractAsyncContextManager[None]:
    for link in server.links.all():  # in an older journal they name no door
        said = link.client, text(link.initialize, "clientInfo", "name")
        if not link.door and said == (CLIENT, f"actp-{DOOR}"):
            server.links.assign(link, DOOR, door_is_client=True)
    return in_background(own_links.expire(server, DOOR, keep_agents=True))
