"""One-time codes, each of which a browser can trade for a child of one token.

An offer has a long code for a link, and a short one to type. Using either spends both.
Codes live in memory, so a restart ends them.
"""

import asyncio
import re
import secrets
import time
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web

from actp.config import tokens
from actp.config.tokens import Token
from actp.config.values import FLEET_PREFIX
from actp.core import events
from actp.doors.chat.address import chat_url, obstacle
from actp.doors.viewers import is_in_force
from actp.errors import ActpError, Refused
from actp.net.http import json_response
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.wire.jsontext import Json, text

routes = Routes()
admin_routes = web.RouteTableDef()

CODE_SECONDS = 300.0
CODE_BYTES = 16
# 50 bits: at 10,000 guesses a second, one code in 375 million is hit before it expires.
SHORT_CODE_CHARACTERS = 10
_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_LOOKALIKES = str.maketrans("OIL", "011")
MAX_BODY_BYTES = 4 << 10  # of a request that anyone can send
REMEMBERED_CODES = 200  # spent ones too, to say what became of them
_AGAIN = "Run `actp pair` on the server's machine for a new one."


@dataclass
class _Offer:
    parent: Token
    expires_at: float
    used: bool = False


class Code(NamedTuple):
    long: str
    short: str


def _normalised(typed: str) -> str:
    return re.sub(r"[\s-]", "", typed).upper().translate(_LOOKALIKES)


class Codes:
    def __init__(self) -> None:
        self._offers: dict[str, _Offer] = {}  # by the code's hash

    def make(self, parent: Token, now: float) -> Code:
        long = secrets.token_urlsafe(CODE_BYTES)
        short = "".join(secrets.choice(_ALPHABET) for _ in range(SHORT_CODE_CHARACTERS))
        offer = _Offer(parent, now + CODE_SECONDS)
        for code in (long, short):
            self._offers[tokens.hash_token(code)] = offer
        while len(self._offers) > REMEMBERED_CODES:
            del self._offers[next(iter(self._offers))]
        half = SHORT_CODE_CHARACTERS // 2
        return Code(long, f"{short[:half]}-{short[half:]}")

    def spend(self, code: str, in_force: dict[str, Token], now: float) -> Token:
        """The token that the code was made for. Raises Refused."""
        offer = self._offers.get(tokens.hash_token(code))
        offer = offer or self._offers.get(tokens.hash_token(_normalised(code)))
        if offer is None:
            reason = "This pairing code is not known. It is mistyped, or the server has restarted."
            raise Refused(404, "unknown_code", f"{reason} {_AGAIN}")
        if offer.used:
            raise Refused(410, "code_used", f"This pairing code has been used already. {_AGAIN}")
        if now >= offer.expires_at:
            raise Refused(410, "code_expired", f"This pairing code has expired. {_AGAIN}")
        if not is_in_force(offer.parent, in_force, now):
            reason = "The token behind this pairing code was revoked or has expired."
            raise Refused(410, "token_gone", f"{reason} {_AGAIN}")
        offer.used = True
        return offer.parent


CODES = web.AppKey("pairing_codes", Codes)


def _offer(server: Context, codes: Codes, name: str) -> Json:
    """A pairing link for the token `name`, or for the only one. Raises Refused."""
    server.reloader.refresh()
    now = time.time()
    # A fleet's token works only through a gateway, and can have no child in this host's file.
    own = [t for t in server.rules.tokens.values() if not t.name.startswith(FLEET_PREFIX)]
    usable = {t.name: t for t in own if not (t.parent or t.expired(now))}
    if not usable:
        message = "there is no token to pair with; make one with `actp token create --name NAME`"
        raise Refused(409, "no_token", message)
    parent = usable.get(name or next(iter(usable)))
    if parent is None or (not name and len(usable) > 1):
        problem = f"cannot pair with token {name!r}" if name else "there are several tokens"
        message = f"{problem}. Choose one with --token: {', '.join(usable)}"
        raise Refused(400, "choose_token", message)
    code = codes.make(parent, now)
    return {
        "url": chat_url(server, pair=code.long),
        "code": code.short,
        "expiresAt": now + CODE_SECONDS,
        "token": parent.name,
        "warning": obstacle(server),
    }


@admin_routes.post("/pair")
async def make_code(request: web.Request) -> web.Response:
    name = request.query.get("token", "")
    return json_response(_offer(context(request), request.app[CODES], name))


@routes.post("/chat/pair")
@routes.token_from(None)
async def pair(request: web.Request) -> web.Response:
    server = context(request)
    body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
    server.reloader.refresh()
    codes = request.app[CODES]
    parent = codes.spend(text(body, "code"), server.rules.tokens, time.time())
    try:
        secret, name = await asyncio.to_thread(
            tokens.create_child, server.settings, parent, text(body, "device")
        )
    except ActpError as error:
        raise Refused(503, "not_saved", f"The server {error}. {_AGAIN}") from None
    server.control.report(events.DevicePaired(name, parent.name))
    return json_response({"token": secret, "name": name, "user": parent.user})


@routes.get("/chat/device")
async def device(request: web.Request) -> web.Response:
    """What revoking this token would stop."""
    sessions = context(request).sessions
    token = token_of(request)
    turns = [turn for session in sessions.live(token) for turn in sessions.running_turns(session)]
    own = sum(turn.token == token.name for turn in turns)
    return json_response({"name": token.name, "turns": own})


@routes.delete("/chat/pair")
async def unpair(request: web.Request) -> web.Response:
    server = context(request)
    token = token_of(request)
    if not token.parent:
        raise Refused(403, "forbidden", "this is no paired device; use `actp token revoke`")
    try:
        await asyncio.to_thread(tokens.revoke_token, server.settings, token.name)
    except ActpError as error:
        raise Refused(503, "not_saved", str(error)) from None
    server.reloader.refresh()
    return json_response({"ok": True})
