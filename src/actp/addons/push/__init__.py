"""Web Push to the chat page, through the browser's own push service. It needs no account.

protocol       encrypts and signs a message (RFC 8291 and 8292)
services       which addresses may be called, and the call
subscriptions  the server's key and the devices' subscriptions, on disk
messages       what a notification says, and what its buttons answer
pusher         sends the news to each device that may see it
routes         subscribing, the test button, and answers from a notification
"""

from actp.addons.attention import Attention
from actp.addons.push import routes
from actp.addons.push.pusher import Pusher
from actp.server.context import Context
from actp.server.feature import Feature
from actp.system.background import in_background


def feature(server: Context) -> Feature:
    pusher = Pusher(server)
    attention = Attention(server, pusher.announce)
    return Feature(
        routes=[routes.routes],
        state={routes.PUSHER: pusher},
        listener=attention.observe,
        running=lambda: in_background(attention.watch_questions()),
    )
