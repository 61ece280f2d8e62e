"""Sessions: making, watching, joining, reviving, closing and removing them."""

import re
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from actp.core import (
    choices,
    configuring,
    events,
    forwarded,
    questions,
    runs,
    slash_commands,
    turns,
)
from actp.core.board import Board
from actp.core.effects import Erase, Replay
from actp.core.records import Choices, Link, Outcome, Request, Run, Session, without
from actp.core.states import State
from actp.wire import rpc
from actp.wire.jsontext import Members, dig, encode, text, value
from actp.wire.rpc import RpcError

UNNAMED = "unnamed-"  # starts the alias of a session that is being made anew
MISSING_BEGINNING = (
    "The beginning of this session's history is not kept here; the agent still has it."
)
_NOT_FOUND = re.compile(r"not found|no rollout|unknown session|no such session|no session", re.I)


def is_not_found(error: Any) -> bool:
    code = dig(error, "code")
    if code in (rpc.METHOD_NOT_FOUND, rpc.LOGIN_NEEDED):
        return False
    return code == rpc.NOT_FOUND or bool(_NOT_FOUND.search(encode(error).decode(errors="replace")))


def state(board: Board, session: Session) -> str:
    """What users are shown: stopped, idle, running or waiting."""
    return board.open_state(session).value if session.run else State.STOPPED.value


# Making


def create(board: Board, link: Link, run: Run, alias: str, setup: Members) -> Session:
    """A session that the agent knows as `alias`, opening on `run`."""
    id = board.new_id()
    session = Session(
        id=id,
        agent=run.agent,
        # An agent that counts from 1 in each process must not hand out another user's session.
        client_session_id=f"{alias}~{id}" if board.named(run.agent, alias) else alias,
        agent_session_id=alias,
        state=State.OPENING,
        user=link.user,
        token=link.token,
        cwd=text(setup.get("cwd")),
        sandbox=run.sandbox,
        credentials=run.credentials,
        version=link.version,
        created_at=board.now,
        updated_at=board.now,
    )
    board.add(session)
    keep_setup(session, setup)
    _put_on(session, run)
    return session


def keep_setup(session: Session, setup: Members) -> None:
    once = ("sessionId", "cursorId", "replayFrom")
    session.setup = encode({key: item for key, item in setup.items() if key not in once})
    session.folders = tuple(value(setup.get("additionalDirectories")) or ())


def follow_subagent(board: Board, run: Run, parent: Session, update: Any) -> None:
    """Follow a `subagent_update`."""
    alias = text(update, "sessionId")
    if alias and alias not in run.sessions:
        _add_subagent(board, run, parent, alias)
    child = board.sessions.get(run.sessions.get(alias, 0))
    if child and child.parent and (activity := text(update, "state", "state")):
        child.activity = activity if activity in ("running", "requires_action") else "idle"
        board.follow_activity(child)


def _add_subagent(board: Board, run: Run, parent: Session, alias: str) -> None:
    root = board.root(parent)
    child = board.named(run.agent, alias)
    if child is None:
        child = Session(
            id=board.new_id(),
            agent=root.agent,
            client_session_id=alias,
            agent_session_id=alias,
            state=State.STOPPED,
            user=root.user,
            token=root.token,
            cwd=root.cwd,
            folders=root.folders,
            sandbox=root.sandbox,
            version=root.version,
            parent=root.id,
            created_at=board.now,
            updated_at=board.now,
        )
        board.add(child)
    if child.parent == root.id and child.state == State.STOPPED:
        board.move(child, State.OPENING)
        _put_on(child, run)
        board.move(child, State.IDLE)


def _put_on(session: Session, run: Run) -> None:
    session.run = run.id
    run.sessions = {**run.sessions, session.agent_session_id: session.id}


# Watching


def watch(board: Board, session: Session, link: Link) -> None:
    if link.state != "left" and link.id not in session.watchers:
        session.watchers += (link.id,)
        link.sessions += (session.id,)
        session.unattended_at = 0.0


def unwatch(board: Board, session: Session, link: Link) -> None:
    if link.id in session.watchers:
        for question in board.questions_in(session):
            questions.withdraw(board, question, link)
        session.watchers = without(session.watchers, link.id)
        link.sessions = without(link.sessions, session.id)


def why_not_shared(board: Board, session: Session, link: Link) -> str:
    """Why `link` cannot watch this session beside its other clients; empty if it can."""
    run = board.runs.get(session.run)
    if run and run.link == link.id:
        return ""
    if link.id not in session.watchers and (link.version != 1 or session.version != 1):
        return "only ACP v1 sessions can be shared"
    if link.private or (run and board.links[run.link].private):
        return "the harness route shares no sessions"
    return ""


def join(board: Board, session: Session, link: Link, client_id: bytes, *, replay: bool) -> None:
    """Answer a load or resume of a live session from our own records."""
    if replay:
        board.count_replay(link, session)
        if session.truncated:
            board.notify(link, session, MISSING_BEGINNING)
        board.outputs.append(Replay(session.id, link.id, link.marks))
    board.send(link, rpc.result(client_id, Raw(session.choices.offered)))
    watch(board, session, link)
    slash_commands.follow_reply(board, session, link)
    questions.ask_again(board, session, link)


# Opening


