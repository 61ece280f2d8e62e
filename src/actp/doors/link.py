"""actp's own door: a resumable link over a WebSocket, for bridges and native clients."""

import asyncio
import binascii
import logging
import time
from collections.abc import Callable, Container, Mapping

from aiohttp import web

from actp.config.catalog import preset_of
from actp.config.schema import Agent
from actp.config.tokens import Token
from actp.core.records import Link
from actp.errors import Refused
from actp.net.liveness import LinkLiveness
from actp.net.socket import FrameSocket, Socket, offered_protocols
from actp.server.auth import Routes
from actp.server.context import context, token_of
from actp.server.hub import Hub
from actp.server.links import Caller
from actp.server.startup_port import StartupPort
from actp.server.streams import StreamLink
from actp.wire import codecs, forwarding, websocket
from actp.wire.channel import Gap
from actp.wire.connection import LinkProtocol
from actp.wire.jsontext import Json
from actp.wire.multiplexed import MultiplexedProtocol
from actp.wire.pieces import PROGRESS_HEADER, read_progress
from actp.wire.websocket import Frame, Violation

log = logging.getLogger(__name__)
routes = Routes()

MAX_SEQ_DIGITS = 19


@routes.get("/actp/v1/agents/{agent}/link")
async def link_door(request: web.Request) -> web.StreamResponse:
    server = context(request)
    token = token_of(request)
    agent = request.match_info["agent"]
    handshake = Handshake(request.headers)
    server.links.require_agent(token, agent)
    codec = choose_codec(offered_protocols(request))
    if handshake.link_id:
        link = server.hub.resume_link(token, agent, handshake.link_id, handshake.their_ack)
    else:
        link = await server.links.open(handshake.caller(token, agent, codec))
    socket = Socket(codecs.MAX_FRAME_BYTES)
    has_streams = isinstance(codec, codecs.StreamsCodec)
    streams = server.streams.admit(token, link.secret, link) if has_streams else None
    port = LinkPort(server.hub, link, socket, codec, handshake, streams=streams)
    headers = port.response_headers | _login_headers(token, server.settings.agent(agent))
    try:
        return await socket.serve(request, codec.name, headers)
    finally:
        port.socket_lost()


def _login_headers(token: Token, agent: Agent | None) -> dict[str, str]:
    """From these, a bridge tells its user how to log the agent in."""
    preset = agent and preset_of(agent)
    headers = {}
    if preset and preset.keys:
        headers[forwarding.KEYS_HEADER] = ", ".join(preset.keys)
    if preset and preset.piped_login_args and forwarding.LOGIN not in token.forbidden:
        headers[forwarding.LOGIN_HEADER] = "1"
    return headers


