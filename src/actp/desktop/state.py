"""What is true of this machine at one moment. Every tab, and the tray, is drawn from it.

The files and the server can each be in trouble, and can disagree. None of that is an error here.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from actp.config.schema import ServerSettings, Settings
from actp.wire.addresses import SOCKET_SCHEME, is_loopback

Status = dict[str, Any]
_TUNNEL_STATES = {
    "reachable": ("Reachable", "ok"),
    "starting": ("Starting the tunnel", "info"),
    "stalled": ("Cannot connect yet", "warn"),
    "unreachable": ("Not reachable yet", "warn"),
    "unrouted": ("No public hostname", "warn"),
    "missing": ("Needs cloudflared", "warn"),
    "failed": ("Tunnel failed", "bad"),
}


class Address(NamedTuple):
    """The URL to give to clients, and how far it reaches."""

    url: str
    label: str
    tone: str


def _address(server: ServerSettings, status: Status) -> Address:
    if status["url"].startswith(SOCKET_SCHEME):
        return Address("", "Only by ssh", "")
    if tunnel := status.get("tunnel"):
        return Address(tunnel["url"], *_TUNNEL_STATES[tunnel["state"]])
    if server.tunnel.mode != "off":  # the server has yet to read its new settings
        return Address("", *_TUNNEL_STATES["starting"])
    if server.public_url:
        return Address(server.public_url, "Behind your proxy", "")
    if is_loopback(urlsplit(status["url"]).hostname or ""):
        return Address(status["url"], "This machine only", "")
    return Address(status["url"], "On your network", "ok")


@dataclass(frozen=True)
class State:
    settings: Settings  # if the file has a mistake, only the paths that are known
    mistake: str = ""
    status: Status | None = None  # None unless a server runs and answers
    silent: bool = False  # a server runs, and does not answer

    @property
    def server(self) -> ServerSettings | None:
        return self.settings.server

    @property
    def address(self) -> Address | None:
        return _address(self.server, self.status) if self.server and self.status else None

    @property
    def listening_on(self) -> str:
        """The `listen` that the server started with. Empty if it does not say."""
        return str(self.status.get("listen", "")) if self.status else ""

    @property
    def listen_differs(self) -> bool:
        """Whether the file's `listen` waits for a restart."""
        if self.mistake or not (self.server and self.listening_on):
            return False
        return self.server.listen != self.listening_on
