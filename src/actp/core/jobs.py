"""Jobs: a session's first prompt, which the server sends, checks and retries with no client.

A job acts through a link of its own that has no client, so the token's policy applies as it does
to any client. Its record lasts until it ends, and its session then keeps the report.
"""

from msgspec.structs import replace

from actp.core import events, outcomes, turns
from actp.core.board import Board
from actp.core.modes import ModePolicy
from actp.core.policy import Denied, Grant
from actp.core.records import Job, JobOrder, JobReport, Link, Session
from actp.core.sessions import UNNAMED
from actp.core.states import State
from actp.wire.jsontext import elements, encode, text
from actp.wire.lines import MAX_MESSAGE_BYTES

CLIENT_NAME = "job"
UNSENT_CHARACTERS = 20_000


def check_order(grant: Grant, order: JobOrder) -> None:
    """Raises Denied if the job would do what its token could not do with a client."""
    token = grant.token.name
    denies = grant.permissions == "auto_deny"
    if denies and (order.check or order.setup or order.answer == "yes"):
        raise Denied(
            "message_refused",
            f"token {token} may approve nothing, so its jobs cannot allow everything, or have a "
            "check or a set-up command. Use a token whose `permissions` is not auto_deny",
        )
    if grant.agent.on_client_exit == "cancel":
        raise Denied(
            "message_refused",
            f"agent {grant.agent.id} may not work with no client, as its `on_client_exit` on "
            f"{grant.rules.host} is `cancel`. Use -p, or change that setting",
        )
    ModePolicy(grant, refusing=denies or order.answer == "no").check_can_ask()


def create(board: Board, grant: Grant, order: JobOrder, name: str, cwd: str) -> Session:
    """A queued job, and its session. No agent has heard of that yet."""
    link = _add_link(board, grant, order)
    id = board.new_id()
    session = Session(
        id=id,
        agent=link.agent,
        client_session_id=name,
        agent_session_id=f"{UNNAMED}{id}",
        state=State.PREPARING,
        user=link.user,
        token=link.token,
        cwd=cwd,
        sandbox=grant.sandbox_for([cwd]),
        setup=encode({"cwd": cwd, "mcpServers": []}),
        title=order.title or turns.title_of(elements(order.prompt)),
        title_given=bool(order.title),
        job=JobReport(unsent=_words_of(order.prompt)[:UNSENT_CHARACTERS], batch=order.batch),
        created_at=board.now,
        updated_at=board.now,
    )
    board.add(session)
    job = board.add(Job(id=board.new_id(), session=id, link=link.id, order=order))
    link.job = job.id
    board.report(events.JobSubmitted(link, session, order))
    return session


def _words_of(prompt: bytes) -> str:
    return "".join(text(block, "text") for block in elements(prompt))


def _add_link(board: Board, grant: Grant, order: JobOrder) -> Link:
    link = Link(
        id=board.new_id(),
        secret=board.new_secret(24),
        agent=grant.agent.id,
        token=grant.token.name,
        token_hash=grant.token.hash,
        user=grant.token.user,
        client=CLIENT_NAME,
        max_message=MAX_MESSAGE_BYTES,
        since=board.now,
        state="left",
        initialize=order.initialize,
        marks=True,
        maybe_unsynced=False,
        refuses=order.answer == "no",
        allows=order.answer == "yes",
    )
    return board.add(link)


def session_of(board: Board, job: Job) -> Session:
    session = board.session(job.session)
    assert session
    return session


# The end


def end(board: Board, job: Job, outcome: str, error: str = "") -> None:
    """Its running turn is cancelled, and the session is an ordinary one from here on."""
    session = session_of(board, job)
    link = board.links[job.link]
    board.drop_held(link)
    if any(turn.link == link.id for turn in session.turns) and not session.cancelled_at:
        turns.cancel(board, session)
    if session.state == State.PREPARING:
        board.move(session, State.STOPPED)
    if session.job:
        turn = outcomes.latest_turn(session)
        session.job = replace(session.job, outcome=outcome, error=error, turn=turn)
        session.updated_at = board.now
    if error and session.job:
        board.record_notice(session, f"The job failed: {error}")
    link.job = 0
    board.delete(job)
    board.wake(session.id)
    board.report(events.JobEnded(link, session, outcome))


def review_all(board: Board) -> None:
    """End the jobs that can no longer go on."""
    for job in list(board.jobs.values()):
        link = board.links[job.link]
        if not link.token_hash:
            end(board, job, "failed", f"token {link.token} can no longer use agent {link.agent}")
        elif session_of(board, job).state == State.EXPIRED:
            end(board, job, "cancelled")
        elif job.request and not job.reply and not _awaits_reply(board, link):
            end(board, job, "cancelled")  # an operator has ended its link


def _awaits_reply(board: Board, link: Link) -> bool:
    return bool(board.held_by(link)) or any(r.link == link.id for r in board.requests.values())


def end_after_power_cut(board: Board, cause: str) -> None:
    """Only `ready` is synced before a prompt is sent, so such a job's prompt may have run."""
    for job in list(board.jobs.values()):
        if job.stage == "ready":
            end(board, job, "failed", f"{cause}, and its prompt may have run")
