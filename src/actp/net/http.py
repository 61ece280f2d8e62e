"""What every HTTP API of actp shares: JSON responses, refusals and bearer tokens."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from actp.errors import Refused
from actp.wire.jsontext import encode

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {401: {"WWW-Authenticate": 'Bearer realm="actp"'}, 429: {"Retry-After": "30"}}


def json_response(body: object, status: int = 200) -> web.Response:
    headers = _HEADERS.get(status)
    return web.Response(
        body=encode(body), status=status, content_type="application/json", headers=headers
    )


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refusal:
        return json_response({"error": refusal.code, "message": str(refusal)}, refusal.status)
    except web.HTTPClientError as error:
        code = error.reason.lower().replace(" ", "_")
        response = json_response({"error": code, "message": error.reason.lower()}, error.status)
        response.headers.update({k: v for k, v in error.headers.items() if k == "Allow"})
        return response
    except (ConnectionError, web.RequestPayloadError):
        client_left = request.transport is None or request.transport.is_closing()
        if not (client_left or request.content.exception()):
            raise
        request.content.feed_eof()  # or aiohttp would try to read the rest, and log the same error
        message = "the body is cut short, or wrongly encoded"
        return json_response({"error": "bad_request", "message": message}, 400)


async def read_body(request: web.Request, limit: int, too_large: str) -> bytes:
    """Raises Refused, with the message `too_large`, for a body of over `limit` bytes."""
    if (request.content_length or 0) > limit:
        raise Refused(413, "too_large", too_large)
    body = bytearray()
    async for data in request.content.iter_any():
        body += data
        if len(body) > limit:
            raise Refused(413, "too_large", too_large)
    return bytes(body)


def bearer(request: web.Request) -> str:
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    return text.strip() if scheme.lower() == "bearer" else ""
