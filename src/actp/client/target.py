"""Which server a name means, and which token goes to it.

The bridge dials with only this imported. msgspec would delay that by half, so it comes later.
"""

import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from actp.errors import ActpError
from actp.net.dialler import Dialler, ReusingDialler, SocketDialler, TcpDialler
from actp.net.endpoint import Endpoint, endpoint_of
from actp.wire.addresses import SOCKET_SCHEME

DIAL_AHEAD_SECONDS = 15.0
PRIVATE_SOCKET_URL = "http://localhost"  # what requests on such a socket are addressed to


class Target(Endpoint):
    """A server's endpoint, with its name and token. Raises ActpError if `url` is not a server's."""

    def __init__(self, name: str, url: str, token: str) -> None:
        self.name = name
        self.url = url
        self.token = token
        self.offered: dict[str, str] = {}  # variables that it gets if it asks for them
        self._reusing: ReusingDialler | None = None
        try:
            endpoint = endpoint_of(url)
            parts = urlsplit(url)
            if not (re.fullmatch(r"[^\x00-\x20\x7f@?]+", url) and parts.path.isascii()):
                raise ValueError("it has a login, a query or stray characters")
        except ValueError:
            raise ActpError(
                f"{name!r} is neither a saved remote nor a URL like https://HOST:PORT. "
                "`actp remote list` shows the saved ones."
            ) from None
        if parts.fragment:
            is_pin = re.fullmatch(r"sha256=[0-9a-fA-F]{64}", parts.fragment)
            if not (is_pin and endpoint.tls):
                raise ActpError("only a whole pin can follow #, as in https://HOST:PORT#sha256=...")
        pin = parts.fragment.removeprefix("sha256=")
        super().__init__(endpoint.host, endpoint.port, tls=endpoint.tls, pin=pin)
        self.prefix = parts.path.rstrip("/")
        self.shown = f"{parts.scheme}://{parts.netloc}{self.prefix}"

    @property
    def is_private(self) -> bool:
        """Whether nobody on the way can read a token."""
        return self.tls or self.is_local

    def dialler(self) -> Dialler:
        """The way to reach this server."""
        return self._reusing or TcpDialler(self)

    def connect_ahead(self, early: "Target | None" = None) -> None:
        """For a command: starts the one connection that its requests and its link will share.

        It returns at once, so that imports overlap the dial. The first use raises any failure.
        `early` is from `dial_early`; its connection is taken over if it is to this server.
        """
        if early and early.url == self.url:
            self._reusing = early._reusing
            return
        self._reusing = ReusingDialler(self.dialler())
        self._reusing.dial_ahead(DIAL_AHEAD_SECONDS)
        if self.tls:
            import actp.net.tls  # noqa: F401  # the dial needs it next

    def never_ask(self) -> None:
        """From now on, dialling fails where it would ask for a password."""

    def wait_for_connection(self) -> None:
        if self._reusing:
            self._reusing.wait()


class SshTarget(Target):
    """A server that is reached by ssh. Raises ActpError if `url` is not such a server's."""

    def __init__(self, name: str, url: str, token: str) -> None:
        from actp.config.ssh_url import parse_ssh_url
        from actp.net.ssh_dialler import SshDialler

        super().__init__(name, PRIVATE_SOCKET_URL, token)
        try:
            address = parse_ssh_url(url)
        except ValueError as error:
            raise ActpError(str(error)) from None
        self.url = self.shown = address.url
        self.host = address.host
        self._ssh = SshDialler(address)

    @property
    def host_header(self) -> str:
        return "localhost"

    @property
    def is_local(self) -> bool:
        return False

    @property
    def is_private(self) -> bool:
        return True

    def dialler(self) -> Dialler:
        return self._reusing or self._ssh

    def never_ask(self) -> None:
        self._ssh.may_ask = False


class SocketTarget(Target):
    """A server on this machine that has no port."""

    def __init__(self, name: str, url: str, token: str) -> None:
        super().__init__(name, PRIVATE_SOCKET_URL, token)
        self.url = self.shown = url

    def dialler(self) -> Dialler:
        return self._reusing or SocketDialler(self.url.removeprefix(SOCKET_SCHEME))


