"""Opens a WebSocket with the dialler, on an event loop."""

import asyncio
import socket
from collections.abc import Mapping
from concurrent.futures import Future
from typing import cast

from actp.net import tls
from actp.net.dialler import TcpDialler
from actp.net.endpoint import Endpoint
from actp.net.http_client import COMMON_HEADERS
from actp.net.socket import Socket
from actp.net.tcp import Deadline
from actp.system.threads import in_thread
from actp.wire import handshake
from actp.wire.handshake import BadResponse


async def open_websocket(
    websocket: Socket, endpoint: Endpoint, path: str, headers: Mapping[str, str], timeout: float
) -> None:
    """Connects `websocket`, which must mask. Nothing is sent before the endpoint's pin is checked.

    Raises what a dialler raises, and BadResponse if the upgrade is refused.
    """
    context = tls.client_context(pinned=bool(endpoint.pin)) if endpoint.tls else None
    headers = {"Host": endpoint.host_header, **COMMON_HEADERS, **headers}
    upgrade = _Upgrade(handshake.WebSocketUpgrade(path, headers), websocket)
    async with asyncio.timeout(timeout):
        connection = await _connect(endpoint, timeout)
        with tls.explained_failures(endpoint):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: upgrade,
                sock=connection,
                ssl=context,
                server_hostname=endpoint.server_name if context else None,
            )
        try:
            if endpoint.pin:
                ssl_object = transport.get_extra_info("ssl_object")
                tls.check_pin(ssl_object, endpoint.pin, endpoint.address)
            await upgrade.run()
        except BaseException:
            transport.abort()
            raise


async def _connect(endpoint: Endpoint, timeout: float) -> socket.socket:
    dial = in_thread(lambda: TcpDialler(endpoint).dial_without_tls(Deadline(timeout)))
    try:
        return await asyncio.wrap_future(dial)
    except asyncio.CancelledError:
        dial.add_done_callback(_close_unwanted)
        raise


def _close_unwanted(dial: Future[socket.socket]) -> None:
    if dial.exception() is None:
        dial.result().close()


class _Upgrade(asyncio.Protocol):
    """Reads the response, and hands the transport to the WebSocket before any frame is read."""

    def __init__(self, attempt: handshake.WebSocketUpgrade, websocket: Socket) -> None:
        self._attempt = attempt
        self._websocket = websocket
        self._reader = handshake.HeadReader()
        self._finished = asyncio.Event()
        self._error: OSError | None = None

    async def run(self) -> None:
        if not self._finished.is_set():
            self._transport.write(self._attempt.request)
        await self._finished.wait()
        if self._error:
            raise self._error

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            head = self._reader.feed(data)
            if head is None:
                return
            if head.status != handshake.SWITCHING_PROTOCOLS:
                raise BadResponse(f"HTTP {head.status}")
            self._attempt.check(head)
        except BadResponse as error:
            self._error = error
            self._transport.abort()
        else:
            self._websocket.take_over(self._transport)
            self._websocket.data_received(self._reader.rest)
        self._finished.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._error = self._error or BadResponse("it hung up")
        self._finished.set()
