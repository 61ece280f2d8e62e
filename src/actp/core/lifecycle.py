"""Links coming and going, runs exiting, and all that happens by the clock."""

from contextlib import suppress
from dataclasses import dataclass

from actp.config.tokens import Token
from actp.core import events, questions, replies, runs, sessions
from actp.core.board import Board
from actp.core.policy import Rules
from actp.core.records import CloseLink, Link, Run, Session
from actp.errors import Refused
from actp.wire.lines import MAX_MESSAGE_BYTES
from actp.wire.rpc import INTERNAL_ERROR, RpcError

RESUME_SECONDS = 7 * 24 * 3600.0
MAX_DORMANT_LINKS = 256  # for each token
CANCEL_GRACE_SECONDS = 30.0  # from cancelling an unattended turn to stopping its agent
WRITEBACK_SECONDS = 60.0  # by then the system has put a commit on the disk
CLIENT_NAME_CHARACTERS = 128


# Links


@dataclass(frozen=True)
class Caller:
    """Who asks for a link, and of what kind. The fields are those of `Link`."""

    token: Token
    agent: str
    client: str
    max_message: int = MAX_MESSAGE_BYTES
    resumable: bool = True
    private: bool = False
    offers: tuple[str, ...] = ()  # with none it may get a spare process, for which nobody is asked
    initialize: bytes = b""  # from a door that is its own client; no agent then starts until needed


def open_link(board: Board, caller: Caller) -> Link:
    """Raises Refused past a limit. The agent starts at once, ahead of the client's `initialize`."""
    token, agent = caller.token, caller.agent
    _check_room(board, token, agent)
    link = board.save(
        Link(
            id=board.new_id(),
            secret=board.new_secret(24),
            agent=agent,
            token=token.name,
            token_hash=token.hash,
            user=token.user,
            client=caller.client[:CLIENT_NAME_CHARACTERS].encode(errors="replace").decode(),
            max_message=caller.max_message,
            resumable=caller.resumable,
            private=caller.private,
            initialize=caller.initialize,
            offers=caller.offers,
            since=board.now,
        )
    )
    board.report(events.LinkOpened(link))
    with suppress(RpcError):  # `initialize` will try again, and be told why not
        if not link.initialize:
            runs.for_link(board, link)
    return link


def _check_room(board: Board, token: Token, agent: str) -> None:
    active = [link for link in board.links.values() if _is_active(board, link)]
    settings = board.rules.grant(token.name, agent).agent
    for what, count, limit in (
        (f"agent {agent}", sum(k.agent == agent for k in active), settings.max_links),
        (f"token {token.name}", sum(k.token == token.name for k in active), token.max_links),
    ):
        if count >= limit:
            raise Refused(
                429,
                "too_many_links",
                f"{what} is at its limit of {limit} links. Close a client, end a link with "
                f"`actp links end` on {board.rules.host}, or raise `max_links` there.",
            )


def _is_active(board: Board, link: Link) -> bool:
    home = board.runs.get(link.home)
    return link.state == "attached" or (home is not None and home.state != "stopping")


def attach(board: Board, link: Link) -> None:
    board.save(link).state, link.since, link.exposed = "attached", board.now, True
    board.report(events.LinkResumed(link))


def detach(board: Board, link: Link) -> None:
    """Its socket is lost."""
    if link.state == "attached" and link.resumable:
        board.save(link).state, link.since = "detached", board.now
        _touch_runs(board, link)
    elif link.state == "attached":
        leave(board, link)


def _runs_of(board: Board, link: Link) -> list[Run]:
    ids = {link.home, *(board.sessions[id].run for id in link.sessions)}
    return [board.runs[id] for id in sorted(ids) if id in board.runs]


def _touch_runs(board: Board, link: Link) -> None:
    for run in _runs_of(board, link):
        run.needed_at = board.now


