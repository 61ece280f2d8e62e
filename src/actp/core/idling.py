"""Decides when a run is no longer needed, and when a turn has gone unwatched for too long."""

from actp.core import configuring, events, runs, turns
from actp.core.board import Board
from actp.core.records import Link, Run, Session

CANCEL_GRACE_SECONDS = 30.0  # from cancelling a turn that must end to stopping its agent


def links_of(board: Board, run: Run) -> list[Link]:
    """The links that would notice if the run were gone."""
    links = [link for session in board.live_on(run) for link in board.watchers(session)]
    owner = board.links.get(run.link)
    if owner is None or owner.state == "left":
        return links
    asking = (r for r in board.requests.values() if r.run == run.id and r.link == owner.id)
    return [*links, owner] if owner.home == run.id or any(asking) else links


def review_run(board: Board, run: Run) -> None:
    if run.state == "stopping":
        return
    links = links_of(board, run)
    live = board.live_on(run)
    for session in live:
        configuring.restore_if_due(board, session)
        _limit_unattended_work(board, session)
    if any(_defies_an_abort(board, session) for session in live):
        runs.stop(board, run, "it went on with a turn that was cancelled")
    elif _is_needed(board, run, live) or any(link.state == "attached" for link in links):
        board.needed_at[run.id] = board.now
    elif run.link and not links:
        runs.stop(board, run, "its clients had quit")
    elif board.now - board.needed_at.get(run.id, board.now) >= board.rules.server.idle_close:
        runs.stop(board, run, "it was idle, with no client attached")


def _is_needed(board: Board, run: Run, live: list[Session]) -> bool:
    if any(question.run == run.id for question in board.questions.values()):
        return True
    return bool(board.held_for(run.id)) or any(_is_busy(board, session) for session in live)


def _is_busy(board: Board, session: Session) -> bool:
    waited_for = bool(board.held_for(session.id))
    if session.watchers:
        return session.working or (session.in_transition and waited_for)
    return (session.working or waited_for) and _overdue(board, session) < CANCEL_GRACE_SECONDS


def _defies_an_abort(board: Board, session: Session) -> bool:
    aborted = any(turn.outcome for turn in session.turns)
    return aborted and board.now - session.cancelled_at >= CANCEL_GRACE_SECONDS


def _limit_unattended_work(board: Board, session: Session) -> None:
    if session.watchers or not (session.working or board.held_for(session.id)):
        session.unattended_at = 0.0
        return
    if board.questions_in(session) and _allowed_unattended(board, session):
        session.unattended_at = 0.0  # waiting for a person is not work
        return
    if not session.unattended_at:
        session.unattended_at = board.now
        board.report(events.TurnUnattended(session))
    if _overdue(board, session) >= 0 and session.cancelled_at < session.unattended_at:
        turns.cancel(board, session)


def _allowed_unattended(board: Board, session: Session) -> float:
    agent = board.rules.server.agent(session.agent)
    return agent.max_unattended if agent and agent.on_client_exit == "finish" else 0.0


def _overdue(board: Board, session: Session) -> float:
    """For how long it has worked unwatched past what is allowed. Negative before then."""
    unattended = board.now - (session.unattended_at or board.now)
    return unattended - _allowed_unattended(board, session)
