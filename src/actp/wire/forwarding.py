"""What a client can forward. Each kind is also the name of the service that its bridge offers."""

from collections.abc import Iterable

from actp.errors import ActpError

MCP = "mcp"
PORTS = "ports"
SSH_AGENT = "ssh-agent"
KINDS = (MCP, PORTS, SSH_AGENT)
LOGIN = "login"  # not forwarded, but a token's settings can forbid it in the same way

# The server's services, besides LOGIN.
CONNECT = "connect"  # one connection to a port
NETWORK = "network"  # whether the token may forward ports, and which loopback it reaches

# In the response that opens a link: `actp login` would work, and the variables that hold a key.
LOGIN_HEADER = "Actp-Login"
KEYS_HEADER = "Actp-Keys"

LOOPBACKS = ("127.0.0.1", "::1")
PORT_NUMBERS = range(1, 65536)
MAX_OFFERS = 16  # ports that one link forwards by itself


def parse_kinds(lists: str | Iterable[str]) -> tuple[str, ...]:
    """The kinds that the values of `--forward` name. Raises ActpError."""
    joined = lists if isinstance(lists, str) else ",".join(lists)
    named = set(joined.replace(",", " ").split())
    if unknown := named.difference(KINDS):
        advice = " For one port, use `actp forward`." if min(unknown)[0].isdigit() else ""
        raise ActpError(f"--forward takes {', '.join(KINDS)}, but not {min(unknown)!r}.{advice}")
    return tuple(kind for kind in KINDS if kind in named)


def has_login_hint(error: bytes) -> bool:
    """Whether the server has added its advice for an agent that is not logged in."""
    return b" must be logged in on " in error or b" does not get the owner's login" in error


def refusal(token: str, kind: str) -> str:
    return f"token {token} may not use {kind}: see its `forbid` and `permissions` on the server"
