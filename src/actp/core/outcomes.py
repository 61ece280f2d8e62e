"""What came of a session's latest work, as users are shown it."""

from msgspec.structs import replace

from actp.acp.conversation import UNREPORTED_FAILURE, reports_failure
from actp.core.board import Board
from actp.core.records import JobReport, Outcome, Session
from actp.wire import rpc

UNANSWERED = "nobody answered the agent's question in time"
ENDINGS = ("done", "failed", "cancelled", "check_failed")
_SHOWN_STAGES = ("queued", "preparing", "checking")


def note_problem(session: Session, problem: str) -> None:
    session.turns = tuple(replace(turn, problem=problem) for turn in session.turns)


def follow_status(session: Session, update: object) -> None:
    """Follow a `session_info_update`."""
    failed = reports_failure(update)
    if failed:
        note_problem(session, UNREPORTED_FAILURE)
    elif failed is False and any(turn.problem == UNREPORTED_FAILURE for turn in session.turns):
        note_problem(session, "")


def outcome(board: Board, session: Session) -> str:
    """How it is going, or how it ended. Empty if the session has had no work."""
    if session.run and board.questions_in(session):
        return "needs_you"
    if job := board.job_of(session):
        return job.stage if job.stage in _SHOWN_STAGES else "running"
    if report := current_report(session):
        return report.outcome
    if session.working:
        return "running"
    return judge_last_turn(session)[0]


def failure(session: Session) -> str:
    """Why its latest work failed, if it did."""
    if report := current_report(session):
        return report.error
    return "" if session.working else judge_last_turn(session)[1]


def latest_turn(session: Session) -> int:
    turn = session.turns[-1] if session.turns else session.last_turn
    return turn.id if turn else 0


def current_report(session: Session) -> JobReport | None:
    """Its job's report, unless the session has had a turn since the job ended."""
    report = session.job
    if report and report.outcome and report.turn != latest_turn(session):
        return None
    return report


def judge_last_turn(session: Session) -> tuple[str, str]:
    turn = session.last_turn
    return judge(turn.outcome, turn.problem) if turn and turn.outcome else ("", "")


def judge(ended: Outcome, problem: str = "") -> tuple[str, str]:
    """One of ENDINGS, and the reason for a failure."""
    was_cancelled = ended.stop_reason == "cancelled" or ended.error_code == rpc.CANCELLED
    if was_cancelled and problem != UNANSWERED:
        return "cancelled", ended.error
    if ended.error or ended.error_code or problem:
        return "failed", ended.error or problem
    if ended.stop_reason != "end_turn":
        return "failed", f"the turn stopped early: {ended.stop_reason or 'no reason was given'}"
    return "done", ""
