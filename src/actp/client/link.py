"""What a user can ask of a link, and the bridge that does it."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from actp.client.bridge import Bridge
from actp.client.paths import Paths
from actp.client.streams import BlockingStream, Service
from actp.client.target import Target
from actp.wire import forwarding
from actp.wire.jsontext import Json


class LinkOptions(Struct, frozen=True, kw_only=True):
    """The flags that the bridge, `-p`, `attach` and `actp.connect` share."""

    name: str | None = None
    cwd: str | None = None
    maps: Sequence[str] | Mapping[str, str] = ()
    forward: tuple[str, ...] = ()  # of `forwarding.KINDS`


def make_bridge(
    target: Target,
    agent: str,
    deliver: Callable[[bytes], None],
    options: LinkOptions,
    on_status: Callable[[str], None],
) -> Bridge:
    """Raises ActpError for options that cannot be used."""
    paths = Paths(options.cwd, options.maps)
    services = _forwarding(options.forward, lambda *args: bridge.open_stream(*args), on_status)
    bridge: Bridge = Bridge(
        target,
        agent,
        deliver,
        name=options.name,
        paths=paths,
        on_status=on_status,
        services=services,
    )
    return bridge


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
