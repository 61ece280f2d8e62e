"""The address of a server that is reached by ssh: `ssh://[USER@]HOST[:PORT][/FOLDER]`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from actp.wire.addresses import join_host

SCHEME = "ssh://"
# ssh may put a host or a user into a ProxyCommand, so neither may hold what a shell would read.
_HOST = r"\w[\w.+-]*|[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*(%\w+)?"
_USER = r"(\w[\w.@+-]*)?"


class SshAddress(NamedTuple):
    """What is left out comes from the user's ssh configuration."""

    host: str
    user: str = ""
    port: int = 0
    folder: str = ""  # actp's home on the host, in place of ~/.actp

    def checked(self) -> "SshAddress":
        """Raises ValueError."""
        if not (re.fullmatch(_HOST, self.host) and re.fullmatch(_USER, self.user)):
            raise ValueError("name the host as HOST or USER@HOST, as you would for ssh")
        if self.folder and not (self.folder.startswith("/") and self.folder.isprintable()):
            raise ValueError("the folder must be a full path on the host, such as /srv/me/actp")
        return self

    @property
    def url(self) -> str:
        user = f"{quote(self.user, safe='')}@" if self.user else ""
        address = join_host(self.host, self.port).removesuffix(":0")
        return f"{SCHEME}{user}{address}{quote(self.folder)}"


def parse_ssh_url(url: str) -> SshAddress:
    """Raises ValueError."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError("the URL must be like ssh://USER@HOST:PORT") from None
    if parts.password is not None or parts.query or parts.fragment:
        raise ValueError("an ssh:// URL must hold no password, query or pin")
    # `hostname` is in lower case, and would miss a `Host` line that is not.
    host = re.sub(r":\d*$", "", parts.netloc.rpartition("@")[2]).strip("[]")
    folder = unquote(parts.path).rstrip("/")
    return SshAddress(host, unquote(parts.username or ""), port or 0, folder).checked()
