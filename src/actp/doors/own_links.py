"""Links on which a door is the ACP client itself, for an app or a page that speaks no ACP.

They start no agent until one is needed. One whose socket is lost waits for its door to take it up,
and quits after `reopen_grace`, unless something still depends on it.
"""

import asyncio
import time

from actp.acp.client import capabilities, initialize_params
from actp.core.records import Link
from actp.server.context import Context
from actp.server.links import Caller
from actp.wire.jsontext import encode

REVIEW_SECONDS = 1.0


def initialize(door: str, *, forms: bool) -> bytes:
    """The `initialize` parameters to open such a link with."""
    offered = capabilities(forms=forms)
    del offered["_meta"]  # that is addressed to the server, and these go straight to the agent
    return encode(initialize_params(f"actp-{door}", offered))


async def open_for(server: Context, caller: Caller, door: str) -> Link:
    """Give it a port before the next `await`. Raises Refused."""
    link = await server.links.open(caller)
    server.links.assign(link, door, door_is_client=True)
    return link


async def expire(server: Context, door: str, *, keep_agents: bool) -> None:
    """Quit the door's idle links once they have been detached for `reopen_grace`.

    With `keep_agents`, a link stays while an agent that it started runs, as a bridge's does.
    """
    links = server.links
    while True:
        await asyncio.sleep(REVIEW_SECONDS)
        lost_before = time.time() - server.settings.reopen_grace
        kept = links.process_owners() if keep_agents else set()
        for link in links.idle(links.detached(door)):
            if link.since <= lost_before and link.id not in kept:
                server.hub.leave(link)
