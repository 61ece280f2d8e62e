"""A WebSocket between two nodes, accepted or dialled. The handshake awaits its frames."""

import asyncio
import base64
import os
import ssl
from collections import deque

from actp import __version__
from actp.errors import Refused
from actp.net import tls
from actp.net.socket import Socket
from actp.peer import frames
from actp.peer.carriers import MAX_FRAME_BYTES
from actp.peer.identity import Link
from actp.wire.jsontext import Json, encode
from actp.wire.websocket import TEXT, Frame

MAX_HEAD_BYTES = 16 << 10
USER_AGENT = "actp/"
KEY_HEADER = "Actp-Peer-Key"  # on a redial, for a host whose token has since been replaced


def unreachable(message: str) -> Refused:
    return Refused(503, "ERR_NOT_CONNECTED", message)


class PeerSocket(Socket):
    def __init__(self, *, secure: bool) -> None:
        super().__init__(MAX_FRAME_BYTES)
        self.secure = secure  # it has TLS
        self.unread: deque[Frame] = deque()
        self._arrived = asyncio.Event()
        self.on_frames = self._buffer

    def _buffer(self, received: list[Frame]) -> None:
        self.unread += received
        self._arrived.set()
        self.pause(True)  # so that a stranger cannot fill our memory while we decide

    def send_json(self, frame: Json) -> None:
        self.send([(TEXT, encode(frame))])

    async def peek(self) -> Json:
        """Returns the next frame, which stays in `unread`. Raises Refused if the socket is lost."""
        while not self.unread:
            if self._lost.is_set():
                raise unreachable("the other node hung up")
            self._arrived.clear()
            self.pause(False)
            await self._arrived.wait()
        return frames.read(self.unread[0][1]) or {}

    async def closed(self) -> None:
        await self._lost.wait()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._arrived.set()


class _Dialled(PeerSocket):
    masks = True

    def __init__(self, *, secure: bool) -> None:
        super().__init__(secure=secure)
        self._head: bytes | None = b""  # until the answer's headers are whole
        self.upgraded: asyncio.Future[bool] = asyncio.Future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            head, head_end, data = (self._head + data).partition(b"\r\n\r\n")
            self._head = None if head_end else head
            if len(head) > MAX_HEAD_BYTES or (head_end and not head.startswith(b"HTTP/1.1 101")):
                return self.abort()
            if head_end and not self.upgraded.done():
                self.upgraded.set_result(True)
        return super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if not self.upgraded.done():
            self.upgraded.set_result(False)


def _request(link: Link, own_key: str) -> bytes:
    head = [
        f"GET /{link.token} HTTP/1.1",
        f"Host: {link.address}",
        "Upgrade: websocket",
        "Connection: Upgrade",
        "Sec-WebSocket-Version: 13",
        f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}",
        f"User-Agent: {USER_AGENT}{__version__}",
    ]
    if own_key:
        head.append(f"{KEY_HEADER}: {own_key}")
    return ("\r\n".join(head) + "\r\n\r\n").encode()


async def dial(link: Link, own_key: str) -> PeerSocket:
    """Raises Refused. The token is sent only to a certificate that matches the pin."""
    socket = _Dialled(secure=bool(link.pin))
    where = link.address
    context = tls.client_context(pinned=True) if link.pin else None
    try:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(
            lambda: socket, link.host, link.port, ssl=context
        )
        if link.pin:
            tls.check_pin(transport.get_extra_info("ssl_object"), link.pin, where)
        transport.write(_request(link, own_key))
        if not await socket.upgraded:
            raise unreachable(f"what answers at {where} is not the node of this link")
    except BaseException as error:
        socket.abort()
        if isinstance(error, tls.WrongPin):
            message = f"the node at {where} is not the one that made this link; copy it again"
            raise Refused(403, "ERR_INVALID_TOKEN", message) from None
        if isinstance(error, OSError):
            why = "it does not speak TLS" if isinstance(error, ssl.SSLError) else error.strerror
            message = f"no node answers at {where} ({why or 'it hung up'}). Check that it runs."
            raise unreachable(message) from None
        raise
    return socket
