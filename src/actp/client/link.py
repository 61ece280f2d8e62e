"""What a user can ask of a link, and the bridge that does it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec import Struct, structs

from actp.client.bridge import Bridge
from actp.client.login_help import LoginHelp
from actp.client.paths import Paths
from actp.client.streams import BlockingStream, Service
from actp.client.target import Target
from actp.client.text import warn
from actp.config.home import absolute
from actp.errors import ActpError
from actp.wire import forwarding
from actp.wire.folders import WORKSPACE_SCHEME
from actp.wire.jsontext import Json


class LinkOptions(Struct, frozen=True, kw_only=True):
    """The flags that the bridge, `-p`, `attach` and `actp.connect` share."""

    name: str | None = None
    cwd: str | None = None
    maps: Sequence[str] | Mapping[str, str] = ()
    forward: tuple[str, ...] = ()  # of `forwarding.KINDS`
    mcp_configs: Sequence[str] = ()  # files, whose servers are forwarded
    offer_mcp: bool = False  # the client's MCP commands are sent, to be run on the server
    here: bool | str = False  # a folder stands in for each one that the client names
    arguments: Sequence[str] = ()  # of a bridge that an editor runs, for its login button

    def in_terminal(self) -> "LinkOptions":
        """With no editor to name a folder, `here` means the current one."""
        if not self.here:
            return self
        folder = self.shared_folder() or _current_folder()
        return structs.replace(self, here=folder, cwd=folder)

    def for_session(self, session: Mapping[str, object]) -> "LinkOptions":
        """A job never works in the copy that `here` keeps, and `here` may be a saved flag."""
        if session.get("here") and not self.here:
            warn("without --here, this session's edits stay on the server until `actp take`.")
        if not (self.here and session.get("job")):
            return self
        warn("--here is left out, since a job keeps its own folder. `actp take` brings its work.")
        return structs.replace(self, here=False, cwd=None)

    def shared_folder(self) -> str | None:
        """The one folder that `here` is for, if there is only one. Raises ActpError."""
        if self.maps or (self.cwd or "").startswith(WORKSPACE_SCHEME):
            raise ActpError(
                "--here works on a folder of this machine. Leave out --map and --cwd actp://."
            )
        if isinstance(self.here, str):
            return self.here
        return self.cwd and absolute(self.cwd)


def _current_folder() -> str:
    """As the shell spells it, which may be through a link."""
    spelled = os.environ.get("PWD", "")
    is_current = os.path.isabs(spelled) and os.path.realpath(spelled) == os.getcwd()
    return spelled if is_current else os.getcwd()


def make_bridge(
    target: Target,
    agent: str,
    deliver: Callable[[bytes], None],
    options: LinkOptions,
    on_status: Callable[[str], None],
) -> Bridge:
    """Raises ActpError for options that cannot be used."""
    services = _forwarding(options.forward, lambda *args: bridge.open_stream(*args), on_status)
    forwarder = None
    forwards_mcp = forwarding.MCP in options.forward
    if options.mcp_configs or forwards_mcp:
        from actp.client.forwarding.mcp.forwarder import Forwarder

        forwarder = Forwarder(options.mcp_configs, on_status, clients_too=forwards_mcp)
        services[forwarding.MCP] = forwarder.serve
    bridge: Bridge = _kind_of_bridge(options)(
        target,
        agent,
        deliver,
        name=options.name,
        logins=LoginHelp(agent, target.name, target.offered, options.arguments),
        offer_mcp=options.offer_mcp,
        on_status=on_status,
        services=services,
    )
    if forwarder:  # ahead of all else, while a session's folder is still this machine's
        send = bridge.send
        bridge.send = lambda data: send(forwarder.rewrite(data))  # type: ignore[method-assign]
    return bridge


def _kind_of_bridge(options: LinkOptions) -> Callable[..., Bridge]:
    if options.here:
        from actp.client.here.bridge import HereBridge

        return partial(HereBridge, cwd=options.shared_folder())
    paths = Paths(options.cwd, options.maps)
    if options.maps:
        from actp.client.here.drift import MappedBridge

        return partial(MappedBridge, paths=paths)
    return partial(Bridge, paths=paths)


def _forwarding(
    kinds: Sequence[str],
    open_stream: Callable[[str, Json], BlockingStream],
    say: Callable[[str], None],
) -> dict[str, Service]:
    services: dict[str, Service] = {}
    if forwarding.PORTS in kinds:
        from actp.client.forwarding.offers import Offers

        services[forwarding.PORTS] = Offers(open_stream, say).serve
    if forwarding.SSH_AGENT in kinds:
        from actp.client.forwarding import ssh_agent

        services[forwarding.SSH_AGENT] = ssh_agent.service()
    return services
