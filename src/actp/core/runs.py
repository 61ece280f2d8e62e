"""Starting and stopping agents, and sending them requests."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from actp.core.board import Board
from actp.core.effects import StartRun, StopRun
from actp.core.records import Link, Request, Run, Sandbox, Session
from actp.wire import rpc
from actp.wire.jsontext import dig
from actp.wire.rpc import RpcError

FREE_CRASHES = 2  # in a row, before starts are delayed
MAX_BACKOFF_SECONDS = 60.0
STABLE_SECONDS = 60.0  # a run that lived this long did not crash "in a row"
MAX_SPARES = 4  # each holds an agent's memory
SHOWN_STDERR_CHARACTERS = 1000


def for_link(
    board: Board, link: Link, session: Session | None = None, folders: Sequence[str] = ()
) -> Run:
    """The link's home run, started if it is gone. Raises RpcError if that cannot be done now.

    A session keeps its sandbox and its need for credentials, so it gets a run of its own where the
    home run's differ. So does a new session in `folders`, if those are sandboxed copies.
    """
    grant = board.grant(link)
    own = grant.sandbox
    sandbox = grant.sandbox_for(folders) if folders else own
    home = board.runs.get(link.home)
    if home and not session and home.sandbox == own == sandbox and _takes_sessions(home):
        return home
    if session:
        sandbox = session.sandbox
    needed = session.credentials if session else ()
    credentials = link.offers if set(needed) <= set(link.offers) else needed
    for run in board.runs.values():
        fits = run.link == link.id and run.sandbox == sandbox and run.credentials == credentials
        if fits and _takes_sessions(run):
            return run
    _check_may_start(board, link)
    spare = None if link.private or credentials else _take_spare(board, link, sandbox)
    run = spare or _start(board, link, sandbox)
    run.link = link.id
    run.credentials = credentials
    run.since = board.now
    board.watch_of(run).needed_at = board.now
    if (sandbox, credentials) == (own, link.offers):
        link.home = run.id
    if link.initialize:
        run.ready = False
        ask(board, run, "initialize", Raw(link.initialize))
    return run


def _takes_sessions(run: Run) -> bool:
    return run.state != "stopping" and not run.abandoned


def _check_may_start(board: Board, link: Link) -> None:
    if link.private and link.ended:
        raise RpcError(rpc.INTERNAL_ERROR, link.ended)
    if board.closing:
        raise RpcError(rpc.INTERNAL_ERROR, "the server is stopping; try again once it is back")
    _, until, cause = board.crashes.get((link.agent, link.user), (0, 0.0, None))
    if cause and board.now < until:
        raise RpcError(
            rpc.INTERNAL_ERROR,
            f"agent {link.agent} keeps exiting, so it is not started again for "
            f"{math.ceil(until - board.now)} s. Run `actp doctor` on {board.rules.host}. "
            f"Last time: {cause}",
            cause.data,
        )


def _start(board: Board, link: Link, sandbox: Sandbox) -> Run:
    """A run for the link's token. It is a spare until it is given a link."""
    run = Run(
        id=board.new_id(),
        name=board.new_secret(8),
        agent=link.agent,
        token=link.token,
        user=link.user,
        sandbox=sandbox,
        since=board.now,
    )
    board.commands.append(StartRun(run))
    return board.add(run)


def spares(board: Board) -> list[Run]:
    return [run for run in board.runs.values() if not run.link and run.state != "stopping"]


def _take_spare(board: Board, link: Link, sandbox: Sandbox) -> Run | None:
    wanted = link.agent, link.token, sandbox
    return next((r for r in spares(board) if (r.agent, r.token, r.sandbox) == wanted), None)


def keep_spare(board: Board, link: Link) -> None:
    """Have a process ready for the next link like this one."""
    _check_may_start(board, link)
    grant = board.grant(link)
    wanted = grant.agent.spare and not link.private and not link.offers
    if wanted and not _take_spare(board, link, grant.sandbox):
        _start(board, link, grant.sandbox)
        for oldest in spares(board)[:-MAX_SPARES]:
            stop(board, oldest, "it was the oldest spare")


def stop(board: Board, run: Run, reason: str) -> None:
    """Its sessions stay on it until it has exited, so that its last output is delivered."""
    if run.state != "stopping":
        run.state = "stopping"
        run.stop_reason = reason
        board.commands.append(StopRun(run))


def ask(board: Board, run: Run, method: str, params: Any, session: int = 0) -> Request:
    """Send a request of our own. No client sees its answer."""
    request = board.add(Request(id=board.new_id(), run=run.id, method=method, session=session))
    board.send(run, rpc.request(request.id, method, params))
    return request


def abilities(result: Any) -> tuple[str, ...]:
    """What an answer to `initialize` says that the agent can do with sessions and prompts."""
    offered = dig(result, "agentCapabilities")
    found = ["load"] if dig(offered, "loadSession") else []
    for name in ("resume", "close", "delete"):
        if dig(offered, "sessionCapabilities", name) not in (None, False):
            found.append(name)
    for name in ("image", "embeddedContext"):
        if dig(offered, "promptCapabilities", name) is True:
            found.append(name)
    return tuple(found)


def exit_error(board: Board, run: Run, code: int | None, stderr: str) -> RpcError:
    """What the run's open requests fail with. Counts the exit against the agent if it crashed."""
    data = {"exitCode": code, "stderr": stderr}
    if run.state == "stopping":
        return RpcError(
            rpc.INTERNAL_ERROR, f"agent {run.agent} was stopped: {run.stop_reason}", data
        )
    if run.state == "starting" and code is not None:
        return RpcError(rpc.INTERNAL_ERROR, f"agent {run.agent} was not started: {stderr}", data)
    how = "is gone" if code is None else f"exited with code {code}"
    tail = stderr.strip()[-SHOWN_STDERR_CHARACTERS:]
    problem = RpcError(
        rpc.INTERNAL_ERROR, f"agent {run.agent} {how}" + (tail and f": {tail}"), data
    )
    if run.link and code is not None:
        before = board.crashes.get((run.agent, run.user), (0,))[0]
        count = 1 if board.now - run.since > STABLE_SECONDS else before + 1
        pause = min(2.0 ** min(count - FREE_CRASHES, 10), MAX_BACKOFF_SECONDS)
        until = board.now + pause if count > FREE_CRASHES else 0.0
        board.crashes[run.agent, run.user] = count, until, problem
    return problem
