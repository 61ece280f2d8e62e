"""`actp forward`: listens for the ports that the user names, through drops and restarts."""

import re
import socket
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from actp.client.bridge import Bridge, StreamsBridge
from actp.client.forwarding.local_port import LocalPort, listen_at, listen_near
from actp.client.target import Target
from actp.errors import ActpError
from actp.system.networks import own_network
from actp.wire import forwarding
from actp.wire.jsontext import text

MAX_DESCRIPTION_BYTES = 4096


class Wanted(NamedTuple):
    local: int | None  # None is the same as `remote`, if that is free
    remote: int


def parse_wanted(written: str) -> Wanted:
    """Raises ActpError."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", written)
    if not match or any(int(n) not in forwarding.PORT_NUMBERS for n in match.groups() if n):
        raise ActpError(
            f"{written!r} is not [LOCAL:]REMOTE. Use ports from 1 to 65535, as in 3000 or 8080:80."
        )
    return Wanted(int(match[1]) if match[1] else None, int(match[2]))


def forward(
    target: Target,
    agent: str,
    ports: Sequence[Wanted],
    show: Callable[[str], None],
    say: Callable[[str], None],
) -> None:
    """`show` gets a line for each port, and `say` all other words. Ends by raising ActpError."""
    bridge = StreamsBridge(target, agent, on_status=say)
    bridge.start()
    try:
        # On one machine, a listener on a port that we forward to would be forwarded to itself.
        looping = {wanted.remote for wanted in ports} if _shares_our_loopback(bridge) else set()
        named_first = sorted(ports, key=lambda wanted: wanted.local is None)
        listening = {wanted: _listen(wanted, looping) for wanted in dict.fromkeys(named_first)}
        for wanted in dict.fromkeys(ports):
            open_stream = partial(bridge.open_stream, forwarding.CONNECT, {"port": wanted.remote})
            local = LocalPort(listening[wanted], open_stream, say).port
            if wanted.local is None and local != wanted.remote:
                say(f"port {wanted.remote} is not free here, so {local} takes its place")
            show(f"http://localhost:{local} -> port {wanted.remote} on {target.name}")
        raise ActpError(f"forwarding has ended: {bridge.wait()}")
    finally:
        bridge.close()


def _shares_our_loopback(bridge: Bridge) -> bool:
    """Raises ActpError if the token may not forward ports."""
    description = b""
    with bridge.open_stream(forwarding.NETWORK) as stream:
        while len(description) < MAX_DESCRIPTION_BYTES and (more := stream.read()):
            description += more
    return text(description, "network") == own_network()


def _listen(wanted: Wanted, looping: Collection[int]) -> list[socket.socket]:
    if wanted.local is None:
        return listen_near(wanted.remote, avoid=looping)
    advice = f"Choose another, or give only {wanted.remote} to get a free one."
    if wanted.local in looping:
        raise ActpError(
            f"the server is on this machine, so port {wanted.local} would lead to itself. {advice}"
        )
    try:
        return listen_at(wanted.local)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise ActpError(f"cannot listen on port {wanted.local}: {reason}. {advice}") from None
