"""The chat page at /chat, made for a phone. The server renders; one small script shows and sends.

pairing       one-time codes that become child tokens
address       where a phone finds the page
page          the routes
socket        the page's WebSocket
overview      the list of a user's sessions
session_view  one session on one socket
links         the links that a phone holds
log           a conversation as rows of HTML
asking        an agent's questions as forms
markup        agents' text as safe HTML
"""

from functools import partial

from actp.doors.chat import links, page, pairing
from actp.doors.viewers import VIEWERS, Viewers
from actp.server.context import Context
from actp.server.feature import Feature


def feature(server: Context, viewers: Viewers) -> Feature:
    return Feature(
        routes=[pairing.routes, page.routes],
        admin_routes=pairing.admin_routes,
        state={VIEWERS: viewers, pairing.CODES: pairing.Codes()},
        running=partial(links.running, server),
    )
