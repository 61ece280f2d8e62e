"""What the chat page and its service worker call."""

from aiohttp import web

from actp.addons.push import messages, protocol, services
from actp.addons.push.pusher import Pusher
from actp.addons.push.subscriptions import Subscription
from actp.doors.chat import links
from actp.errors import Refused
from actp.net.http import json_response
from actp.server.auth import Routes
from actp.server.context import context, token_of
from actp.wire.jsontext import text

routes = Routes()

PUSHER = web.AppKey("pusher", Pusher)
MAX_BODY_BYTES = 4 << 10
_OUTCOMES = {"allow": "Allowed", "refuse": "Refused"}


async def _body(request: web.Request) -> bytes:
    return await request.clone(client_max_size=MAX_BODY_BYTES).read()


@routes.get("/chat/push")
async def describe(request: web.Request) -> web.Response:
    subscriptions = request.app[PUSHER].subscriptions
    subscription = subscriptions.get(token_of(request).hash)
    return json_response(
        {
            "key": protocol.public_key(await subscriptions.key()),
            "wanted": subscription is not None,
            "lapsed": subscription is not None and subscription.lapsed,
        }
    )


@routes.put("/chat/push")
async def subscribe(request: web.Request) -> web.Response:
    body = await _body(request)
    subscription = Subscription(
        text(body, "endpoint"), text(body, "keys", "p256dh"), text(body, "keys", "auth")
    )
    services.allowed_address(subscription.endpoint, context(request).settings.push_origins)
    try:
        protocol.encrypt(b"", subscription.key, subscription.auth)
    except ValueError:
        raise Refused(400, "bad_subscription", "The browser gave no usable keys.") from None
    await request.app[PUSHER].subscribe(token_of(request), subscription)
    return json_response({"ok": True})


@routes.delete("/chat/push")
async def unsubscribe(request: web.Request) -> web.Response:
    await request.app[PUSHER].subscribe(token_of(request), None)
    return json_response({"ok": True})


@routes.post("/chat/push/test")
async def test(request: web.Request) -> web.Response:
    message = messages.for_test(context(request).rules.host)
    reply = await request.app[PUSHER].send(token_of(request), message)
    return json_response({"message": f"The push service took it (HTTP {reply.status})."})


@routes.post("/chat/push/answer")
async def answer(request: web.Request) -> web.Response:
    """A button answers only the question that its notification was about."""
    server = context(request)
    token = token_of(request)
    body = await _body(request)
    session = server.sessions.by_name(token, text(body, "agent"), text(body, "session"))
    asked = server.sessions.questions(session) if session else []
    found = next((each for each in asked if str(each.id) == text(body, "question")), None)
    if session is None or found is None:
        raise Refused(410, "question_closed", links.QUESTION_CLOSED)
    choice = text(body, "choice")
    result = messages.results(messages.read(found)).get(choice)
    if result is None:
        raise Refused(400, "bad_request", "Open the question to answer it.")
    await links.answer(server, token, session, found.id, result)
    return json_response({"message": _OUTCOMES[choice]})
