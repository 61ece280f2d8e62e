"""Turns: each has an identity, an owner and an outcome, and is marked in the transcript."""

from typing import Any

from msgspec.structs import replace

from actp.core import configuring, events, questions, usage
from actp.core.board import Board
from actp.core.records import Held, Link, Outcome, Request, Session, Turn
from actp.wire import acp, rpc
from actp.wire.jsontext import Json, elements, text
from actp.wire.rpc import RpcError

TITLE_CHARACTERS = 80
MAX_NEWS = 20
NEWS_CHARACTERS = 4000
CANCELLED = Outcome(stop_reason="cancelled")


def label(request: Request | Held) -> str:
    """A client's own name for the session or turn that it asks for: what follows LABEL_SIGN in
    the request's id. So it is committed with the request, and never reaches the agent."""
    return text(request.client_id).partition(acp.LABEL_SIGN)[2]


def failure(problem: RpcError) -> Outcome:
    return Outcome(error_code=problem.code, error=str(problem))


def find(session: Session, id: int) -> Turn | None:
    return next((turn for turn in session.turns if turn.id == id), None)


def title_of(blocks: list[Any]) -> str:
    words = next(filter(None, (text(block, "text") for block in blocks)), "")
    return " ".join(words[: TITLE_CHARACTERS * 4].split())[:TITLE_CHARACTERS]


def awaits_baseline(board: Board, session: Session) -> bool:
    """Whether a prompt must wait while the server records how the session's folder stands."""
    if session.id not in board.baselines_due:
        return False
    board.report(events.BaselineAwaited(session))
    return True


def add_news(session: Session, words: str) -> None:
    session.news = (*session.news, words[:NEWS_CHARACTERS])[-MAX_NEWS:]


def take_news(session: Session, prompt: Any) -> Json:
    """Returns a `prompt` parameter with the session's pending notices added, and clears them.

    A slash command gets none, since more text would change what it means.
    """
    blocks = elements(prompt) if session.news else []
    if not blocks or text(blocks[0], "text").lstrip().startswith("/"):
        return {}
    words = "\n".join(acp.NOTICE_PREFIX + each for each in session.news)
    session.news = ()
    return {"prompt": [*blocks, {"type": "text", "text": f"\n\n{words}"}]}


def begin(board: Board, session: Session, link: Link, request: Request, prompt: Any) -> None:
    """Show the prompt to the other watchers, and keep it in the transcript. Raises Denied."""
    usage.admit_turn(board, session, link)
    turn = Turn(
        id=request.id,
        link=link.id,
        token=link.token,
        label=label(request),
        refuses=configuring.refuses(board, link),
    )
    session.turns += (turn,)
    if session.choices.set_for_next_turn:
        session.choices = replace(session.choices, set_for_next_turn=False)
    session.prompted = True
    session.token = link.token
    run = board.runs[session.run]
    run.prompted_at = run.prompted_at or board.now
    board.report(events.TurnBegan(session))
    _mark(board, session, turn, {"state": "started", "client": link.client})
    blocks = elements(prompt)
    if board.rules.server.audit.log_prompts:
        words = "\n".join(filter(None, (text(block, "text") for block in blocks)))
        board.report(events.PromptSent(link, session, words))
    if not session.title:
        session.title = title_of(blocks)
    if session.version == 1:  # in v2 the agent does this
        chunks = [
            acp.update(session.client_session_id, "user_message_chunk", content=b) for b in blocks
        ]
        others = [id for id in session.watchers if id != link.id or link.marks]
        board.output(others, chunks, session.id)
    board.follow_activity(session)


def end(board: Board, session: Session, turn: Turn, outcome: Outcome, report: Any = None) -> None:
    """`report` is the agent's message that ends it, which may state its usage."""
    usage.turn_ended(board, session, turn.token, report)
    outcome = turn.outcome or outcome
    session.turns = tuple(other for other in session.turns if other.id != turn.id)
    session.last_turn = replace(turn, outcome=outcome)
    _ended(board, session, turn, outcome)


def end_all(board: Board, session: Session, outcome: Outcome, report: Any = None) -> None:
    """Also ends work that an ACP v2 agent began with no prompt, which belongs to no turn."""
    if not session.turns:
        _ended(board, session, None, outcome)
    for turn in session.turns:
        end(board, session, turn, outcome, report)
        report = None  # it covers them all


def _ended(board: Board, session: Session, turn: Turn | None, outcome: Outcome) -> None:
    fields: Json = {"stopReason": outcome.stop_reason}
    if outcome.error_code:
        fields = {"error": {"code": outcome.error_code, "message": outcome.error}}
    _mark(board, session, turn, {"state": "ended", **fields})
    session.unattended_at = 0.0
    session.cancelled_at = 0.0
    board.watch_of(board.runs[session.run]).turn_ended_at = board.now
    board.report(events.TurnEnded(session))
    if any(other.outcome for other in session.turns):
        expect_end(board, session)
    board.follow_activity(session)
    board.wake(session.id)


def cancel(board: Board, session: Session) -> bool:
    """Cancel the running turn, as a client would. False if there is none."""
    if not session.working:
        return False
    line = rpc.notification("session/cancel", {"sessionId": session.agent_session_id})
    board.send(board.runs[session.run], line)
    expect_end(board, session)
    questions.cancel_all(board, session)
    return True


def expect_end(board: Board, session: Session) -> None:
    """The agent has been asked to cancel. `cancelling` steps in if it does not."""
    if session.turns or session.activity not in ("idle", "background"):
        session.cancelled_at = session.cancelled_at or board.now


def abort(board: Board, session: Session, problem: RpcError) -> None:
    """Cancel the session's turns, and fail their prompts now, whatever the agent goes on to say."""
    cancel(board, session)
    for turn in session.turns:
        request = board.requests.get(turn.id)
        if request and request.link:
            board.refuse(board.links.get(request.link), request.client_id, problem)
            request.link = 0
    session.turns = tuple(replace(turn, outcome=failure(problem)) for turn in session.turns)


def _mark(board: Board, session: Session, turn: Turn | None, fields: Json) -> None:
    session.updated_at = board.now
    params = {"sessionId": session.client_session_id, "time": board.now, **fields}
    if turn:
        params["turn"] = turn.id
        if turn.label:
            params["label"] = turn.label
    wanting = [link.id for link in board.watchers(session) if link.marks]
    board.output(wanting, [rpc.notification(acp.TURN_MARK, params)], session.id, mark=True)
