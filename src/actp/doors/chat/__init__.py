"""The chat page at /chat, made for a phone. The server renders; the scripts show and send.

pairing       one-time codes that become child tokens
address       where a phone finds the page
page          the routes
folders       names and lists folders inside workspaces
socket        the page's WebSocket
overview      the list of a user's sessions
session_view  one session on one socket
prompts       a prompt's content, and what became of it
changes       a session's changed files, and each one's diff
outcomes      a session's badge, its job's outcome, and its cost
pickers       a session's mode and model
receipts      replies to actions, so that a repeated one is done once
links         the links that a phone holds
log           a conversation as rows of HTML
asking        an agent's questions as forms
markup        agents' text as safe HTML

In static/, main.js starts the page, state.js is its model, and each other script has one job.
"""

from functools import partial

from actp.doors.chat import changes, links, page, pairing
from actp.doors.chat.receipts import RECEIPTS, Receipts
from actp.doors.viewers import VIEWERS, Viewers
from actp.server.context import Context
from actp.server.feature import Feature


def feature(server: Context, viewers: Viewers) -> Feature:
    return Feature(
        routes=[pairing.routes, page.routes, changes.routes],
        admin_routes=pairing.admin_routes,
        state={VIEWERS: viewers, pairing.CODES: pairing.Codes(), RECEIPTS: Receipts()},
        running=partial(links.running, server),
    )
