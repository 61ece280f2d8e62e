"""The address form: how its choices map to `listen` and `tunnel`, and applying one."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from actp.config import changes, values
from actp.config.schema import NO_PORT, ServerSettings, Tunnel
from actp.desktop.machine import Machine
from actp.errors import ActpError
from actp.server import preflight
from actp.wire.addresses import is_loopback, join_host


class Reach(NamedTuple):
    choice: str  # quick, named, network, local or ssh
    port: str
    token_env: str


def reach_of(server: ServerSettings) -> Reach:
    host, port = server.address
    if server.tunnel.mode != "off":
        choice = server.tunnel.mode
    elif server.has_port:
        choice = "local" if is_loopback(host) else "network"
    else:
        choice = "ssh"
    return Reach(choice, str(port), server.tunnel.token_env)


def with_reach(server: ServerSettings, reach: Reach) -> ServerSettings:
    """The settings that the form asks for. Raises ActpError or ValueError."""
    if reach.choice == "ssh":
        return replace(server, listen=NO_PORT, tunnel=Tunnel())
    if not (reach.port.isdecimal() and 0 < int(reach.port) < 2**16):
        raise ActpError("the port must be a number from 1 to 65535")
    host = server.address[0]
    if reach.choice == "network" and is_loopback(host):
        host = "0.0.0.0"
    elif reach.choice != "network" and not is_loopback(host):
        host = "127.0.0.1"
    tunnel = Tunnel(mode=reach.choice if reach.choice in ("quick", "named") else "off")
    if reach.choice == "named":
        if not reach.token_env:
            raise ActpError("the variable is missing")
        tunnel.token_env = values.parse_tunnel_variable(reach.token_env)
    return replace(server, listen=join_host(host, int(reach.port)), tunnel=tunnel)


def change(machine: Machine, reach: Reach) -> None:
    """Make both the file and the running server use it. On ActpError the server serves on."""
    before = machine.server()
    wanted = with_reach(before, reach)
    status = machine.status()
    if status is None or status.get("listen") == wanted.listen:
        changes.set_address(machine.path, wanted.listen, wanted.tunnel)
        return
    # Before the file changes, since the server would end a tunnel at once.
    preflight.check(wanted, preflight.Running(status["pid"], urlsplit(status["url"]).port))
    changes.set_address(machine.path, wanted.listen, wanted.tunnel)
    try:
        machine.admin().restart()
    except ActpError:
        changes.set_address(machine.path, status.get("listen", before.listen), before.tunnel)
        with suppress(ActpError):  # the page shows `machine.start_error`
            machine.start()
        raise