class Handshake:
    """What the headers of a link's request ask for. Raises Refused."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        last_seq = headers.get("Actp-Last-Seq") or "0"
        if not (last_seq.isascii() and last_seq.isdigit() and len(last_seq) <= MAX_SEQ_DIGITS):
            raise Refused(400, "bad_request", "Actp-Last-Seq must be a whole number")
        self.link_id = headers.get("Actp-Link-Id", "")  # empty for a new link
        self.their_ack = int(last_seq) if self.link_id else 0
        self.client_name = headers.get("Actp-Client-Name", "")
        self.offers = set(headers.get("Actp-Offer-Env", "").replace(",", " ").split())
        self.progress = read_progress(headers.get(PROGRESS_HEADER, "") if self.link_id else "")
        self.services = frozenset(headers.get("Actp-Services", "").replace(",", " ").split())
        self.first_message = b"" if self.link_id else _first_message(headers)

    def caller(self, token: Token, agent: str, codec: codecs.Codec) -> Caller:
        offers = tuple(self.offers) if codec.extra_controls else ()
        return Caller(token, agent, self.client_name, codec.max_message, offers=offers)


def _first_message(headers: Mapping[str, str]) -> bytes:
    """Message 1 of a new link, if the request brings it. Raises Refused."""
    try:
        line = binascii.a2b_base64(headers.get("Actp-First-Message", ""), strict_mode=True)
    except ValueError:
        line = None
    if line is None or b"\n" in line:
        raise Refused(400, "bad_request", "Actp-First-Message must be one line, in base64")
    return line


def choose_codec(offered: Container[str]) -> codecs.Codec:
    """The best of the subprotocols that a client offers. Raises Refused."""
    for name, codec in codecs.CODECS.items():
        if name in offered:
            return codec()
    raise Refused(426, "no_common_version", f"offer one of: {', '.join(codecs.CODECS)}")


class LinkPort(StartupPort):
    """The server's end of a link, for one socket's life. It does its I/O through `socket` and
    reads the time from `clock`, so it runs in memory too."""

    def __init__(
        self,
        hub: Hub,
        link: Link,
        socket: FrameSocket,
        codec: codecs.Codec,
        handshake: Handshake,
        clock: Callable[[], float] = time.monotonic,
        streams: StreamLink | None = None,
    ) -> None:
        self._hub = hub
        self._link = link
        self._socket = socket
        self._clock = clock
        channel = hub.channel(link)
        self._streams = streams
        if streams and isinstance(codec, codecs.StreamsCodec):
            self._protocol: LinkProtocol = MultiplexedProtocol(
                channel, codec, handshake.their_ack, clock(), streams.end, handshake.progress
            )
            streams.attach(self._flush_through_hub, handshake.services)
        else:
            self._protocol = LinkProtocol(channel, codec, handshake.their_ack, clock())
        self._liveness = LinkLiveness(self._protocol, clock())
        self._credential_requests: set[asyncio.Future[Json]] = set()
        socket.on_frames = self._receive
        hub.ports[link.id] = self
        if handshake.first_message:
            hub.receive(link, handshake.first_message + b"\n")
        self.response_headers = {
            "Actp-Link-Id": link.secret,
            "Actp-Last-Seq": str(channel.ack()),
            "Actp-Prompt-Timeout": str(int(hub.rules.server.prompt_timeout)),
        }
        if streams:
            self.response_headers["Actp-Streams-Epoch"] = streams.epoch
            self.response_headers |= streams.end.progress().header()
        hub.flush(link.id)
        if not handshake.link_id and (unused := handshake.offers.difference(link.offers)):
            self.say(
                f"agent {link.agent} does not take {', '.join(sorted(unused))}, so that is not "
                "sent. Add it to the agent's `credentials` in the server's settings."
            )
        if streams and not handshake.link_id:
            for kind in sorted(handshake.services.intersection(streams.token.forbidden)):
                self.say(forwarding.refusal(link.token, kind))

    def socket_lost(self) -> None:
        self._answer_credential_requests({})
        if self._streams:
            self._streams.detach(self._flush_through_hub)
        self._hub.detach(self._link, self)

    def _receive(self, frames: list[Frame]) -> None:
        try:
            data, controls = self._protocol.receive(frames, self._clock())
        except Gap as gap:
            self._drop("sequence_gap", str(gap), codecs.CLOSE_PROTOCOL)
            return
        except Violation as violation:
            self._drop("protocol_error", str(violation), codecs.CLOSE_PROTOCOL)
            return
        if data:
            self._hub.receive_soon(self._link, data)
        # After lines alone, their commit flushes. Any other frame may have been a ping or an ack.
        if controls or len(frames) > 1 or not data or self._protocol.wants_flush:
            self._hub.flush(self._link.id)
        for control in controls:
            if control.get("t") == "bye":
                self._hub.leave(self._link)
            elif control.get("t") == "credentials" and isinstance(control.get("values"), dict):
                self._answer_credential_requests(control["values"])

    def say(self, words: str) -> None:
        if self._protocol.codec.extra_controls:
            self._socket.send([codecs.control("status", message=words)])

    async def credentials(self, names: list[str]) -> dict[str, str]:
        """Asks the client for these variables. The answer is empty if it offered none, or if its
        socket is lost."""
        if not self._link.offers:
            return {}
        answer: asyncio.Future[Json] = asyncio.Future()
        self._credential_requests.add(answer)
        self._socket.send([codecs.control("credentials", names=names)])
        try:
            return await answer
        finally:
            self._credential_requests.discard(answer)

    def _answer_credential_requests(self, values: Json) -> None:
        for request in self._credential_requests:
            if not request.done():
                request.set_result(values)

    def flush(self) -> None:
        # A client that acks without reading must not fill our memory.
        if self._socket.drained.is_set():
            self._socket.send(self._protocol.outgoing(self._clock()))
        else:
            self._socket.on_drained = self._flush_through_hub

    def _flush_through_hub(self) -> None:
        self._hub.flush(self._link.id)

    def tick(self) -> None:
        now = self._clock()
        # While the disk is full we do not read, so the silence is ours.
        self._liveness.heard(self._socket.heard_at if self._hub.writable.is_set() else now)
        if self._liveness.tick(now):
            self.flush()
        else:
            self._drop("", "nothing was heard for too long", codecs.CLOSE_SILENT)

    def pause(self, paused: bool) -> None:
        self._socket.pause(paused)

    def end(self, code: str, message: str) -> None:
        if code == "replaced":
            self._close("", message, codecs.CLOSE_REPLACED)
        else:
            self._close(code, message, codecs.CLOSE_ENDED if code else websocket.NORMAL)

    def _drop(self, code: str, message: str, close_code: int) -> None:
        """Give up this socket. The link can be resumed."""
        log.info("link %s: dropping its socket: %s", self._link.label, message)
        self._close(code, message, close_code)
        self._hub.detach(self._link, self)

    def _close(self, code: str, message: str, close_code: int) -> None:
        if code:
            self._socket.send([codecs.control("error", code=code, message=message)])
        self._socket.close(close_code, message)
