"""The HTTP API's access checks, request parsing and error responses."""

import asyncio
import codecs
import hmac
import math
import re
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar
from weakref import WeakSet

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware

from actp.errors import Refused
from actp.net.http import Handler, bearer, json_response
from actp.peer import frames
from actp.peer.commits import JOURNAL_ERRORS
from actp.peer.frames import invalid
from actp.peer.network import Network
from actp.peer.node import Node
from actp.system import accounts
from actp.wire.addresses import is_loopback
from actp.wire.jsontext import UNREADABLE, Json

MAX_BODY_BYTES = 6 * frames.MAX_MESSAGE_BYTES  # JSON may spell one byte with six
MAX_WAIT_SECONDS = 86400
QUERY_NUMBER_LIMIT = 1 << 62  # two such numbers still add up to one of SQLite's integers
ID_IN_PATH = "{id:[^/]+}"  # aiohttp's own pattern matches no id that has braces
NETWORK = web.AppKey("network", Network)

T = TypeVar("T")
Id = Annotated[str, msgspec.Meta(min_length=1, max_length=frames.MAX_ID_CHARACTERS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_WAIT_SECONDS)]


class Content(msgspec.Struct):
    parts: list[Json] | None = None
    text: str | None = None
    content: Any = None
    role: Literal["user", "agent"] | None = None
    message_id: Id | None = None
    peer_id: Id | None = None

    def checked_parts(self) -> list[Json]:
        """Raises Refused."""
        plain = self.text or self.content
        if not self.parts and plain in (None, ""):
            raise invalid("the message is empty; give it `parts` or `text`")
        parts = [frames.checked_part(p) for p in self.parts or frames.as_parts(plain)]
        frames.write(parts)
        return parts


def node_of(request: web.Request) -> Node:
    return request.app[NETWORK].node


async def read_body(request: web.Request, shape: type[T]) -> T:
    """Decodes JSON, whatever the content type. An empty body is `{}`. Raises Refused."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise frames.too_large()
    data = (await request.read()).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(data or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise invalid(f"the body has the wrong shape: {error}") from None
    except UNREADABLE as error:
        raise invalid(f"the body is not JSON in UTF-8: {error}") from None


def _parse_number(name: str, given: str, read: Callable[[str], Any]) -> Any:
    try:
        found = read(given)
    except ValueError:
        found = math.nan
    if not 0 <= found < QUERY_NUMBER_LIMIT:
        kind = "a whole number" if read is int else "a number"
        raise invalid(f"`{name}` must be {kind}, 0 or more")
    return found


def query_int(
    request: web.Request, name: str, default: int = 0, maximum: int = QUERY_NUMBER_LIMIT
) -> int:
    return min(int(_parse_number(name, request.query.get(name) or str(default), int)), maximum)


def query_seconds(request: web.Request, name: str, default: float = 0) -> float:
    return float(_parse_number(name, request.query.get(name) or str(default), float))


def query_deadline(request: web.Request, name: str, default: float = 0) -> float:
    return time.monotonic() + min(query_seconds(request, name, default), MAX_WAIT_SECONDS)


def newest_first(request: web.Request, default: str) -> bool:
    order = request.query.get("sort", default).removeprefix("created_")
    if order not in ("asc", "desc"):
        raise invalid("`sort` is asc or desc")
    return order == "desc"


def is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


def listing(request: web.Request, key: str, answer: Json) -> web.Response:
    """The original relay's conformance suite wants a bare array, and its SDK an object. Only the
    suite sends no Accept header."""
    is_bare = "Accept" not in request.headers and not request.query
    return json_response(answer[key] if is_bare else answer)


def page(key: str, items: list[Json], offset: int, total: int) -> Json:
    more = offset + len(items) < total
    next_offset = offset + len(items) if more else None
    return {
        key: items,
        "count": len(items),
        "total": total,
        "has_more": more,
        "next_offset": next_offset,
    }


@lru_cache(maxsize=16)
def _names_loopback(host: str) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host).strip("[]"))


def _check_caller(request: web.Request, token: str) -> None:
    headers = request.headers
    host = headers.get("Host", "localhost")
    # A page's <img> sends no Origin, and GET /recv takes messages; Sec-Fetch-Site gives it away.
    if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") or (
        "Origin" in headers and headers["Origin"] != f"{request.scheme}://{host}"
    ):
        raise Refused(403, "ERR_FORBIDDEN", "web pages may not call this API")
    if token:
        if not hmac.compare_digest(bearer(request).encode(errors="replace"), token.encode()):
            message = "this node needs `Authorization: Bearer TOKEN`, with its ACTP_PEER_TOKEN"
            raise Refused(401, "ERR_UNAUTHORIZED", message)
    elif not _names_loopback(host):
        raise Refused(403, "ERR_FORBIDDEN", "call this API as localhost or 127.0.0.1")


async def _check_account(request: web.Request) -> None:
    """Raises Refused unless the caller is known to run under the node's own account."""
    client = request.get_extra_info("peername")
    server = request.get_extra_info("sockname")
    if client and server:
        ends = accounts.endpoint(client), accounts.endpoint(server)
        if await asyncio.to_thread(accounts.is_own_account, *ends):
            return
    message = (
        "without a token this node answers only its own account, and it cannot tell that this "
        "call comes from that account. Start the node with a token in ACTP_PEER_TOKEN, and send "
        "`Authorization: Bearer TOKEN`."
    )
    raise Refused(403, "ERR_FORBIDDEN", message)


async def _handle(node: Node, request: web.Request, handler: Handler) -> web.StreamResponse:
    """No answer may tell of what a power cut could undo, nor may a refusal ("already final")."""
    try:
        response = await handler(request)
    except Refused:
        await node.synced()
        raise
    await node.synced()
    return response


def _refuse(node: Node, refusal: Refused) -> web.Response:
    message = str(refusal)
    answer: Json = {"ok": False, "error_code": refusal.code, "error": message, "message": message}
    if refusal.code == "ERR_AMBIGUOUS_PEER":
        answer["connected_peers"] = [peer.id for peer in node.peers.values() if peer.carrier]
    return json_response(answer, refusal.status)


def middleware(node: Node, token: str) -> Middleware:
    # The connections whose account has been checked, each known by the task that serves it.
    own_connections: WeakSet[asyncio.Task[None]] = WeakSet()

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_caller(request, token)
            if not token and request.task not in own_connections:
                await _check_account(request)
                own_connections.add(request.task)
            return await _handle(node, request, handler)
        except Refused as refusal:
            return _refuse(node, refusal)
        except web.HTTPRequestEntityTooLarge:
            return _refuse(node, frames.too_large())
        except web.HTTPClientError as error:
            code = "ERR_NOT_FOUND" if error.status == 404 else "ERR_INVALID_REQUEST"
            message = f"this node has no {request.method} {request.rel_url.raw_path}"
            return _refuse(node, Refused(error.status, code, message))
        except (ConnectionError, web.RequestPayloadError):
            return _refuse(node, invalid("the request's body was cut short or is unreadable"))
        except UnicodeEncodeError:
            return _refuse(node, invalid("the URL is not UTF-8"))
        except JOURNAL_ERRORS as error:
            node.fail(error)
            return _refuse(node, Refused(500, "ERR_INTERNAL", "the node cannot read its journal"))

    return check
