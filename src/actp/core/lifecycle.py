"""Links coming and going, runs exiting, and changes to the rules."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from actp.config.tokens import Token
from actp.core import (
    admission,
    configuring,
    events,
    from_client,
    idling,
    questions,
    replies,
    runs,
    sessions,
    turns,
)
from actp.core.board import Board
from actp.core.effects import CloseLink
from actp.core.folders import Found
from actp.core.policy import Denied, Rules
from actp.core.records import Link, Run, Session
from actp.wire import rpc
from actp.wire.lines import MAX_MESSAGE_BYTES
from actp.wire.rpc import RpcError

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
    token = caller.token
    admission.make_room(board, token, caller.agent)
    link = Link(
        id=board.new_id(),
        secret=board.new_secret(24),
        agent=caller.agent,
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
    board.add(link)
    board.report(events.LinkOpened(link))
    with suppress(RpcError):  # `initialize` will try again, and be told why not
        if not link.initialize:
            runs.for_link(board, link)
    return link


def attach(board: Board, link: Link) -> None:
    link.state = "attached"
    link.since = board.now
    link.maybe_unsynced = True
    board.report(events.LinkResumed(link))


def detach(board: Board, link: Link) -> None:
    """Its socket is lost."""
    if link.state != "attached":
        return
    if not link.resumable:
        leave(board, link)
        return
    link.state = "detached"
    link.since = board.now
    for run in _runs_of(board, link):
        board.watch_of(run).needed_at = board.now


def _runs_of(board: Board, link: Link) -> list[Run]:
    ids = {link.home, *(board.sessions[id].run for id in link.sessions)}
    return [board.runs[id] for id in sorted(ids) if id in board.runs]


def leave(board: Board, link: Link, code: str = "", reason: str = "") -> None:
    """The client has quit; or, with `code` and `reason`, the link is ended. Its turns go on."""
    if link.state == "left":
        return
    affected = _runs_of(board, link)
    link.state = "left"
    link.since = board.now
    link.ended = reason
    for id in link.sessions:
        sessions.unwatch(board, board.sessions[id], link)
    agent = board.rules.server.agent(link.agent)
    if code or link.private or agent is None or agent.on_client_exit == "cancel":
        board.drop_held(link)
    board.commands.append(CloseLink(link, code, reason))
    board.report(events.LinkEnded(link, code or "bye", reason or "the client quit"))
    questions.review_all(board)
    for run in affected:
        if link.private:
            runs.stop(board, run, "its client had gone")
        idling.review(board, run)


def end(board: Board, link: Link, code: str, reason: str) -> None:
    """End the link and cancel its turns, also if its client has quit already."""
    for session in list(board.sessions.values()):
        if any(turn.link == link.id for turn in session.turns):
            turns.cancel(board, session)
    board.drop_held(link)
    used = _runs_of(board, link) + [run for run in board.runs.values() if run.link == link.id]
    leave(board, link, code, reason)
    for run in used:
        owner = board.links.get(run.link)
        if owner and owner.token == link.token and not idling.links_of(board, run):
            runs.stop(board, run, reason)


def folders_found(board: Board, waiter: int, found: Mapping[str, Found]) -> None:
    """The answer to a LookUpFolders."""
    if held := board.held.get(waiter):
        from_client.route_again(board, held, found)
    elif request := board.requests.get(waiter):
        replies.handle_again(board, request, found)
    board.wake(waiter)


# Rules


def apply_rules(board: Board, rules: Rules) -> None:
    """New settings or tokens."""
    before = board.rules
    board.rules = rules
    for run in runs.spares(board):
        same_token = before.tokens.get(run.token) == rules.tokens.get(run.token)
        if before.server is not rules.server or not same_token:
            runs.stop(board, run, "the settings changed")
    end_links_without_tokens(board)
    for session in list(board.sessions.values()):
        if not session.parent:
            _apply_to_session(board, session)
    for run in list(board.runs.values()):
        grant = rules.find_grant(run.token, run.agent)
        in_use = any(session.watchers for session in board.live_on(run))
        if grant and not in_use and not grant.allows_sandbox(run.sandbox):
            idling.stop(board, run, f"it could reach folders that token {run.token} no longer has")


def _apply_to_session(board: Board, session: Session) -> None:
    rules = board.rules

    def reason(token: str) -> str:
        return f"the settings on {rules.host} changed, and token {token} may no longer use it"

    for turn in session.turns:
        if not turn.outcome and not rules.may_use(turn.token, session):
            message = f"the turn in {session.cwd} was cancelled: {reason(turn.token)}"
            turns.abort(board, session, RpcError(rpc.CANCELLED, message))
            break
    for link in board.watchers(session):
        if not rules.may_use(link.token, session):
            board.notify(link, session, f"This session was closed: {reason(link.token)}.")
            sessions.unwatch(board, session, link)
            board.wake(session.id)  # so that its waiting messages are refused
    try:
        configuring.reset_to_allowed(board, session)
    except Denied as problem:
        turns.abort(board, session, problem)


def end_links_without_tokens(board: Board) -> None:
    for link in list(board.links.values()):
        if link.token_hash and (reason := _why_token_is_gone(board, link)):
            end(board, link, "link_ended", reason)
            link.token_hash = ""


def _why_token_is_gone(board: Board, link: Link) -> str:
    token = board.rules.tokens.get(link.token)
    if token is None or token.hash != link.token_hash or token.user != link.user:
        return f"token {link.token} was revoked"
    if token.expired(board.now):
        return f"token {link.token} has expired"
    if board.rules.find_grant(link.token, link.agent) is None:
        return f"token {link.token} can no longer use agent {link.agent}"
    return ""


# Runs


def run_exited(board: Board, run: Run, code: int | None, stderr: str) -> None:
    """Fail what was open on it. Its links live on, and its sessions come back on their next use."""
    problem = runs.exit_error(board, run, code, stderr)
    link = board.links.get(run.link)
    if run.link:
        board.report(events.AgentExited(link, run.agent, str(problem)))
    crashed = run.state != "stopping"
    run.state = "stopping"
    for question in [q for q in board.questions.values() if q.run == run.id]:
        questions.withdraw(board, question)
        board.delete(question)
    for session in board.live_on(run):
        if session.in_transition and crashed:
            board.fail_held(session, problem)
        if session.adopting:
            sessions.failed_to_open(board, session, problem)
        else:
            sessions.take_off(board, session, turns.failure(problem))
    for request in [r for r in board.requests.values() if r.run == run.id]:
        replies.fail(board, request, problem)
    board.fail_held(run, problem)
    board.delete(run)
    board.watches.pop(run.id, None)
    if link and link.private and link.state != "left":
        link.ended = str(problem)  # the engine ends it once its output is delivered


def armed_again(board: Board, file: str, names: Collection[str]) -> None:
    """Stops the sandbox that keeps arming `file`. `names` are the runs that can write it.

    The kernel does not say which one did. So those in a turn go first, then those that have had
    one, and the rest only if it goes on after that.
    """
    suspects = [run for run in board.runs.values() if run.name in names]
    in_a_turn = [run for run in suspects if any(each.turns for each in board.live_on(run))]
    prompted = [run for run in suspects if run.prompted_at]
    if any(run.state == "stopping" for run in suspects):
        return  # it may be that one, and it has only seconds left
    reason = f"{file!r} was set aside and came back, and could run a command outside the sandbox"
    for run in in_a_turn or prompted or suspects:
        board.report(events.SandboxStopped(run.agent, run.token, file))
        for session in board.live_on(run):
            board.record_notice(session, f"The agent was stopped, as {reason}.")
        runs.stop(board, run, reason)


def stop_all(board: Board, reason: str) -> None:
    board.closing = True
    for run in list(board.runs.values()):
        idling.stop(board, run, reason)
