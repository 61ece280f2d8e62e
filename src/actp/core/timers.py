"""What happens by the clock, and when the server starts."""

from contextlib import suppress

from actp.core import idling, jobs, lifecycle, logins, questions, replies, runs, slash_commands
from actp.core.board import Board
from actp.core.states import State
from actp.wire.rpc import INTERNAL_ERROR, RpcError

RESUME_SECONDS = 7 * 24 * 3600.0
MAX_DORMANT_LINKS = 256  # for each token
ORPHANED_MESSAGE_SECONDS = 3600.0
WRITEBACK_SECONDS = 60.0  # by then the system has put a commit on the disk


def recover(board: Board, *, power_cut: bool) -> None:
    """The server has started, so no link has a socket."""
    for question in board.questions.values():
        question.alone_at = 0.0
    for session in board.sessions.values():
        if session.cancelled_at:  # the agent may not have had the request yet
            session.cancelled_at = board.now
    for run in runs.spares(board):
        runs.stop(board, run, "the server restarted")
    if power_cut:
        _end_what_may_be_lost(board)
    for link in list(board.links.values()):
        lifecycle.detach(board, link)
    lifecycle.apply_rules(board, board.rules)
    jobs.review_all(board)
    _repeat_lookups(board)


def _end_what_may_be_lost(board: Board) -> None:
    cause = f"{board.rules.host} went down without warning"
    jobs.end_after_power_cut(board, cause)
    for link in list(board.links.values()):
        if link.maybe_unsynced and link.state != "left":
            reason = (
                f"{cause}, and the last messages may be lost. Connect again and load the session."
            )
            lifecycle.end(board, link, "link_ended", reason)
    for held in list(board.held.values()):
        board.delete(held)
        lost = RpcError(INTERNAL_ERROR, f"{cause}; this request may have run")
        board.refuse(board.links[held.link], held.client_id, lost)


def _repeat_lookups(board: Board) -> None:
    """Those that were under way ended with the last server. Waking a message again is harmless."""
    for waited_for in dict.fromkeys(held.waits_for for held in board.held.values()):
        session = board.sessions.get(waited_for)
        awaited_baseline = session and session.state == State.IDLE and not session.prompted
        if awaited_baseline or (waited_for not in board.runs and not session):
            board.wake(waited_for)
    for request in [request for request in board.requests.values() if request.answer]:
        replies.handle_again(board, request, {})


def skip(board: Board, seconds: float) -> None:
    """The machine slept for that long, or its clock was set. Durations count only time awake."""
    for session in board.sessions.values():
        if session.unattended_at:
            session.unattended_at += seconds
        if session.cancelled_at:
            session.cancelled_at += seconds
    for question in board.questions.values():
        if question.alone_at:
            question.alone_at += seconds
    for link in board.links.values():
        if link.state != "attached":
            link.since += seconds
    for watch in board.watches.values():
        watch.needed_at += seconds
        watch.turn_ended_at += seconds
        if watch.spoke_at:
            watch.spoke_at += seconds
        watch.inspected_at = 0.0
    for key, (count, until, problem) in board.crashes.items():
        board.crashes[key] = count, until and until + seconds, problem
    for run in board.runs.values():
        if run.prompted_at and seconds < 0:  # so that its later commands still seem later
            run.prompted_at += seconds


def tick(board: Board) -> None:
    lifecycle.end_links_without_tokens(board)
    questions.review_all(board)
    _review_held(board)
    jobs.review_all(board)
    _review_logins(board)
    slash_commands.repeat_due(board)
    idling.review_all(board)
    _start_spares(board)
    _review_links(board)


def _start_spares(board: Board) -> None:
    while board.spares_wanted:
        link = board.links.get(board.spares_wanted.pop())
        with suppress(RpcError):
            if link and link.token_hash:
                runs.keep_spare(board, link)


def _review_logins(board: Board) -> None:
    for request in logins.overdue(board):
        replies.fail(board, request, RpcError(INTERNAL_ERROR, "the agent did not answer"))
    logins.forget_unused_secrets(board)


def _review_held(board: Board) -> None:
    """A message whose client has quit does not wait for ever on an agent that hangs."""
    for held in list(board.held.values()):
        link = board.links[held.link]
        if link.state != "left" or board.now - link.since < ORPHANED_MESSAGE_SECONDS:
            continue
        session = board.session(held.waits_for)
        follows_a_job = session and not link.job and board.job_of(session)
        if not (follows_a_job or (session and session.working)):
            board.delete(held)


def _review_links(board: Board) -> None:
    absent = [link for link in board.links.values() if link.state != "attached"]
    if not absent:
        return
    in_use = _links_in_use(board)
    dormant: dict[str, int] = {}
    for link in sorted(absent, key=lambda link: -link.since):
        away = board.now - link.since
        if link.state == "detached" and away > WRITEBACK_SECONDS:
            link.maybe_unsynced = False
        if link.id in in_use:
            continue
        dormant[link.token] = dormant.get(link.token, 0) + 1
        if away > RESUME_SECONDS or dormant[link.token] > MAX_DORMANT_LINKS:
            lifecycle.leave(board, link, "link_ended", "it was not resumed in time")
            board.delete(link)
        elif link.state == "left" and not link.ended:
            board.delete(link)


def _links_in_use(board: Board) -> set[int]:
    in_use = {run.link for run in board.runs.values()}
    in_use |= {request.link for request in board.requests.values()}
    in_use |= {job.link for job in board.jobs.values()}
    in_use |= {held.link for held in board.held.values()}
    return in_use | {turn.link for session in board.sessions.values() for turn in session.turns}