def target_of(name: str, url: str, token: str = "") -> Target:
    """Raises ActpError."""
    if url.startswith("ssh://"):
        return SshTarget(name, url, token)
    return (SocketTarget if url.startswith(SOCKET_SCHEME) else Target)(name, url, token)


def dial_early(server: str, config: str | None) -> Target | None:
    """Starts a dial, if the URL is at hand. Nothing is sent, and `resolve` reports any mistake."""
    url = server
    if "://" not in server:
        from actp.config import remote_cache

        url = remote_cache.url_of(server, config)
    try:
        target = target_of(server, url)
    except ActpError:
        return None
    if not target.is_private:
        return None
    target.connect_ahead()
    if isinstance(target, SshTarget):  # starting ssh is work, and imports would slow it
        target.wait_for_connection()
    return target


def split_address(address: str) -> tuple[str, str]:
    """The two parts of AGENT@SERVER. Raises ActpError."""
    agent, _, server = address.partition("@")
    if not (agent and server) or "://" in agent or not agent.isprintable():
        raise ActpError("name the agent and its server, as in `claude@workstation`")
    return agent, server


def split_optional_agent(address: str) -> tuple[str, str]:
    """The two parts of [AGENT@]SERVER. The @ of `ssh://USER@HOST` names no agent."""
    agent, _, server = address.partition("@")
    if not server or "://" in agent:
        return "", address
    return agent, server


def resolve(
    server: str,
    *,
    config: str | None = None,
    token: str | None = None,
    token_env: str | None = None,
    token_file: str | None = None,
    insecure: bool = False,
    offer_env: Sequence[str] = (),
) -> Target:
    """`server` is a URL, a saved remote's name, or a host. Raises ActpError."""
    from actp.config.remotes import find_remote

    remote = None if "://" in server else find_remote(server, config)
    bare_host = not remote and "://" not in server
    if remote:
        target = target_of(server, remote.url)
        insecure = insecure or remote.insecure
    else:
        target = _target_of_host(server) if bare_host else target_of(server, server)
    if not (target.is_private or insecure):
        raise ActpError(
            f"{target.shown} would carry your token in clear text. Use https://, or pass "
            "--insecure if that network is private."
        )
    given = token or _given_token(token_env, token_file)
    token = (given or (remote and remote.token()) or os.environ.get("ACTP_TOKEN", "")).strip()
    if not token:
        unknown = f"no remote is saved as {server} (see `actp remote list`), and "
        save = "Save"
        if bare_host and ":" not in server:
            save = f"If you can ssh to it, run `actp up {server}`. Otherwise save"
        raise ActpError(
            f"{unknown if bare_host else ''}there is no token for {target.shown}. {save} one with "
            "`actp remote add NAME URL --token-stdin`, or pass --token-env NAME or "
            "--token-file PATH."
        )
    if not re.fullmatch(r"[!-~]+", token):
        raise ActpError("the token has spaces or stray characters in it; copy it again")
    target.token = token
    target.offered = {name: _offered_value(name) for name in offer_env}
    return target


def _offered_value(name: str) -> str:
    from actp.config.saved_remote import check_variable_name

    check_variable_name("--offer-env", name)
    if not (value := os.environ.get(name)):
        shown = name if name.isupper() else "that variable"
        raise ActpError(f"--offer-env: {shown} is not set here. Set it, or leave the flag out.")
    return value


def _target_of_host(server: str) -> Target:
    secure = Target(server, f"https://{server}", "")
    plain = secure.is_local and not secure.pin
    return Target(server, f"http://{server}", "") if plain else secure


def _given_token(token_env: str | None, token_file: str | None) -> str:
    from actp.config.saved_remote import check_variable_name, read_token_file

    if token_env:
        check_variable_name("--token-env", token_env)
        source = f"the variable {token_env}"
        token = os.environ.get(token_env, "")
    elif token_file:
        source = f"the token file {token_file}"
        token = read_token_file(token_file)
    else:
        return ""
    if not token.strip():
        raise ActpError(f"{source} is empty; put a token from `actp token create` in it")
    return token
