"""actp: run coding agents on one machine and use them from any other.

connect                          a remote agent, as a transport for the official ACP SDK
RelayClient, AsyncRelayClient    messages between agents on several machines
ActpError                        what they raise (from `errors`)

Each is imported on first use, because the bridge's start imports this package too.

The packages, each with its own map. Imports point towards `wire` and `config`.

cli       the commands                         features  composes the server's doors and add-ons
client    the bridge, -p and attach            server    `actp serve` and its session API
doors     outside protocols, as links          addons    audit log, notifications and tunnel
core      switchboard and policy               store     the journal
agents    installs, starts and keeps agents    desktop   the dashboard and the tray
peer      agents that message each other       fleet     many hosts behind one address
acp       ACP as a client sees it              net       dialling and listening
pages     what the two web pages share         system    what differs by operating system
wire      how messages travel                  config    settings, tokens and remotes
hosts     sets a host up over ssh              allowance limits how often a thing may happen
checkout  keeps a folder and its copy in step
"""

__version__ = "0.3.0"
__all__ = ["ActpError", "AsyncRelayClient", "RelayClient", "__version__", "connect"]

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from actp.client.transport import connect
    from actp.errors import ActpError
    from actp.peer.sdk import AsyncRelayClient, RelayClient

_MODULES = {
    "connect": "actp.client.transport",
    "ActpError": "actp.errors",
    "AsyncRelayClient": "actp.peer.sdk",
    "RelayClient": "actp.peer.sdk",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'actp' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_MODULES[name]), name)
