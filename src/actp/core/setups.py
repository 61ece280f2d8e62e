"""What a session is opened with, such as its MCP servers, and a client that brings another set-up.

Agents read a set-up only as they open a session, so a live one is closed and opened again for it.
"""

from contextlib import suppress

from actp.core import idling, sessions
from actp.core.board import Board
from actp.core.records import Link, Run, Session
from actp.wire.jsontext import Json, Members, dig, encode, members, objects, text, value
from actp.wire.rpc import RpcError

FIELDS = ("mcpServers", "additionalDirectories", "systemPrompt")
_ABOUT_ONE_REQUEST = ("traceparent", "tracestate", "baggage", "jetbrains")  # in `_meta`
_KEPT = "This session keeps the MCP servers and other set-up that it was opened with"


def _essence(setup: Members) -> Json:
    found = {key: item for key in FIELDS if (item := value(encode(setup.get(key))))}
    if isinstance(found.get("mcpServers"), list):
        found["mcpServers"].sort(key=encode)
    for key, item in (members(setup.get("_meta")) or {}).items():
        if key not in _ABOUT_ONE_REQUEST:
            found[f"_meta.{key}"] = value(encode(item))
    if instructions := dig(setup, "_meta", "jetbrains", "air", "customInstructions"):
        found["instructions"] = instructions
    return found


def has_none(link: Link, params: Members) -> bool:
    """Our own clients name no set-up, and mean the one that the session has."""
    return link.marks and not _essence(params)


def adds_only_servers(link: Link, params: Members) -> bool:
    """Whether one of our own clients names only MCP servers, as it does with `--mcp-config`."""
    return link.marks and set(_essence(params)) == {"mcpServers"}


def with_servers(stored: Members, params: Members) -> Members:
    """The session's set-up, in which the client's servers replace only those of their names."""
    both = [*objects(stored.get("mcpServers")), *objects(params["mcpServers"])]
    by_name = {text(server, "name"): server for server in both}
    kept = {key: item for key, item in stored.items() if key in (*FIELDS, "_meta")}
    return kept | {"mcpServers": list(by_name.values())}


def differs(session: Session, link: Link, params: Members) -> bool:
    stored = members(session.setup) or {}
    return not has_none(link, params) and _essence(params) != _essence(stored)


def offer(board: Board, session: Session, link: Link, params: Members) -> str:
    """A client joins with these parameters. Gives words for it, if they cannot apply now."""
    if differs(session, link, params):
        others = (other for other in board.watchers(session) if other is not link)
        if any(other.state == "attached" and not other.marks for other in others):
            return f"{_KEPT}, as another client has it open. Close it there, then load it again."
        if session.prompted and not board.runs[session.run].can_revive:
            return f"{_KEPT}, as its agent cannot load sessions. Start a new one to change that."
        sessions.keep_setup(session, params)
        session.setup_outdated = True
    if session.setup_outdated and not link.marks and is_at_work(board, session):
        return f"{_KEPT} until its work has ended. Yours applies from then on."
    return ""


def renew_if_due(board: Board, session: Session) -> bool:
    """Begin to close and reopen a session whose set-up is outdated, unless that ends work."""
    if not session.setup_outdated or is_at_work(board, session):
        return False
    run = board.runs[session.run]
    sessions.close(board, session)
    if not session.run:
        reopen(board, session, run)
    return True


def reopen(board: Board, session: Session, run: Run) -> None:
    """On the run that it was on, since Codex keeps a closed session locked for a while."""
    if run.state != "stopping":
        with suppress(RpcError):  # whoever uses it next is told
            sessions.revive(board, session, run, members(session.setup) or {})


def is_at_work(board: Board, session: Session) -> bool:
    in_turn = session.working or board.questions_in(session)
    return bool(in_turn or idling.background_work(board, board.runs[session.run]))
