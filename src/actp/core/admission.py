"""Makes room for a new link within `max_links`.

A link takes a place while it is attached or its agent process runs. A link that is away and idle
gives its place up: its process is stopped, and its sessions come back at their next use.
"""

from collections.abc import Callable

from actp.config.tokens import Token
from actp.core import idling
from actp.core.board import Board
from actp.core.records import Link, Run
from actp.errors import Refused

NAMED_LINKS = 8  # in a refusal


def make_room(board: Board, token: Token, agent: str) -> None:
    """Raises Refused."""
    agent_limit = board.rules.grant(token.name, agent).agent.max_links
    _make_room(
        board, token, f"token {token.name}", token.max_links, lambda k: k.token == token.name
    )
    _make_room(board, token, f"agent {agent}", agent_limit, lambda link: link.agent == agent)


def _make_room(
    board: Board, token: Token, what: str, limit: int, counts: Callable[[Link], bool]
) -> None:
    holders = [link for link in board.links.values() if counts(link) and _has_place(board, link)]
    excess = len(holders) - limit + 1
    if excess <= 0:
        return
    idle = [board.runs[link.home] for link in holders if _can_give_way(board, link, token)]
    if len(idle) < excess:
        raise Refused(
            429,
            "too_many_links",
            f"{what} is at its limit of {limit} links: {_describe(board, holders, token)}. Close "
            f"a client, end a link with `actp links end ID` on {board.rules.host}, or raise "
            "`max_links` there.",
        )
    idle.sort(key=lambda run: _cost_of_stopping(board, run))
    for run in idle[:excess]:
        idling.stop(board, run, f"a new client needed its place among the {limit} links of {what}")


def _has_place(board: Board, link: Link) -> bool:
    home = board.runs.get(link.home)
    return link.state == "attached" or (home is not None and home.state != "stopping")


def _can_give_way(board: Board, link: Link, token: Token) -> bool:
    """Whether `link` may be ended to make room. Only its own user may make it lose anything."""
    if link.state == "attached":
        return False
    run = board.runs[link.home]
    if idling.has_work(board, run):
        return False
    loses_nothing = idling.is_inspected(board, run) and not idling.would_lose_something(board, run)
    return link.user == token.user or loses_nothing


def _cost_of_stopping(board: Board, run: Run) -> tuple[bool, bool, float]:
    uninspected = not idling.is_inspected(board, run)
    return idling.would_lose_something(board, run), uninspected, board.watch_of(run).needed_at


def _describe(board: Board, holders: list[Link], token: Token) -> str:
    """Other users' links are only counted."""
    own = [link for link in holders if link.user == token.user][:NAMED_LINKS]
    named = [f"{link.label} ({link.client or 'a client'}, {_doing(board, link)})" for link in own]
    if others := len(holders) - len(own):
        named.append(f"{others} more" if own else f"{others} of other users")
    return ", ".join(named)


def _doing(board: Board, link: Link) -> str:
    if link.state == "attached":
        return "connected"
    asking = any(question.run == link.home for question in board.questions.values())
    return "waiting for an answer" if asking else "working"
