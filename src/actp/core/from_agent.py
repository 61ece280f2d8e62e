"""Routes what an agent writes: updates to watchers, questions to people, answers to who asked."""

import logging
from collections.abc import Callable, Container
from itertools import compress
from typing import Any

from msgspec import Raw

from actp.core import (
    choices,
    configuring,
    events,
    logins,
    mcp,
    outcomes,
    questions,
    replies,
    runs,
    sessions,
    slash_commands,
    turns,
    usage,
)
from actp.core.board import Board
from actp.core.policy import Denied
from actp.core.records import Outcome, Request, Run, Session
from actp.core.states import State
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import dig, encode, text
from actp.wire.rpc import Message

log = logging.getLogger(__name__)

LOGGED_NOISE_LINES = 20  # of each batch
MAX_OPEN_QUESTIONS = 1000  # of one run
MAX_EARLY_BYTES = 128 << 10  # of updates before a session's id is known, such as its commands
_STATE_UPDATE = "state_update"
_CHANGES = {"current_mode_update", "config_option_update", "subagent_update", _STATE_UPDATE}
_FOLLOWED_UPDATES = _CHANGES | {"session_info_update", "usage_update", slash_commands.UPDATE}
_TOOL_UPDATES = {"tool_call", "tool_call_update"}
# How the kinds begin that show work. Between turns, agents also send titles, commands and usage.
_WORK = ("agent_", "tool_call", "plan", "terminal_", "session_message")
_MAKERS = ("session/new", "session/fork")
# The reply that makes a session is newer than these updates, if it has that field.
_SUPERSEDED_BY = {"current_mode_update": "modes", "config_option_update": "configOptions"}
_MESSAGE_STARTS = (lines.STUB_MARK, b'{"jsonrpc"')  # any other line is mere noise


def receive(board: Board, run: Run, data: bytes) -> None:
    noise: list[bytes] = []
    for alias, batch, kinds in rpc.by_session(data):
        if alias and run.link:
            _updates(board, run, alias, batch, kinds)
            continue
        for line in batch:
            if message := rpc.parse(line):
                _attempt(board, run, _message, message)
            elif (bare := rpc.without_terminal_noise(line)) != line and rpc.parse(bare):
                receive(board, run, bare + b"\n")
            elif line.strip():
                noise.append(line)
                if line.startswith(_MESSAGE_STARTS):
                    _attempt(board, run, _unfit, line)
    for line in noise[:LOGGED_NOISE_LINES]:
        log.warning("agent %s wrote a line that cannot be forwarded: %r", run.agent, line[:200])


def _attempt(board: Board, run: Run, route: Callable[..., None], *arguments: object) -> None:
    """A fault of ours must cost this message only, and leave nothing of it half done."""
    savepoint = board.savepoint()
    try:
        route(board, run, *arguments)
    except Exception:
        board.roll_back(savepoint)
        log.exception("agent %s: could not route a message", run.agent)


def _updates(board: Board, run: Run, alias: str, batch: list[bytes], kinds: list[str]) -> None:
    """A change of state may end a turn, and the mark of that must precede the next updates."""
    start = 0
    if _STATE_UPDATE in kinds:
        for end in (at for at, kind in enumerate(kinds, 1) if kind == _STATE_UPDATE):
            _attempt(board, run, _route_updates, alias, batch[start:end], kinds[start:end])
            start = end
    if start < len(batch):
        _attempt(board, run, _route_updates, alias, batch[start:], kinds[start:])


