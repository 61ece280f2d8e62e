"""The chat page at /chat, made for a phone. The server renders; one small script shows and sends.

pairing    one-time codes that become child tokens    address   where a phone finds the page
page       the routes, and the page's WebSocket       links     the links that a phone holds
follower   one session on one socket                  log       a conversation as rows of HTML
asking     an agent's questions as forms              markup    agents' text as safe HTML
overview   the list of a user's sessions
"""

from actp.doors.chat import page, pairing
from actp.doors.chat.links import running
from actp.doors.chat.pairing import admin_routes

__all__ = ["admin_routes", "routes", "running"]

routes = [*pairing.routes, *page.routes]
