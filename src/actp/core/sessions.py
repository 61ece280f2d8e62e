"""Sessions: making, watching, joining, reviving and closing them, and marking their turns."""

import re
from typing import Any

from msgspec import Raw

from actp.core import choices, events, questions, runs
from actp.core.board import Board
from actp.core.policy import Denied
from actp.core.records import Choices, Erase, Link, Replay, Request, Run, Session
from actp.wire import acp, rpc
from actp.wire.jsontext import Json, Members, dig, elements, encode, members, text, value
from actp.wire.rpc import RpcError

UNNAMED = "unnamed-"  # starts the alias of a session that is being made anew
LABEL_SIGN = "#actp:"
TITLE_CHARACTERS = 80
MISSING_BEGINNING = (
    "The beginning of this session's history is not kept here; the agent still has it."
)
_NOT_FOUND = re.compile(r"not found|no rollout|unknown session|no such session|no session", re.I)


def is_not_found(error: Any) -> bool:
    code = dig(error, "code")
    if code in (rpc.METHOD_NOT_FOUND, rpc.LOGIN_NEEDED):
        return False
    return code == rpc.NOT_FOUND or bool(_NOT_FOUND.search(encode(error).decode(errors="replace")))


def label(request: Request) -> str:
    """A client's own name for the session or turn that it asks for: what follows LABEL_SIGN in
    the request's id. So it is committed with the request, and never reaches the agent."""
    return text(request.client_id).partition(LABEL_SIGN)[2]


def create(board: Board, link: Link, run: Run, alias: str, setup: Members) -> Session:
    """A session that the agent knows as `alias`, live on `run`."""
    id = board.new_id()
    session = Session(
        id=id,
        agent=run.agent,
        # An agent that counts from 1 in each process must not hand out another user's session.
        name=f"{alias}~{id}" if board.named(run.agent, alias) else alias,
        alias=alias,
        user=link.user,
        token=link.token,
        cwd="",
        sandbox=run.sandbox,
        credentials=run.credentials,
        version=link.version,
        created_at=board.now,
        updated_at=board.now,
    )
    keep_setup(session, setup)
    put_on(board, session, run)
    return session


def keep_setup(session: Session, setup: Members) -> None:
    once = ("sessionId", "cursorId", "replayFrom")
    session.setup = encode({key: item for key, item in setup.items() if key not in once})
    session.cwd = text(setup.get("cwd")) or session.cwd
    session.folders = value(setup.get("additionalDirectories")) or []


