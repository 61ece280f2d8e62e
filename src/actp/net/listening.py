"""Listening: the address, its TLS, and the URL that clients should use."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from actp.config.settings import ServerSettings
from actp.errors import ActpError
from actp.net import tls
from actp.net.http import Handler
from actp.wire.addresses import is_loopback, join_host, own_address

HEADER_SECONDS = 10.0  # a connection that has not sent a whole request by then is closed
KEEPALIVE_SECONDS = 75.0  # between the requests of one connection
SHUTDOWN_SECONDS = 0.1  # for handlers to end; most hold a socket that would never close by itself
BACKLOG = 1024  # after a restart, every link dials at once


def tls_for(settings: ServerSettings) -> tuple[ssl.SSLContext | None, str]:
    """The server's TLS, if it has any, and the pin if its certificate is self-made."""
    if settings.tls_cert:
        return tls.server_context(settings.tls_cert, settings.tls_key), ""
    if settings.insecure_listen or is_loopback(settings.address[0]):
        return None, ""
    path = os.path.join(settings.state_dir, "tls.pem")
    pin = tls.own_certificate(path)
    return tls.server_context(path), pin


@asynccontextmanager
async def listen(
    app: web.Application,
    host: str,
    port: int,
    context: ssl.SSLContext | None = None,
    chosen_with: str = "`listen` in the settings",
) -> AsyncIterator[str]:
    """Serve `app`, and give its URL. Raises ActpError."""
    runner, accept = await _set_up(app)
    loop = asyncio.get_running_loop()
    try:
        server = await loop.create_server(accept, host or None, port, ssl=context, backlog=BACKLOG)
    except OSError as error:
        raise ActpError(
            f"cannot listen on {join_host(host, port)}: {error.strerror or error}. "
            f"Stop what uses that address, or choose another with {chosen_with}."
        ) from None
    try:
        port = server.sockets[0].getsockname()[1]
        yield f"{'https' if context else 'http'}://{join_host(own_address(host), port)}"
    finally:
        server.close()
        await runner.cleanup()


async def _set_up(app: web.Application) -> tuple[web.AppRunner, Callable[[], web.RequestHandler]]:
    """The app's runner, and what accepts a connection, giving it HEADER_SECONDS to ask."""
    waiting: set[web.RequestHandler] = set()

    @web.middleware
    async def arrived(request: web.Request, handler: Handler) -> web.StreamResponse:
        waiting.discard(request.protocol)
        return await handler(request)

    def expire(protocol: web.RequestHandler) -> None:
        if protocol in waiting:
            waiting.remove(protocol)
            protocol.force_close()

    def accept() -> web.RequestHandler:
        assert runner.server
        waiting.add(protocol := runner.server())
        loop.call_later(HEADER_SECONDS, expire, protocol)
        return protocol

    app.middlewares.insert(0, arrived)
    loop = asyncio.get_running_loop()
    runner = web.AppRunner(
        app, access_log=None, keepalive_timeout=KEEPALIVE_SECONDS, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    return runner, accept
