"""Joins the server to the fleet that `server.fleet` names. Without one, NATS is not imported."""

from actp.server.context import Context
from actp.server.feature import Feature


def feature(server: Context, doors: list[Feature]) -> Feature:
    """Gateways reach the HTTP API and `doors`. Raises ActpError for settings that cannot work."""
    if server.settings.fleet is None:
        return Feature()
    from actp.fleet.member import Member

    return Feature(running=Member(server, server.settings.fleet, doors).running)
