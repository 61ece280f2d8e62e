"""Links on which a door is the ACP client itself, for an app or a page that speaks no ACP.

They start no agent until one is needed. One whose socket is lost waits for its door to take it up,
and quits after `reopen_grace`, unless something still depends on it.
"""

import asyncio

from actp import __version__
from actp.config.tokens import Token
from actp.core.board import Board
from actp.core.records import Link
from actp.server.hub import Hub
from actp.wire.jsontext import Json, encode

REVIEW_SECONDS = 1.0


def initialize(door: str, **capabilities: Json) -> bytes:
    """The parameters to open such a link with."""
    return encode(
        {
            "protocolVersion": 1,
            "clientInfo": {"name": f"actp-{door}", "version": __version__},
            "clientCapabilities": capabilities | {"session": {"notices": {}}},
        }
    )


def claim(hub: Hub, link: Link, door: str) -> Link:
    """Make a link that was opened just now the door's own."""
    with hub.step() as board:
        board.save(link).door, link.marks, link.notices = door, True, True
    return link


def take_up(hub: Hub, token: Token, link: Link) -> Link:
    """Attach it again, from any older socket. Raises Refused."""
    return hub.resume_link(token, link.agent, link.secret, hub.engine.channels[link.id].acked)


def detached(board: Board, door: str) -> list[Link]:
    return [link for link in board.links.values() if (link.door, link.state) == (door, "detached")]


def idle(board: Board, links: list[Link]) -> list[Link]:
    """Those with no request running or waiting, and no question in front of them."""
    busy = {id for question in board.questions.values() for id in question.asked.values()}
    busy.update(request.link for request in board.requests.values())
    busy.update(held.link for held in board.held.values())
    return [link for link in links if link.id not in busy]


async def let_go(hub: Hub, door: str, *, keep_agents: bool) -> None:
    """With `keep_agents`, a link stays while an agent that it started runs, as a bridge's does."""
    board = hub.board
    while True:
        await asyncio.sleep(REVIEW_SECONDS)
        lost_before = board.now - board.rules.server.reopen_grace
        kept = {run.link for run in board.runs.values() if keep_agents}
        for link in idle(board, detached(board, door)):
            if link.since <= lost_before and link.id not in kept:
                hub.leave(link)
