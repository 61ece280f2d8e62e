"""A WebSocket between two nodes, accepted or dialled. The handshake awaits its frames."""

from actp.errors import ActpError, Refused
from actp.net import tcp, tls
from actp.net.async_dialler import open_websocket
from actp.net.endpoint import Endpoint
from actp.net.queued_socket import QueuedSocket
from actp.peer import frames
from actp.peer.carriers import MAX_FRAME_BYTES
from actp.peer.identity import Link
from actp.wire.handshake import BadResponse
from actp.wire.jsontext import Json, encode
from actp.wire.websocket import TEXT

USER_AGENT = "actp/"
KEY_HEADER = "Actp-Peer-Key"  # on a redial, for a host whose token has since been replaced


def unreachable(message: str) -> Refused:
    return Refused(503, "ERR_NOT_CONNECTED", message)


class PeerSocket(QueuedSocket):
    def __init__(self, *, secure: bool, masks: bool = False) -> None:
        super().__init__(MAX_FRAME_BYTES, masks=masks)
        self.secure = secure  # it has TLS

    def send_json(self, frame: Json) -> None:
        self.send([(TEXT, encode(frame))])

    async def peek(self) -> Json:
        """Returns the next frame, which stays in `unread`. Raises Refused if the socket is lost."""
        if not await self.wait_for_frame():
            raise unreachable("the other node hung up")
        return frames.read(self.unread[0][1]) or {}

    async def closed(self) -> None:
        await self._lost.wait()


async def dial(link: Link, own_key: str, timeout: float) -> PeerSocket:
    """Raises Refused or TimeoutError. The token goes only to a certificate that matches the pin."""
    socket = PeerSocket(secure=bool(link.pin), masks=True)
    where = link.address
    headers = {KEY_HEADER: own_key} if own_key else {}
    try:
        endpoint = Endpoint(link.host, link.port, tls=bool(link.pin), pin=link.pin)
        await open_websocket(socket, endpoint, f"/{link.token}", headers, timeout)
    except tls.WrongPin:
        message = f"the node at {where} is not the one that made this link; copy it again"
        raise Refused(403, "ERR_INVALID_TOKEN", message) from None
    except tls.NotTls:
        message = f"no node answers at {where} (it does not speak TLS). Check that it runs."
        raise unreachable(message) from None
    except ActpError as error:
        raise unreachable(str(error)) from None
    except BadResponse:
        raise unreachable(f"what answers at {where} is not the node of this link") from None
    except TimeoutError:
        raise
    except (OSError, ValueError) as error:
        message = f"no node answers at {where} ({tcp.describe(error)}). Check that it runs."
        raise unreachable(message) from None
    return socket
