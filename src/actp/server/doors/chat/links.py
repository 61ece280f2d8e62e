"""A phone's links: one for each session that it looks at, taken up again when it wakes.

They start no agent until one is needed. A sleeping phone's link stays for as long as something
depends on it, and then quits, so that a glance at a session does not count as watching it for days.
"""

import asyncio
from contextlib import AbstractAsyncContextManager

from actp import __version__
from actp.config.tokens import Token
from actp.core.board import Board
from actp.core.records import Link, Session
from actp.errors import Refused
from actp.server.attachment import Attachment
from actp.server.background import in_background
from actp.server.context import Context
from actp.server.hub import Hub
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import encode, text

CLIENT = "chat page"
REVIEW_SECONDS = 1.0
_INITIALIZE = {
    "protocolVersion": 1,
    "clientInfo": {"name": "actp-chat", "version": __version__},
    "clientCapabilities": {"elicitation": {"form": {}, "url": {}}, "session": {"notices": {}}},
}


def _open(hub: Hub, token: Token, agent: str) -> Link:
    """Raises Refused."""
    own = [link for link in _asleep(hub.board) if link.token == token.name]
    idle = [link for link in own if not _is_awaited(hub.board, link)]
    arguments = token, agent, CLIENT, lines.MAX_MESSAGE_BYTES, True, False
    while True:
        try:
            link = hub.open_link(*arguments, initialize=encode(_INITIALIZE))
            break
        except Refused as refusal:
            if refusal.code != "too_many_links" or not idle:
                raise
            hub.leave(idle.pop(0))
    with hub.step() as board:
        board.save(link).marks = link.notices = True
    return link


def attach(hub: Hub, token: Token, session: Session) -> Attachment:
    """This device's link to the session, taken from any older socket. Raises Refused."""
    for link in hub.board.watchers(session):
        if (link.token, link.client) == (token.name, CLIENT):
            acked = hub.engine.channels[link.id].acked
            return Attachment(hub, hub.resume_link(token, link.agent, link.secret, acked))
    return Attachment(hub, _open(hub, token, session.agent))


async def start_session(server: Context, token: Token, agent: str, cwd: str) -> str:
    """The new session's id. Its link waits for the page's socket.

    Raises Refused. Then, or if this is cancelled, the link has quit.
    """
    server.require_agent(token, agent)
    async with Attachment(server.hub, _open(server.hub, token, agent)) as attachment:
        try:
            return await _ask_for_session(attachment, cwd)
        except BaseException:
            server.hub.leave(attachment.link)
            raise


async def _ask_for_session(attachment: Attachment, cwd: str) -> str:
    await attachment.send(rpc.request(0, "session/new", {"cwd": cwd, "mcpServers": []}) + b"\n")
    async for data in attachment:
        for message in filter(None, map(rpc.parse, lines.split(data))):
            if message.method and message.id:
                await attachment.send(acp.unanswered(message.id, message.method) + b"\n")
            elif name := text(message.fields.get("result"), "sessionId"):
                return name
            elif not message.method:
                reason = text(message.fields.get("error"), "message")
                raise Refused(409, "not_started", reason or "the agent named no session")
    raise Refused(409, "not_started", attachment.link.ended)


def _asleep(board: Board) -> list[Link]:
    return [k for k in board.links.values() if k.client == CLIENT and k.state == "detached"]


def _is_awaited(board: Board, link: Link) -> bool:
    """Whether it has a turn running or waiting, or a question in front of it."""
    return (
        any(request.link == link.id for request in board.requests.values())
        or any(held.link == link.id for held in board.held.values())
        or any(link.id in question.asked.values() for question in board.questions.values())
    )


async def _let_go(hub: Hub) -> None:
    board = hub.board
    while True:
        await asyncio.sleep(REVIEW_SECONDS)
        for link in _asleep(board):
            overdue = board.now - link.since > board.rules.server.reopen_grace
            # An agent that the phone started is kept until `idle_close`, as a bridge's would be.
            has_agent = any(run.link == link.id for run in board.runs.values())
            if overdue and not has_agent and not _is_awaited(board, link):
                hub.leave(link)


def running(server: Context) -> AbstractAsyncContextManager[None]:
    return in_background(_let_go(server.hub))
