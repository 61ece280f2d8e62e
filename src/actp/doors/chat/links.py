"""A phone's links: one for each session that it looks at, taken up again when it wakes."""

from contextlib import AbstractAsyncContextManager

from actp.config.tokens import Token
from actp.core.lifecycle import Caller
from actp.core.records import Link, Session
from actp.doors import own_links
from actp.errors import Refused
from actp.server.attachment import Attachment
from actp.server.context import Context
from actp.server.hub import Hub
from actp.system.background import in_background
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import text

DOOR, CLIENT = "chat", "chat page"
_INITIALIZE = own_links.initialize(DOOR, elicitation={"form": {}, "url": {}})


def _open(hub: Hub, token: Token, agent: str) -> Link:
    """At `max_links`, the device's idle links make room. Raises Refused."""
    own = [link for link in own_links.detached(hub.board, DOOR) if link.token == token.name]
    idle = own_links.idle(hub.board, own)
    while True:
        try:
            link = hub.open_link(Caller(token, agent, CLIENT, initialize=_INITIALIZE))
            return own_links.claim(hub, link, DOOR)
        except Refused as refusal:
            if refusal.code != "too_many_links" or not idle:
                raise
            hub.leave(idle.pop(0))


def attach(hub: Hub, token: Token, session: Session) -> Attachment:
    """This device's link to the session, taken from any older socket. Raises Refused."""
    for link in hub.board.watchers(session):
        if (link.token, link.door) == (token.name, DOOR):
            return Attachment(hub, own_links.take_up(hub, token, link))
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


def running(server: Context) -> AbstractAsyncContextManager[None]:
    for link in list(server.hub.board.links.values()):  # in an older journal they name no door
        said = link.client, text(link.initialize, "clientInfo", "name")
        if not link.door and said == (CLIENT, f"actp-{DOOR}"):
            own_links.claim(server.hub, link, DOOR)
    return in_background(own_links.let_go(server.hub, DOOR, keep_agents=True))
