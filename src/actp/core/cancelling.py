"""The way out of a turn whose agent ignores `session/cancel`: the session leaves that process."""

from actp.core import runs, sessions
from actp.core.board import Board
from actp.core.records import Run, Session
from actp.core.states import State
from actp.wire import rpc

CANCEL_GRACE_SECONDS = 6.0  # real agents take under a tenth of a second


def enforce(board: Board, session: Session) -> None:
    run = board.runs[session.run]
    if session.cancelled_at and not session.working:  # background work ends with no turn's end
        session.cancelled_at = 0.0
        board.wake(session.id)
    overdue = session.cancelled_at and board.now - session.cancelled_at >= CANCEL_GRACE_SECONDS
    if not overdue or run.state == "stopping":
        return
    # A turn that lost its rights must really end, whatever else the process is doing.
    forbidden = any(turn.outcome for turn in session.turns)
    if not forbidden and _others_need(board, run, session):
        words = (
            "The agent ignored the request to stop. Its process serves other sessions, so it may "
            "go on with that turn until they are done. This session continues in a new process."
        )
        _abandon(board, run, session, words)
        return
    words = "The agent ignored the request to stop, so its process was ended."
    _abandon(board, run, session, f"{words} The next prompt starts a new one.")
    runs.stop(board, run, "it went on with a turn that was cancelled")


def _others_need(board: Board, run: Run, stuck: Session) -> bool:
    """Whether another of its sessions is at work, or could not be revived."""
    others = [session for session in board.live_on(run) if session is not stuck]
    would_be_lost = not run.can_revive and any(other.prompted for other in others)
    return would_be_lost or any(_is_at_work(board, other) for other in others)


def _is_at_work(board: Board, session: Session) -> bool:
    return session.state != State.IDLE or board.has_working_subagent(session)


def _abandon(board: Board, run: Run, session: Session, words: str) -> None:
    """End its turns as cancelled, and ignore whatever the process goes on to say about it."""
    board.record_notice(session, words)
    for turn in session.turns:
        if request := board.requests.get(turn.id):
            board.delete(request)
            answer = rpc.result(request.client_id, {"stopReason": "cancelled"})
            board.send(board.links.get(request.link), answer)
    if "close" in run.abilities:
        runs.ask(board, run, "session/close", {"sessionId": session.agent_session_id})
    before = run.sessions
    sessions.take_off(board, session)
    run.abandoned += tuple(alias for alias in before if alias not in run.sessions)
