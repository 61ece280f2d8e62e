"""MCP servers that a client serves over ACP. Messages for one go to that client alone."""

from actp.core import questions
from actp.core.board import Board
from actp.core.records import Link, Run, Session
from actp.wire import rpc
from actp.wire.jsontext import Members, objects, text
from actp.wire.rpc import Message, RpcError

METHOD = "mcp/message"
MAX_SERVERS = 256  # that one link has declared; the oldest are forgotten
MAX_ID_CHARACTERS = 1024


def declare(link: Link, params: Members) -> None:
    """Remembers the servers in a client's request that sets a session up."""
    servers = objects(params.get("mcpServers"))
    ids = [text(server, "serverId") for server in servers if server.get("type") == "acp"]
    if new := [id for id in ids if 0 < len(id) <= MAX_ID_CHARACTERS]:
        link.mcp_servers = tuple(dict.fromkeys([*new, *link.mcp_servers]))[:MAX_SERVERS]


def route(board: Board, run: Run, message: Message, session: Session | None) -> None:
    link = _serving_link(board, run, text(message.params.get("serverId")), session)
    if message.id is None:
        board.send(link, message.line)
    elif link:
        questions.ask(board, run, message, None, link.id)
    else:
        reason = "the client that serves this MCP server is gone"
        board.send(run, rpc.error(message.id, RpcError(rpc.INTERNAL_ERROR, reason)))


def _serving_link(board: Board, run: Run, server: str, session: Session | None) -> Link | None:
    """The first of the run's clients that declared the server and has not quit. So an editor that
    is opened again takes the place of the one before it."""
    if not server:
        return board.links.get(run.link)
    if session:
        ids = list(session.watchers)
    else:
        ids = [run.link, *(id for each in board.live_on(run) for id in each.watchers)]
    links = [board.links[id] for id in ids if id in board.links]
    serving = [link for link in links if server in link.mcp_servers and link.state != "left"]
    return next(iter(serving), None)
