"""Listening: the address, its TLS, and the URL that clients should use."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web

from actp.config.settings import ServerSettings
from actp.errors import ActpError
from actp.net import tls
from actp.net.accepting import Acceptor
from actp.system.background import in_background
from actp.system.sockets import unix_family, with_short_path
from actp.wire.addresses import SOCKET_SCHEME, is_loopback, join_host, own_address

KEEPALIVE_SECONDS = 75.0  # between the requests of one connection
SHUTDOWN_SECONDS = 0.1  # for handlers to end; most hold a socket that would never close by itself
BACKLOG = 1024  # after a restart, every link dials at once
_SETTING = "`listen` in the settings"


def tls_for(settings: ServerSettings) -> tuple[ssl.SSLContext | None, str]:
    """The server's TLS, if it has any, and the pin if its certificate is self-made."""
    if settings.tls_cert:
        return tls.server_context(settings.tls_cert, settings.tls_key), ""
    if settings.insecure_listen or is_loopback(settings.address[0]):
        return None, ""
    path = os.path.join(settings.state_dir, "tls.pem")
    pin = tls.own_certificate(path)
    return tls.server_context(path), pin


def cannot_listen(host: str, port: int, error: Exception, chosen_with: str = _SETTING) -> ActpError:
    reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
    return ActpError(
        f"cannot listen on {join_host(host, port)}: {reason}. "
        f"Stop what uses that address, or choose another with {chosen_with}."
    )


class Site:
    """One application, on any number of sockets. They close with `stack`."""

    def __init__(self, app: web.Application, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._acceptor = Acceptor()
        app.middlewares.insert(0, self._acceptor.middleware)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            keepalive_timeout=KEEPALIVE_SECONDS,
            shutdown_timeout=SHUTDOWN_SECONDS,
        )

    async def listen(
        self,
        host: str,
        port: int,
        context: ssl.SSLContext | None = None,
        chosen_with: str = _SETTING,
    ) -> str:
        """Returns its URL. Raises ActpError."""
        await self._set_up()
        try:
            listeners = await _bind(self._stack, host, port)
        except (OSError, UnicodeError) as error:  # the second is for a malformed name
            raise cannot_listen(host, port, error, chosen_with) from None
        for listener in listeners:
            await self._accept(listener, context)
        port = listeners[0].getsockname()[1]
        return f"{'https' if context else 'http'}://{join_host(own_address(host), port)}"

    async def listen_privately(self, path: str) -> str:
        """On a Unix socket for our own user, in place of any that was left there. As `listen`."""
        await self._set_up()
        listener = self._stack.enter_context(socket.socket(unix_family()))
        try:
            Path(path).unlink(missing_ok=True)
            with_short_path(path, listener.bind)
            os.chmod(path, 0o600)  # before it listens
        except OSError as error:
            raise ActpError(f"cannot listen on {path}: {error.strerror}; check state_dir") from None
        self._stack.callback(Path(path).unlink, missing_ok=True)
        listener.listen(BACKLOG)
        listener.setblocking(False)
        await self._accept(listener, None)
        return SOCKET_SCHEME + path

    async def _set_up(self) -> None:
        if not self._runner.server:
            await self._runner.setup()
            self._stack.push_async_callback(self._runner.cleanup)

    async def _accept(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        assert self._runner.server
        accepting = self._acceptor.serve(listener, self._runner.server, context)
        await self._stack.enter_async_context(in_background(accepting))


@asynccontextmanager
async def listen(
    app: web.Application,
    host: str,
    port: int,
    context: ssl.SSLContext | None = None,
    chosen_with: str = _SETTING,
) -> AsyncIterator[str]:
    """Serve `app` on one address, and give its URL. Raises ActpError."""
    async with AsyncExitStack() as stack:
        yield await Site(app, stack).listen(host, port, context, chosen_with)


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