def add_subagent(board: Board, run: Run, parent: Session, alias: str) -> None:
    root, child = board.root(parent), board.named(run.agent, alias)
    if not alias or alias in run.sessions or (child and (child.parent != root.id or child.run)):
        return
    child = child or Session(
        id=board.new_id(),
        agent=root.agent,
        name=alias,
        alias=alias,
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
    put_on(board, child, run)


def put_on(board: Board, session: Session, run: Run) -> None:
    board.save(session).run = run.id
    board.save(run).sessions[session.alias] = session.id


def take_off(board: Board, session: Session, outcome: Json | None = None) -> None:
    """The session is no longer live, and a turn in it ends. Its next use revives it."""
    if session.working:
        end_turn(board, session, outcome or {"stopReason": "cancelled"})
    for turn in session.turns:
        board.save(board.requests[turn]).session = 0
    for question in questions.of(board, session):
        questions.cancel(board, question)
    if run := board.runs.get(session.run):
        for alias, id in list(board.save(run).sessions.items()):
            if session.id in (id, board.sessions[id].parent):
                board.save(board.sessions[id]).run = 0
                del run.sessions[alias]
    board.save(session).opening, session.replay_to, session.steps = False, None, []
    session.turns, session.activity = [], "idle"
    board.wake(session)


def watch(board: Board, session: Session, link: Link) -> None:
    if link.state != "left" and link.id not in session.watchers:
        board.save(session).watchers.append(link.id)
        board.save(link).sessions.append(session.id)
        session.unattended_at = session.cancelled_at = 0.0


def unwatch(board: Board, session: Session, link: Link) -> None:
    if link.id in session.watchers:
        for question in questions.of(board, session):
            questions.withdraw(board, question, link)
        board.save(session).watchers.remove(link.id)
        board.save(link).sessions.remove(session.id)


def join(board: Board, session: Session, link: Link, client_id: bytes, *, replay: bool) -> None:
    """Answer a load or resume of a live session from our own records."""
    if replay:
        if session.truncated:
            board.notify(link, session, MISSING_BEGINNING)
        board.outputs.append(Replay(session.id, link.id, link.marks))
    board.send(link, rpc.result(client_id, Raw(session.choices.offered)))
    watch(board, session, link)
    questions.ask_again(board, session, link)


def revive(board: Board, session: Session, link: Link, run: Run) -> None:
    """Open a session whose run is gone on `run`, with no client seeing it happen."""
    setup = members(session.setup) or {}
    board.grant(link).check_setup("session/load", setup)
    ability = next((name for name in ("resume", "load") if name in run.abilities), "")
    if session.prompted and not ability:
        raise RpcError(
            rpc.INTERNAL_ERROR,
            f"the process of agent {session.agent} has ended, and that agent cannot load sessions. "
            "Start a new session; `actp sessions show` still has this one's history.",
        )
    if session.prompted:
        begin_opening(board, session, run, replay_to=[] if ability == "load" else None)
        runs.ask(board, run, f"session/{ability}", setup | {"sessionId": session.alias}, session.id)
    else:
        make_anew(board, session, run, setup)


def make_anew(board: Board, session: Session, run: Run, setup: Members) -> None:
    """Agents do not store a session that was never prompted, so a new one takes its name."""
    rename(board, session, run, f"{UNNAMED}{session.id}")
    session.opening, session.replay_to = True, None
    session.prompted = False
    runs.ask(board, run, "session/new", {"mcpServers": []} | setup, session.id)


def rename(board: Board, session: Session, run: Run, alias: str) -> None:
    if run.sessions.get(session.alias) == session.id:
        del run.sessions[session.alias]
    session.alias = alias
    put_on(board, session, run)


def begin_opening(board: Board, session: Session, run: Run, replay_to: list[int] | None) -> None:
    if run.sessions.get(session.alias, session.id) != session.id:
        raise RpcError(
            rpc.INTERNAL_ERROR,
            f"agent {session.agent} gave this session's id to another one; start a new session",
        )
    put_on(board, session, run)
    session.opening, session.replay_to = True, replay_to


def opened(board: Board, session: Session, result: Members) -> bool:
    """The agent has opened the session: set its choices. True if `result` was changed."""
    board.save(session).replay_to, session.adopting = None, False
    for option, params in list(session.choices.options.items()):
        try:
            board.grant(session).check_option(option, dig(params, "value"), set())
        except Denied:  # another token set it
            del session.choices.options[option]
    before = text(result.get("modes"), "currentModeId")
    session.steps = choices.opened(session.choices, result, board.grant(session).allows_mode)
    if before and not board.grant(session).allows_mode(before):
        report_mode_reset(board, session, before)
    changed = bool(session.steps)
    next_step(board, session)
    return changed


def report_mode_reset(board: Board, session: Session, refused: str) -> None:
    board.report(events.ModeReset(session, refused, session.choices.mode))


def next_step(board: Board, session: Session) -> None:
    """Make the next of the requests that set a session up. After the last, it is open."""
    board.save(session).opening = bool(session.steps)
    if not session.steps:
        return board.wake(session)
    method, params = session.steps.pop(0)
    named = (members(params) or {}) | {"sessionId": session.alias}
    runs.ask(board, board.runs[session.run], method, named, session.id).params = params
    return None


def step_failed(board: Board, session: Session, request: Request, reason: str) -> None:
    """A session goes on without an option, but no prompt runs in a mode that nobody chose."""
    mode = choices.sets_mode(session.choices, request.method, request.params)
    if not mode:
        what = text(request.params, "configId") or "model"
        for link in board.watchers(session):
            board.notify(link, session, f"Could not set {what} again: {reason}")
        return next_step(board, session)
    board.report(events.ModeResetFailed(session, mode))
    session.choices.mode = ""
    message = f"session refused: agent {session.agent} did not accept mode {mode}: {reason}"
    board.fail_held(session, RpcError(rpc.INTERNAL_ERROR, message))
    cancel(board, session)
    return close(board, session)


def failed_to_open(board: Board, session: Session, problem: RpcError) -> None:
    board.fail_held(session, problem)
    take_off(board, session)
    if session.adopting:
        for link in board.watchers(session):
            unwatch(board, session, link)
        board.outputs.append(Erase(session.id))
        for each in [s for s in board.sessions.values() if session.id in (s.id, s.parent)]:
            board.delete(each)


def close(board: Board, session: Session) -> None:
    """Have the agent let go of an idle session."""
    run = board.runs[session.run]
    if "close" not in run.abilities:
        return take_off(board, session)
    board.save(session).opening, session.steps = True, []
    runs.ask(board, run, "session/close", {"sessionId": session.alias}, session.id)
    return None


def remove(board: Board, session: Session, *, tell_agent: bool = False) -> None:
    """Forget all about an idle session but who owns its id."""
    run = board.runs.get(session.run)
    for ability in ("close", "delete") if tell_agent else ():
        if run and ability in run.abilities:
            runs.ask(board, run, f"session/{ability}", {"sessionId": session.alias})
    take_off(board, session)
    for link in board.watchers(session):
        unwatch(board, session, link)
    session.removed = session.truncated = session.prompted = True
    session.title, session.setup, session.choices = "", b"{}", Choices()
    board.outputs.append(Erase(session.id))


def state(board: Board, session: Session) -> str:
    if not session.run:
        return "stopped"
    return "waiting" if questions.of(board, session) else "running" if session.working else "idle"


# Turns


def begin_turn(board: Board, session: Session, link: Link, request: Request, prompt: Any) -> None:
    """Show the prompt to the other watchers, and keep it in the transcript."""
    board.save(session).prompted = True
    session.token, session.cancelled_at = link.token, 0.0
    labelled = {"label": name} if (name := label(request)) else {}
    _mark(board, session, {"state": "started", "client": link.client, **labelled})
    blocks = elements(prompt)
    if board.rules.server.audit.log_prompts:
        words = "\n".join(filter(None, (text(block, "text") for block in blocks)))
        board.report(events.PromptSent(link, session, words))
    if not session.title:
        words = next(filter(None, (text(block, "text") for block in blocks)), "")
        session.title = " ".join(words[: TITLE_CHARACTERS * 4].split())[:TITLE_CHARACTERS]
    if session.version == 1:
        session.turns.append(request.id)
        chunks = [acp.update(session.name, "user_message_chunk", content=b) for b in blocks]
        others = [id for id in session.watchers if id != link.id or link.marks]
        board.output(others, chunks, session.id)
    elif session.activity == "idle":
        session.activity = "prompted"


def failure(problem: RpcError) -> Json:
    """The outcome of a turn that failed."""
    return {"error": {"code": problem.code, "message": str(problem)}}


def end_turn(board: Board, session: Session, outcome: Json) -> None:
    """`outcome` has a `stopReason` or an `error`."""
    _mark(board, board.save(session), {"state": "ended", **outcome})
    session.unattended_at = 0.0
    board.report(events.TurnEnded(session))
    board.wake(session)


def cancel(board: Board, session: Session) -> bool:
    """Cancel the running turn, as a client would. False if there is none."""
    if not session.working:
        return False
    line = rpc.notification("session/cancel", {"sessionId": session.alias})
    board.send(board.runs[session.run], line)
    board.save(session).cancelled_at = board.now
    for question in questions.of(board, session):
        questions.cancel(board, question)
    return True


def _mark(board: Board, session: Session, fields: Json) -> None:
    session.updated_at = board.now
    line = rpc.notification(acp.TURN_MARK, {"sessionId": session.name, "time": board.now, **fields})
    wanting = [link.id for link in board.watchers(session) if link.marks]
    board.output(wanting, [line], session.id, mark=True)
