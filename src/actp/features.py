"""Composes the doors and add-ons of `actp serve`. The server itself imports none of them."""

from actp.addons import audit, forwarding, login, metrics, notify, push, tunnel, usage
from actp.doors import acp_http, acp_websocket, ahp, chat, copies, harness, link, stream_link
from actp.doors.viewers import Viewers
from actp.fleet import host
from actp.server.context import Context
from actp.server.feature import Feature
from actp.server.jobs import routes as jobs


def make_features(server: Context) -> list[Feature]:
    """In the order in which they start. They end in the reverse order."""
    viewers = Viewers(server)
    doors = [
        Feature(routes=[link.routes]),
        jobs.feature(server),
        stream_link.feature(server),
        copies.feature(server),
        acp_websocket.feature(server),
        acp_http.feature(server),
        harness.feature(server),
        ahp.feature(server, viewers),
        chat.feature(server, viewers),
    ]
    reports = usage.feature(server)
    return [
        audit.feature(server),
        metrics.feature(),
        *doors,
        forwarding.feature(server),
        login.feature(server),
        notify.feature(server),
        reports,
        push.feature(server),
        tunnel.feature(server),
        host.feature(server, [*doors, reports]),
    ]
