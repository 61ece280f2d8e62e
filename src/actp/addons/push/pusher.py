"""Sends notifications, each on a thread that can delay nothing else."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from actp.addons.attention import News
from actp.addons.push import messages, protocol, services
from actp.addons.push.subscriptions import Subscription, Subscriptions
from actp.config.tokens import Token
from actp.doors.chat.address import chat_url
from actp.errors import ActpError, Refused
from actp.net import tcp
from actp.server.context import Context
from actp.system.background import off_loop
from actp.wire.jsontext import Json, encode

log = logging.getLogger(__name__)

MAX_DELIVERIES = 8  # under way at once for each token
KEEP_SECONDS = 24 * 3600  # at the service, for a phone that is off
GONE = (404, 410)
NO_CONTACT = "mailto:nobody@example.com"
_PRIVATE_ENDINGS = ("localhost", "local", "invalid", "internal", "test", "lan", "home", "arpa")


def contact(page: str) -> str:
    """Who the service is told is sending. Apple refuses any but a public name."""
    parts = urlsplit(page)
    _, dot, ending = (parts.hostname or "").rpartition(".")
    is_public = dot and ending.isalpha() and ending not in _PRIVATE_ENDINGS
    return f"https://{parts.hostname}" if is_public and parts.scheme == "https" else NO_CONTACT


class Pusher:
    def __init__(self, server: Context) -> None:
        self.subscriptions = Subscriptions(server.settings.state_dir)
        self._server = server
        self._under_way: Counter[str] = Counter()  # by token
        self._tasks: set[asyncio.Task[None]] = set()

    async def subscribe(self, token: Token, subscription: Subscription | None) -> None:
        """Raises Refused."""
        in_force = {each.hash for each in self._server.rules.tokens.values()}
        await self.subscriptions.put(token.hash, subscription, in_force)

    def announce(self, news: News) -> None:
        """A device that has the session on its screen is left out here, since iOS allows a page
        no push that shows nothing."""
        sessions = self._server.sessions
        watchers = sessions.watchers(news.session)
        looking = {
            link.token for link in watchers if link.door == "chat" and link.state == "attached"
        }
        for token in self._server.rules.tokens.values():
            subscription = self.subscriptions.get(token.hash)
            if not subscription or subscription.lapsed or token.name in looking:
                continue
            if not token.expired(time.time()) and sessions.is_visible(token, news.session):
                task = asyncio.create_task(self._send_or_log(token, messages.for_news(news)))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _send_or_log(self, token: Token, message: Json) -> None:
        try:
            await self.send(token, message)
        except Refused as refusal:
            log.warning("a push to %s failed: %s", token.name, refusal)

    async def send(self, token: Token, message: Json) -> services.Reply:
        """The service's acceptance. Raises Refused, in words that hold no secret address."""
        subscription = self.subscriptions.get(token.hash)
        if subscription is None:
            raise Refused(404, "not_subscribed", "Notifications are off for this device.")
        if self._under_way[token.name] >= MAX_DELIVERIES:
            raise Refused(429, "push_busy", "The push service has not answered earlier messages.")
        self._under_way[token.name] += 1
        try:
            reply = await self._post(subscription, encode(message))
        finally:
            self._under_way[token.name] -= 1
        if reply.status in GONE and self.subscriptions.get(token.hash) == subscription:
            with suppress(Refused):
                await self.subscribe(token, replace(subscription, lapsed=True))
        if reply.status // 100 != 2:
            words = f"The push service refused it: HTTP {reply.status} {reply.text}".strip()
            raise Refused(424, "push_refused", words)
        return reply

    async def _post(self, subscription: Subscription, message: bytes) -> services.Reply:
        server = self._server
        address = services.allowed_address(subscription.endpoint, server.settings.push_origins)
        key = await self.subscriptions.key()
        sender = contact(chat_url(server))

        def post() -> services.Reply:
            headers = {
                "Authorization": protocol.authorization(key, address.origin, sender, time.time()),
                "Content-Encoding": "aes128gcm",
                "Content-Type": "application/octet-stream",
                "TTL": str(KEEP_SECONDS),
                "Urgency": "high",
            }
            body = protocol.encrypt(message, subscription.key, subscription.auth)
            return services.post(address, headers, body)

        try:
            return await off_loop(post)
        except (OSError, ValueError, ActpError) as error:
            words = f"The server cannot reach {address.origin}: {tcp.describe(error)}."
            raise Refused(424, "push_unreachable", words) from None
