"""Listening: the address, its TLS, and the URL that clients should use."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from actp.config.settings import ServerSettings
from actp.errors import ActpError
from actp.net import tls
from actp.net.accepting import Acceptor
from actp.system.background import in_background
from actp.wire.addresses import is_loopback, join_host, own_address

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
    acceptor = Acceptor(context)
    app.middlewares.insert(0, acceptor.middleware)
    runner = web.AppRunner(
        app, access_log=None, keepalive_timeout=KEEPALIVE_SECONDS, shutdown_timeout=SHUTDOWN_SECONDS
    )
    async with AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        try:
            listeners = await _bind(stack, host, port)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise ActpError(
                f"cannot listen on {join_host(host, port)}: {reason}. "
                f"Stop what uses that address, or choose another with {chosen_with}."
            ) from None
        for listener in listeners:
            await stack.enter_async_context(in_background(acceptor.serve(listener, runner.server)))
        port = listeners[0].getsockname()[1]
        yield f"{'https' if context else 'http'}://{join_host(own_address(host), port)}"


async def _bind(stack: AsyncExitStack, host: str, port: int) -> list[socket.socket]:
    """A socket for each of the host's addresses that this machine has. Raises OSError."""
    found = await asyncio.get_running_loop().getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    listeners = []
    absent = OSError("it has no address")
    for family, _, _, _, address in dict.fromkeys(found):
        try:
            listener = socket.create_server(address, family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
            absent = error
        else:
            listener.setblocking(False)
            listeners.append(stack.enter_context(listener))
    if not listeners:
        raise absent
    return listeners
