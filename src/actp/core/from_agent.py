"""Routes what an agent writes: updates to watchers, questions to people, answers to who asked."""

import logging
from typing import Any

from msgspec import Raw

from actp.core import choices, questions, replies, runs, sessions
from actp.core.board import Board
from actp.core.records import Run, Session
from actp.core.sessions import UNNAMED
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import dig, encode, text
from actp.wire.rpc import Message, RpcError

log = logging.getLogger(__name__)

FOLLOWED_UPDATES = frozenset(
    f"{name}_update"
    for name in ("current_mode", "config_option", "session_info", "subagent", "state")
)
AGENT_TITLE_CHARACTERS = 200
LOGGED_NOISE_LINES = 20  # of each batch
MAX_EARLY_BYTES = 128 << 10  # of updates before a session's id is known, such as its commands


def receive(board: Board, run: Run, data: bytes) -> None:
    noise: list[bytes] = []
    for alias, kind, batch in rpc.scan(data, FOLLOWED_UPDATES):
        updates = bool(alias and run.link)
        for line in batch[:1] if updates else batch:  # a group of updates is routed in one go
            try:
                if updates:
                    _updates(board, run, alias, kind, batch)
                elif message := rpc.parse(line):
                    _message(board, run, message)
                elif line.strip():
                    noise.append(line)
                    _unfit(board, run, line)
            except Exception:  # a fault of ours must cost this message only, not the step
                log.exception("agent %s: could not route a message", run.agent)
    for line in noise[:LOGGED_NOISE_LINES]:
        log.warning("agent %s wrote a line that cannot be forwarded: %r", run.agent, line[:200])


def _updates(board: Board, run: Run, alias: str, kind: str, batch: list[bytes]) -> None:
    session = board.sessions.get(run.sessions.get(alias, 0))
    if session is None:  # such as one whose `session/new` is about to be answered
        if not any(board.sessions[id].alias.startswith(UNNAMED) for id in run.sessions.values()):
            board.send(board.links.get(run.link), *batch)
        _keep_for_transcript(board, run, batch)
        return
    root = board.root(session)
    if session.alias != session.name:
        batch = [_renamed(message, session).line for line in batch if (message := rpc.parse(line))]
    if root.replay_to is None:
        board.output(root.watchers, batch.copy(), root.id)
    else:
        board.output([id for id in root.replay_to if id in root.watchers], batch.copy())
    for line in batch if kind else ():
        _follow(board, run, session, kind, dig(line, "params", "update"))


def _keep_for_transcript(board: Board, run: Run, batch: list[bytes]) -> None:
    for request in board.requests.values():
        makes = request.run == run.id and request.link and request.method == "session/new"
        if makes and sum(map(len, request.early + batch)) <= MAX_EARLY_BYTES:
            board.save(request).early += batch


def _renamed(message: Message, session: Session) -> Message:
    return message if session.alias == session.name else message.with_params(sessionId=session.name)


def _follow(board: Board, run: Run, session: Session, kind: str, update: Any) -> None:
    if kind == "subagent_update":
        sessions.add_subagent(board, run, session, text(update, "sessionId"))
    elif kind == "session_info_update":
        board.save(session).title = text(update, "title")[:AGENT_TITLE_CHARACTERS] or session.title
    elif session.parent or session.replay_to is not None:
        return
    elif kind == "state_update" and session.version != 1:
        before, state = session.activity, text(update, "state")
        background = state == "idle" and dig(update, "background")
        board.save(session).activity = "background" if background else state
        if state == "idle" and before not in ("idle", "background"):
            session.stored = True
            sessions.end_turn(board, session, {"stopReason": text(update, "stopReason")})
    elif not session.opening:
        choices.announced(board.save(session).choices, update)
        _keep_mode_allowed(board, run, session)


def _keep_mode_allowed(board: Board, run: Run, session: Session) -> None:
    """Agents also switch modes by themselves, as on a slash command."""
    mode = session.choices.mode
    try:
        allows = board.grant(session).allows_mode
    except RpcError:
        return
    if mode and not allows(mode):
        session.steps = [choices.retreat(session.choices, allows)]
        sessions.report_mode_reset(board, session, mode)
        sessions.next_step(board, session)


def _message(board: Board, run: Run, message: Message) -> None:
    if not run.link:
        return runs.stop(board, run, "a spare must not speak first")
    if not message.method:
        return replies.receive(board, run, message)
    method, id, link = message.method, message.id, run.link
    if acp.acts_on_client(method) or message.ambiguous:
        return board.send(run, rpc.error(id, acp.refuse_on_client(method))) if id else None
    if method == acp.CANCEL_REQUEST:
        return questions.cancelled_by_agent(board, run, bytes(message.params.get("requestId", b"")))
    session = board.sessions.get(run.sessions.get(text(message.params.get("sessionId")), 0))
    root = board.root(session) if session else None
    if session:
        message = _renamed(message, session)
    if method == acp.ELICITATION and "requestId" in message.params:
        cause = board.requests.get(rpc.own_id(message.params["requestId"]))
        if cause and cause.run == run.id and cause.link:
            message = message.with_params(requestId=Raw(cause.client_id))
            root, link = None, cause.link  # only the client that made the request is asked
    if id is not None:
        return questions.ask(board, run, message, root, link)
    if root:
        return board.output(root.watchers, [message.line])
    return board.send(board.links.get(link), message.line)


def _unfit(board: Board, run: Run, line: bytes) -> None:
    """A message that is too long or malformed fails alone, and whoever waits for it is told."""
    if not line.startswith(lines.STUB_MARK) and not line.startswith(b'{"jsonrpc"'):
        return  # mere noise
    problem, envelope = rpc.why_unfit(line, lines.MAX_MESSAGE_BYTES), rpc.salvage(line)
    if envelope.id is not None and envelope.method:
        board.send(run, rpc.error(envelope.id, problem))
    elif envelope.id is not None and (stand_in := rpc.parse(rpc.error(envelope.id, problem))):
        replies.receive(board, run, stand_in)
    elif problem.code != rpc.PARSE_ERROR:
        named = [s for s in board.live_on(run) if encode(s.alias) in line]
        for session in named or board.live_on(run):
            for link in board.watchers(session):
                board.notify(link, session, f"From the agent, {problem}.")