def _route_updates(
    board: Board, run: Run, alias: str, batch: list[bytes], kinds: list[str]
) -> None:
    if alias in run.abandoned:
        return
    session = board.sessions.get(run.sessions.get(alias, 0))
    if session is None:
        _keep_early(board, run, batch)
        return
    root = board.root(session)
    if session.agent_session_id != session.client_session_id:
        batch = [_renamed(message, session).line for message in map(rpc.parse, batch) if message]
    if root.replay_to is None:
        board.output(root.watchers, batch.copy(), root.id)
    else:
        board.output([id for id in root.replay_to if id in root.watchers], batch.copy())
    if root.state != State.OPENING and not _TOOL_UPDATES.isdisjoint(kinds):  # not a replay
        board.report(events.ToolsUpdated(root, _of_kinds(_TOOL_UPDATES, batch, kinds)))
    is_after_a_turn = root.state == State.IDLE and root.prompted and run.prompted_at
    if is_after_a_turn and any(kind.startswith(_WORK) for kind in kinds):  # not a greeting
        watch = board.watch_of(run)
        watch.spoke_at = board.now
        watch.turn_ended_at = board.now  # like a turn, such work can leave a command running
    if not _FOLLOWED_UPDATES.isdisjoint(kinds):
        _follow_all(board, run, session, batch, kinds)


def _of_kinds(wanted: Container[str], batch: list[bytes], kinds: list[str]) -> list[bytes]:
    return list(compress(batch, map(wanted.__contains__, kinds)))


def _makers(board: Board, run: Run) -> list[Request]:
    """The open requests whose answers name a new session, oldest first."""
    return [r for r in board.requests.values() if r.run == run.id and r.method in _MAKERS]


def _keep_early(board: Board, run: Run, batch: list[bytes]) -> None:
    """Clients drop an update for a session that they do not know, so it waits for the reply."""
    if makers := _makers(board, run):
        batch = [*makers[0].early, *batch]
        if sum(map(len, batch)) <= MAX_EARLY_BYTES:
            makers[0].early = tuple(batch)
            return
        makers[0].early = ()
    board.send(board.links.get(run.link), *batch)


def _reply(board: Board, run: Run, message: Message) -> None:
    request = board.requests.get(rpc.own_id(message.id))
    early: list[bytes] = []
    if request and request.method in _MAKERS:
        for maker in _makers(board, run):
            early += maker.early
            maker.early = ()
    replies.receive(board, run, message)
    if not early:
        return
    for alias, kind, batch in rpc.scan(lines.join(early), _SUPERSEDED_BY.keys()):
        session = board.sessions.get(run.sessions.get(alias, 0))
        if not (session and kind and dig(session.choices.offered, _SUPERSEDED_BY[kind])):
            receive(board, run, lines.join(batch))


def _renamed(message: Message, session: Session) -> Message:
    return (
        message
        if session.agent_session_id == session.client_session_id
        else message.with_params(sessionId=session.client_session_id)
    )


def _follow_all(
    board: Board, run: Run, session: Session, batch: list[bytes], kinds: list[str]
) -> None:
    """Agents repeat their commands, title and usage often, so only those that matter are read."""
    if commands := _of_kinds({slash_commands.UPDATE}, batch, kinds):
        slash_commands.remember(run, session, commands[-1])
    if not session.title_given:
        latest_first = reversed(_of_kinds({"session_info_update"}, batch, kinds))
        titles = (text(line, "params", "update", "title") for line in latest_first)
        session.title = next(filter(None, titles), session.title)[: acp.MAX_TITLE_CHARACTERS]
    for line, kind in zip(batch, kinds, strict=True):
        if kind in _CHANGES or (kind == "usage_update" and b"cost" in line):
            _follow(board, run, session, kind, dig(line, "params", "update"))
        elif kind == "session_info_update" and b"threadStatus" in line:
            outcomes.follow_status(session, dig(line, "params", "update"))


def _follow(board: Board, run: Run, session: Session, kind: str, update: Any) -> None:
    if kind == "subagent_update":
        sessions.follow_subagent(board, run, session, update)
    elif session.parent or session.replay_to is not None:
        return
    elif kind == "usage_update":
        usage.follow_cost(board, session, update)
    elif kind == _STATE_UPDATE:
        if session.version != 1:
            _follow_state(board, session, update)
    elif not session.in_transition or (session.state == State.CONFIGURING and session.working):
        _follow_choices(board, session, update)