def leave(board: Board, link: Link, code: str = "", reason: str = "") -> None:
    """The client has quit; or, with `code` and `reason`, the link is ended. Its turns go on."""
    if link.state == "left":
        return
    affected = _runs_of(board, link)
    board.save(link).state, link.since, link.ended = "left", board.now, reason
    for id in list(link.sessions):
        sessions.unwatch(board, board.sessions[id], link)
    agent = board.rules.server.agent(link.agent)
    if code or link.private or agent is None or agent.on_client_exit == "cancel":
        board.drop_held(link)
    board.commands.append(CloseLink(link, code, reason))
    board.report(events.LinkEnded(link, code or "bye", reason or "the client quit"))
    _review_questions(board)
    for run in affected:
        if link.private:
            runs.stop(board, run, "its client had gone")
        _review_run(board, run)


def end(board: Board, link: Link, code: str, reason: str) -> None:
    """End the link and cancel its turns, also if its client has quit already."""
    for request in list(board.requests.values()):
        session = board.sessions.get(request.session)
        if session and request.link == link.id and request.id in session.turns:
            sessions.cancel(board, session)
    board.drop_held(link)
    used = _runs_of(board, link) + [run for run in board.runs.values() if run.link == link.id]
    leave(board, link, code, reason)
    for run in used:
        owner = board.links.get(run.link)
        if owner and owner.token == link.token and not _links_of(board, run):
            runs.stop(board, run, reason)


def apply_rules(board: Board, rules: Rules) -> None:
    """New settings or tokens."""
    before, board.rules = board.rules, rules
    for run in runs.spares(board):
        same_token = before.tokens.get(run.token) == rules.tokens.get(run.token)
        if before.server is not rules.server or not same_token:
            runs.stop(board, run, "the settings changed")
    _check_tokens(board)
    for link in board.links.values():
        for session in [board.sessions[id] for id in link.sessions]:
            if not board.grant(link).may_use(session):
                sessions.unwatch(board, session, link)


def _check_tokens(board: Board) -> None:
    for link in list(board.links.values()):
        token = board.rules.tokens.get(link.token)
        if token is None or token.hash != link.token_hash or token.user != link.user:
            reason = f"token {link.token} was revoked"
        elif token.expired(board.now):
            reason = f"token {link.token} has expired"
        elif not token.may_use(link.agent) or not board.rules.server.agent(link.agent):
            reason = f"token {link.token} can no longer use agent {link.agent}"
        else:
            continue
        if link.token_hash:
            end(board, link, "link_ended", reason)
            board.save(link).token_hash = ""


# Runs


def run_exited(board: Board, run: Run, code: int | None, stderr: str) -> None:
    """Fail what was open on it. Its links live on, and its sessions come back on their next use."""
    problem = runs.exit_error(board, run, code, stderr)
    if run.link:
        board.report(events.AgentExited(board.links.get(run.link), run.agent, str(problem)))
    stopped, run.state = run.state == "stopping", "stopping"
    for question in [q for q in board.questions.values() if q.run == run.id]:
        questions.withdraw(board, question)
        board.delete(question)
    for session in board.live_on(run):
        if session.opening and not stopped:
            board.fail_held(session, problem)
        if session.adopting:
            sessions.failed_to_open(board, session, problem)
        else:
            sessions.take_off(board, session, sessions.failure(problem))
    for request in [r for r in board.requests.values() if r.run == run.id]:
        replies.fail(board, run, request, problem)
    board.fail_held(run, problem)
    board.delete(run)
    if (link := board.links.get(run.link)) and link.private and link.state != "left":
        board.save(link).ended = str(problem)  # the engine ends it once its output is delivered


def _links_of(board: Board, run: Run) -> list[Link]:
    links = [link for session in board.live_on(run) for link in board.watchers(session)]
    owner = board.links.get(run.link)
    if owner is None or owner.state == "left":
        return links
    asking = (r for r in board.requests.values() if r.run == run.id and r.link == owner.id)
    return [*links, owner] if owner.home == run.id or any(asking) else links


def _review_run(board: Board, run: Run) -> None:
    if run.state == "stopping":
        return
    links = _links_of(board, run)
    # Every session is reviewed, so this is not any().
    busy = sum(_review_session(board, session) for session in board.live_on(run))
    waited_for = any(q.run == run.id for q in board.questions.values()) or board.held_for(run.id)
    if busy or any(link.state == "attached" for link in links) or waited_for:
        run.needed_at = board.now
    elif run.link and not links:
        runs.stop(board, run, "its clients had quit")
    elif board.now - run.needed_at >= board.rules.server.idle_close:
        runs.stop(board, run, "it was idle, with no client attached")


