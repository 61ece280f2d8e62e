"""What a user can ask of a link, and the bridge that does it."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from actp.client.bridge import Bridge
from actp.client.paths import Paths
from actp.client.streams import Service
from actp.client.target import Target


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
    services: dict[str, Service] = {}
    return Bridge(
        target,
        agent,
        deliver,
        name=options.name,
        paths=paths,
        on_status=on_status,
        services=services,
    )