def _follow_state(board: Board, session: Session, update: Any) -> None:
    state = text(update, "state")
    was_at_work = session.turns or session.activity not in ("idle", "background")
    session.activity = "background" if state == "idle" and dig(update, "background") else state
    if state == "idle" and was_at_work:
        session.stored = True
        turns.end_all(board, session, Outcome(text(update, "stopReason")), update)
    board.follow_activity(session)
    configuring.restore_if_due(board, session)


def _follow_choices(board: Board, session: Session, update: Any) -> None:
    """Agents also switch modes by themselves, as on a slash command."""
    session.choices = choices.after_agents_change(session.choices, update)
    try:
        configuring.reset_to_allowed(board, session)
    except Denied as problem:
        turns.abort(board, session, problem)


def _message(board: Board, run: Run, message: Message) -> None:
    if not run.link:
        runs.stop(board, run, "a spare must not speak first")
    elif not message.method:
        _reply(board, run, message)
    elif acp.acts_on_client(message.method) or message.ambiguous:
        if message.id:
            board.send(run, rpc.error(message.id, acp.refuse_on_client(message.method)))
    elif message.method == acp.CANCEL_REQUEST:
        questions.cancelled_by_agent(board, run, bytes(message.params.get("requestId", b"")))
    elif message.id is not None and _has_too_many_questions(board, run):
        reason = f"{MAX_OPEN_QUESTIONS:,} requests already wait for an answer"
        board.send(run, rpc.error(message.id, rpc.RpcError(rpc.INTERNAL_ERROR, reason)))
    else:
        _to_clients(board, run, message)


def _has_too_many_questions(board: Board, run: Run) -> bool:
    if len(board.questions) < MAX_OPEN_QUESTIONS:
        return False
    return sum(each.run == run.id for each in board.questions.values()) >= MAX_OPEN_QUESTIONS


def _to_clients(board: Board, run: Run, message: Message) -> None:
    alias = text(message.params.get("sessionId"))
    if alias in run.abandoned:
        if message.id is not None:
            board.send(run, acp.unanswered(message.id, message.method))
        return
    session = board.sessions.get(run.sessions.get(alias, 0))
    root = board.root(session) if session else None
    link = run.link
    if session:
        message = _renamed(message, session)
    if message.method == acp.ELICITATION and "requestId" in message.params:
        cause = board.requests.get(rpc.own_id(message.params["requestId"]))
        if cause and cause.run == run.id and cause.login:
            logins.asked_a_person(cause)
            if not cause.link and message.id is not None:  # nobody asked for this login
                board.send(run, acp.unanswered(message.id, message.method))
                return
        if cause and cause.run == run.id and cause.link:
            message = message.with_params(requestId=Raw(cause.client_id))
            root = None  # only the client that made the request is asked
            link = cause.link
    if message.method == mcp.METHOD:
        mcp.route(board, run, message, root)
    elif message.id is not None:
        questions.ask(board, run, message, root, link)
    elif root:
        board.output(root.watchers, [message.line])
    else:
        board.send(board.links.get(link), message.line)


def _unfit(board: Board, run: Run, line: bytes) -> None:
    """A message that is too long or malformed fails alone, and whoever waits for it is told."""
    problem = rpc.why_unfit(line, lines.MAX_MESSAGE_BYTES)
    envelope = rpc.salvage(line)
    if envelope.id is not None and envelope.method:
        board.send(run, rpc.error(envelope.id, problem))
    elif envelope.id is not None and (stand_in := rpc.parse(rpc.error(envelope.id, problem))):
        replies.receive(board, run, stand_in)
    elif problem.code != rpc.PARSE_ERROR:
        named = [s for s in board.live_on(run) if encode(s.agent_session_id) in line]
        for session in named or board.live_on(run):
            board.notify_watchers(session, f"From the agent, {problem}.")