def _review_session(board: Board, session: Session) -> bool:
    """Cancel a turn that has gone unwatched for too long. True if the session needs its run."""
    if session.watchers:
        return session.working or (session.opening and bool(board.held_for(session.id)))
    if not session.working and not board.held_for(session.id):
        return False
    if session.unattended_at and questions.of(board, session):
        session.unattended_at += board.now - board.ticked_at  # waiting for a person is not work
    if not session.unattended_at:
        board.save(session).unattended_at = board.now
        board.report(events.TurnUnattended(session))
    agent = board.rules.server.agent(session.agent)
    allowed = agent.max_unattended if agent and agent.on_client_exit == "finish" else 0.0
    overdue = board.now - session.unattended_at - allowed
    if overdue >= 0 and not session.cancelled_at:
        sessions.cancel(board, session)
    return overdue < CANCEL_GRACE_SECONDS


def _review_questions(board: Board) -> None:
    for question in list(board.questions.values()):
        questions.review(board, question)


def stop_all(board: Board, reason: str) -> None:
    board.closing = True
    for run in list(board.runs.values()):
        runs.stop(board, run, reason)


# Time


def recover(board: Board, *, power_cut: bool) -> None:
    """The server has started, so no link has a socket."""
    board.ticked_at = board.now
    for run in board.runs.values():
        run.needed_at = board.now
    for question in board.questions.values():
        question.alone_at = 0.0
    for run in runs.spares(board):
        runs.stop(board, run, "the server restarted")
    for link in list(board.links.values()):
        if power_cut and link.exposed and link.state != "left":
            reason = (
                f"{board.rules.host} went down without warning, and the last messages may be lost. "
                "Connect again and load the session."
            )
            end(board, link, "link_ended", reason)
        detach(board, link)
    for held in list(board.held.values()) if power_cut else ():
        board.delete(held)
        lost = f"{board.rules.host} went down without warning; this request may have run"
        board.refuse(board.links[held.link], held.client_id, RpcError(INTERNAL_ERROR, lost))
    apply_rules(board, board.rules)


def tick(board: Board) -> None:
    _check_tokens(board)
    _review_questions(board)
    _review_held(board)
    for run in list(board.runs.values()):
        _review_run(board, run)
    while board.spares_wanted:
        link = board.links.get(board.spares_wanted.pop())
        with suppress(RpcError):
            if link and link.token_hash:
                runs.keep_spare(board, link)
    _review_links(board)
    board.ticked_at = board.now


def _review_held(board: Board) -> None:
    """A message whose client has quit does not wait for ever on an agent that hangs."""
    for held in list(board.held.values()):
        link, session = board.links[held.link], board.sessions.get(held.waits_for)
        agent = board.rules.server.agent(link.agent)
        overdue = not agent or board.now - link.since >= agent.max_unattended
        if link.state == "left" and overdue and not (session and session.working):
            board.delete(held)


def _review_links(board: Board) -> None:
    absent = [link for link in board.links.values() if link.state != "attached"]
    if not absent:
        return
    in_use = {run.link for run in board.runs.values()}
    in_use |= {request.link for request in board.requests.values()}
    in_use |= {held.link for held in board.held.values()}
    dormant: dict[str, int] = {}
    for link in sorted(absent, key=lambda link: -link.since):
        away = board.now - link.since
        if link.exposed and link.state == "detached" and away > WRITEBACK_SECONDS:
            board.save(link).exposed = False
        if link.id in in_use:
            continue
        dormant[link.token] = place = dormant.get(link.token, 0) + 1
        if away > RESUME_SECONDS or place > MAX_DORMANT_LINKS:
            leave(board, link, "link_ended", "it was not resumed in time")
            board.delete(link)
        elif link.state == "left" and not link.ended:
            board.delete(link)