def revive(board: Board, session: Session, run: Run, setup: Members) -> None:
    """Open a session whose run is gone on `run`, with no client seeing it happen."""
    if not session.prompted:
        make_anew(board, session, run, setup)
        return
    ability = next((name for name in ("resume", "load") if name in run.abilities), "")
    if not ability:
        raise RpcError(
            rpc.INTERNAL_ERROR,
            f"the process of agent {session.agent} has ended, and that agent cannot load sessions. "
            "Start a new session; `actp sessions show` still has this one's history.",
        )
    begin_opening(board, session, run, replay_to=() if ability == "load" else None)
    runs.ask(
        board,
        run,
        f"session/{ability}",
        forwarded.with_shims(board, run, setup) | {"sessionId": session.agent_session_id},
        session.id,
    )


def make_anew(board: Board, session: Session, run: Run, setup: Members) -> None:
    """Agents do not store a session that was never prompted, so a new one takes its name."""
    board.move(session, State.OPENING)
    rename(session, run, f"{UNNAMED}{session.id}")
    session.replay_to = None
    session.prompted = False
    params: Members = {"mcpServers": []} | forwarded.with_shims(board, run, setup)
    runs.ask(board, run, "session/new", params, session.id)


def rename(session: Session, run: Run, alias: str) -> None:
    run.sessions = {other: id for other, id in run.sessions.items() if id != session.id}
    session.agent_session_id = alias
    _put_on(session, run)


def begin_opening(
    board: Board, session: Session, run: Run, replay_to: tuple[int, ...] | None
) -> None:
    if run.sessions.get(session.agent_session_id, session.id) != session.id:
        raise RpcError(
            rpc.INTERNAL_ERROR,
            f"agent {session.agent} gave this session's id to another one; start a new session",
        )
    board.move(session, State.OPENING)
    _put_on(session, run)
    session.replay_to = replay_to


def failed_to_open(board: Board, session: Session, problem: RpcError) -> None:
    family = _family(board, session)
    board.fail_held(session, problem)
    take_off(board, session)
    if session.adopting:
        for link in board.watchers(session):
            unwatch(board, session, link)
        board.outputs.append(Erase(session.id))
        for member in family:
            board.delete(member)


def failed_to_configure(board: Board, session: Session, request: Request, reason: str) -> None:
    """A session goes on without an option, but no prompt runs in a mode that nobody chose."""
    mode = choices.sets_mode(session.choices, request.method, request.params)
    option = text(request.params, "configId")
    if not mode and not configuring.guards_permissions(option):
        board.notify_watchers(session, f"Could not set {option or 'model'} again: {reason}")
        configuring.send_next(board, session)
        return
    board.report(events.ModeResetFailed(session, mode or option))
    refused = f"mode {mode}" if mode else f"option {option}"
    problem = RpcError(
        rpc.INTERNAL_ERROR,
        f"session refused: agent {session.agent} did not accept {refused}: {reason}",
    )
    session.choices = replace(session.choices, mode="")
    board.fail_held(session, problem)
    turns.abort(board, session, problem)
    close(board, session)


# Stopping


def _family(board: Board, session: Session) -> list[Session]:
    """The session and its live subagents' sessions."""
    run = board.runs.get(session.run)
    live = [board.sessions[id] for id in run.sessions.values()] if run else []
    return [session, *(child for child in live if child.parent == session.id)]


def take_off(board: Board, session: Session, outcome: Outcome = turns.CANCELLED) -> None:
    """The session is no longer live, and its turns end. Its next use revives it."""
    for turn in session.turns:
        if request := board.requests.get(turn.id):
            request.session = 0
    if session.working:
        session.activity = "idle"
        turns.end_all(board, session, outcome)
    questions.cancel_all(board, session)
    run = board.runs.get(session.run)
    for member in _family(board, session):
        board.move(member, State.STOPPED)
        member.run = 0
        member.activity = "idle"
    if run:
        run.sessions = {alias: id for alias, id in run.sessions.items() if board.sessions[id].run}
        slash_commands.forget(run, session)
    session.replay_to = None
    session.setup_requests = ()
    session.setup_outdated = False
    session.cancelled_at = 0.0
    configuring.restore(board, session)
    board.wake(session.id)


def close(board: Board, session: Session) -> None:
    """Have the agent let go of an open session."""
    run = board.runs[session.run]
    if "close" in run.abilities:
        board.move(session, State.CLOSING)
        session.setup_requests = ()
        runs.ask(board, run, "session/close", {"sessionId": session.agent_session_id}, session.id)
    else:
        take_off(board, session)


def remove(board: Board, session: Session, *, tell_agent: bool = False) -> None:
    """Forget all about an idle session but who owns its id."""
    if session.state == State.EXPIRED:
        return
    run = board.runs.get(session.run)
    if run and tell_agent:
        for ability in ("close", "delete"):
            if ability in run.abilities:
                runs.ask(board, run, f"session/{ability}", {"sessionId": session.agent_session_id})
    take_off(board, session)
    for link in board.watchers(session):
        unwatch(board, session, link)
    board.move(session, State.EXPIRED)
    session.truncated = True
    session.prompted = True  # so that the record is never dropped
    session.title = ""
    session.title_given = False
    session.naming = b""
    session.setup = b"{}"
    session.choices = Choices()
    session.last_turn = None
    session.job = None
    board.outputs.append(Erase(session.id))
