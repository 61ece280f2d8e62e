"""The bridge's end of a link, as a state machine with no I/O, threads or clock.

Its owner reports what happened:

    from the client   client_sent, client_quit, delivered
    from its streams  open_stream, and the calls of each `Stream`
    from the dialler  connected, dial_failed
    from the socket   frames_received, heard, socket_lost
    from the clock    tick

After each report it collects `take_frames`, `take_lines` and `take_status`, and closes its socket
if the state is no longer `online`. While it has no socket, it follows `next_action`.
"""

from collections.abc import Callable, Collection, Mapping

import msgspec

from actp.client.guard import Guard
from actp.client.login_help import LoginHelp
from actp.client.paths import Paths
from actp.errors import ActpError, LoginNeeded, Refused, StreamReset
from actp.net import backoff
from actp.net.liveness import LinkLiveness
from actp.wire import codecs, rpc
from actp.wire.channel import Channel, Gap
from actp.wire.connection import TICK_SECONDS, LinkProtocol
from actp.wire.handshake import base64
from actp.wire.jsontext import Json, text
from actp.wire.multiplexed import LinkEnd, MultiplexedProtocol
from actp.wire.pieces import PROGRESS_HEADER, read_progress
from actp.wire.streams import Stream, refuse
from actp.wire.websocket import Frame, Violation

DIAL_SECONDS = 15.0
FIRST_REDIAL_SECONDS = 4.0  # a dial into a dead network is given up early, and then ever later
REDIAL_TIMEOUT_SHARE = 0.25  # of the time offline, added to that
VIOLATION_SPACING_SECONDS = 0.5  # between sockets that end in a protocol error
OFFLINE_SECONDS = 600.0  # awake, before the client's open requests are failed
MAX_CLIENT_NAME_CHARACTERS = 128
MAX_FIRST_MESSAGE_BYTES = 2048  # as a header, well inside the 8 KiB that proxies allow for all
FINAL_STATUSES = (401, 403, 404, 409, 410)  # from actp itself, not from a proxy or a portal
RESUMABLE_ERRORS = ("sequence_gap", "protocol_error")


class Dial(msgspec.Struct):
    """Open a WebSocket with these headers, then report `connected` or `dial_failed`."""

    headers: dict[str, str]
    timeout: float


class Wait(msgspec.Struct):
    """Ask again after this long, or sooner if the client does something."""

    seconds: float


class Stop(msgspec.Struct):
    """The link is over."""


class _Online(msgspec.Struct):
    """What lasts as long as one socket."""

    protocol: LinkProtocol
    liveness: LinkLiveness
    since: float
    said_bye: bool = False


class _Offline(msgspec.Struct):
    """What lasts from the loss of one socket to the next socket."""

    since: float
    earliest_dial: float  # even for a client that is waiting
    next_dial: float
    client_waits: bool = False
    login_advice: str = ""  # set once no dial can succeed until the user has logged in
    awake_seconds: float = 0.0  # counted in ticks, which stop while the machine sleeps


def too_old(server: str) -> StreamReset:
    message = f"{server} runs an actp that is too old for this; upgrade actp there and restart it"
    return StreamReset("unsupported", message)


class BridgeState:
    """`server` names the server in words for a person. `offered` holds the variables that it gets
    if it asks for them. `jitter` is a source of random fractions. The server may open streams to
    `services` and no others; `on_stream` gets each."""

    def __init__(
        self,
        server: str,
        client_name: str,
        *,
        paths: Paths | None = None,
        logins: LoginHelp | None = None,
        offer_mcp: bool = False,
        offered: Mapping[str, str] = {},
        services: Collection[str] = (),
        on_stream: Callable[[Stream], None] = refuse,
        jitter: Callable[[], float] = backoff.random_fraction,
    ) -> None:
        self.channel = Channel()
        self._end = LinkEnd(dials=True)
        self.streams = self._end.streams
        self.streams.on_open = self._stream_opened
        self.ended = False
        self.loss: str | None = None  # why the link ended, unless the client quit
        self._server = server
        self._client_name = client_name[:MAX_CLIENT_NAME_CHARACTERS]
        self._offered = offered
        self._jitter = jitter
        self._services = services
        self._on_stream = on_stream
        self._epoch = ""  # names the server's memory of our streams
        self._link_id = ""
        self._codecs = dict(codecs.CODECS)
        self._max_message = min(codec.max_message for codec in self._codecs.values())
        self._online: _Online | None = None
        self._offline: _Offline | None = None  # both are None before the first socket
        self._delivering = False
        self._quitting = False
        self._for_client = b""
        self._status: list[str] = []
        self._guard = Guard(paths or Paths(), logins or LoginHelp(), self._say, offer_mcp)

    # Output

    @property
    def online(self) -> bool:
        return self._online is not None

    @property
    def login_advice(self) -> str:
        """What the user must do to end this outage, if anything."""
        offline = self._offline
        return offline.login_advice if offline else ""

    def take_frames(self, now: float) -> list[Frame]:
        """The frames to write to the socket."""
        online = self._online
        if online is None:
            return []
        frames = online.protocol.outgoing(now)
        if self._quitting and not online.said_bye and online.protocol.all_sent:
            frames.append(codecs.control("bye"))
            online.said_bye = True
        return frames

    def take_lines(self) -> bytes:
        """Whole lines for the client."""
        data = self._for_client
        self._for_client = b""
        return data

    def take_status(self) -> list[str]:
        """Words for a person."""
        status = self._status
        self._status = []
        return status

    def next_action(self, now: float) -> Dial | Wait | Stop:
        """What an owner with no socket does next."""
        if self.ended:
            return Stop()
        offline = self._offline
        if offline is None:
            return Dial(self._request_headers(), DIAL_SECONDS)
        hurried = offline.client_waits or self._quitting
        due = offline.earliest_dial if hurried else offline.next_dial
        if now < due:
            return Wait(due - now)
        offline.client_waits = False
        timeout = FIRST_REDIAL_SECONDS + (now - offline.since) * REDIAL_TIMEOUT_SHARE
        return Dial(self._request_headers(), min(timeout, DIAL_SECONDS))

    # From the client

    def client_sent(self, data: bytes) -> None:
        """`data` is whole lines."""
        waiting = self.channel.outbox.size
        if self._online:
            waiting += self._online.protocol.held_bytes
        onward, errors = self._guard.from_client(data, self._max_message, waiting)
        self._queue(onward)
        self._for_client += errors
        if self.loss is not None:
            self._fail_requests(f"remote session lost: {self.loss}")
        elif self._offline:
            self._offline.client_waits = True

    def client_quit(self) -> None:
        """The server is told so, after all that the client sent."""
        self._quitting = True
        self.streams.reset_unclosed("link_ended", "the client has quit")

    def open_stream(self, service: str, params: Json) -> Stream:
        """Raises StreamReset."""
        if self.ended or self._quitting:
            raise StreamReset("link_ended", self.loss or "the client has quit")
        if codecs.StreamsCodec.name not in self._codecs:
            raise too_old(self._server)
        return self.streams.open(service, params)

    def delivered(self, now: float) -> None:
        """The client has all lines from `frames_received`. Only now are they acknowledged."""
        self._delivering = False
        self.channel.settle()
        if self._online:
            self._online.liveness.heard(now)

    def give_up(self, reason: str) -> None:
        """Ends the link. Unless the client has quit, its open requests fail with `reason`."""
        if self.ended:
            return
        self.ended = True
        self.streams.end("link_ended", reason)
        if self._online:
            self._online.protocol.release()
        self._online = None
        self._offline = None
        if not self._quitting:
            self.loss = reason
            self._fail_requests(f"remote session lost: {reason}")

    # From the dialler

    def connected(self, headers: Mapping[str, str], now: float) -> None:
        """`headers` are those of the 101 response, with their names in lower case.

        Raises ActpError if the socket cannot carry this link. Close it, and report `dial_failed`.
        """
        if self.ended:
            return
        codec = self._codecs.get(headers.get("sec-websocket-protocol", ""))
        link_id = headers.get("actp-link-id")
        their_ack = headers.get("actp-last-seq") or "0"
        if codec is None or link_id is None or not their_ack.isdecimal():
            raise ActpError(f"the WebSocket at {self._server} is not actp's; check the URL")
        if self._offered and not codec.extra_controls:
            raise ActpError(f"{self._server} cannot take credentials; leave out --offer-env")
        if self._link_id not in ("", link_id) or not self.channel.can_resume_from(int(their_ack)):
            raise Refused(410, "link_gone", "the server has lost messages that it had taken")
        if self._offline and not self._quitting:
            self._say(f"reconnected to {self._server}")
        self._link_id = link_id
        self._guard.logins.connected(headers)
        self._codecs = {codec.name: codec}  # what is queued was sized for this one
        self._max_message = codec.max_message
        protocol = self._start_protocol(codec(), headers, int(their_ack), now)
        self._online = _Online(protocol, LinkLiveness(protocol, now), since=now)
        self._offline = None

    def dial_failed(self, error: ActpError, now: float) -> None:
        """Decides between trying again and giving up. A first dial is never tried again."""
        offline = self._offline
        if offline is None or (isinstance(error, Refused) and error.status in FINAL_STATUSES):
            self.give_up(str(error))
            return
        if isinstance(error, LoginNeeded) and not offline.login_advice:
            offline.login_advice = str(error)
            self._say(str(error))
        if offline.awake_seconds >= OFFLINE_SECONDS:
            minutes = round(offline.awake_seconds / 60)
            reason = f"offline for {minutes} minutes, and still trying: {error}"
            self._fail_requests(reason)
            self.streams.reset_unclosed("away", reason)
        offline.earliest_dial = now + backoff.REDIAL.shortest
        offline.next_dial = now + backoff.REDIAL.pause(now - offline.since, self._jitter())

    # From the socket

    def frames_received(self, frames: list[Frame], now: float) -> None:
        """Report `delivered` once the client has the lines that come of these, even if none do."""
        online = self._online
        if online is None:
            return
        try:
            data, controls = online.protocol.receive(frames, now)
        except (Gap, Violation) as error:
            self._go_offline(online, str(error), now, VIOLATION_SPACING_SECONDS)
            return
        self._delivering = True
        if rpc.only_updates(data):
            self._for_client += self._guard.updates_from_server(data)
        elif data:
            self._end.lanes.note_received(data)
            onward, refusals = self._guard.from_server(data)
            self._for_client += onward
            self._queue(refusals)
        for control in controls:
            self._handle_control(online, control)

    def heard(self, at: float) -> None:
        """Bytes arrived at that time, though perhaps not a whole frame."""
        if self._online:
            self._online.liveness.heard(at)

    def socket_lost(
        self, cause: str, now: float, *, closed_normally: bool = False, violation: bool = False
    ) -> None:
        """`closed_normally` is for a close frame with code 1000, and `violation` for a socket that
        broke the WebSocket protocol. Does nothing if the state has already dropped the socket."""
        online = self._online
        if online is None:
            return
        if online.said_bye and closed_normally:
            self.give_up("the client has quit")
        else:
            spacing = VIOLATION_SPACING_SECONDS if violation else backoff.REDIAL.shortest
            self._go_offline(online, cause, now, spacing)

    # From the clock

    def tick(self, now: float) -> None:
        """Call it every TICK_SECONDS."""
        if self._offline:
            self._offline.awake_seconds += TICK_SECONDS
        elif online := self._online:
            if self._delivering:  # a client that is slow to read is not a silent server
                online.liveness.heard(now)
            if not online.liveness.tick(now, awaiting_reply=self._guard.has_open_requests):
                self._go_offline(online, "it went silent", now, backoff.REDIAL.shortest)

    # Internals

    def _say(self, words: str) -> None:
        self._status.append(words)

    def _queue(self, onward: bytes) -> None:
        if onward:
            self.channel.queue(onward)

    def _start_protocol(
        self, codec: codecs.Codec, headers: Mapping[str, str], their_ack: int, now: float
    ) -> LinkProtocol:
        if not isinstance(codec, codecs.StreamsCodec):
            refusal = too_old(self._server)
            self.streams.end(refusal.code, str(refusal))
            return LinkProtocol(self.channel, codec, their_ack, now)
        epoch = headers.get("actp-streams-epoch", "")
        if self._epoch not in ("", epoch):
            self.streams.restart("restarted", f"{self._server} was restarted, or gave up waiting")
        self._epoch = epoch
        theirs = read_progress(headers.get(PROGRESS_HEADER.lower(), ""))
        return MultiplexedProtocol(self.channel, codec, their_ack, now, self._end, theirs)

    def _stream_opened(self, stream: Stream) -> None:
        if stream.service in self._services and not self._quitting:
            self._on_stream(stream)
        else:
            refuse(stream)

    def _request_headers(self) -> dict[str, str]:
        headers = {
            "Sec-WebSocket-Protocol": ", ".join(self._codecs),
            "Actp-Client-Name": self._client_name,
        }
        if self._offered:
            headers["Actp-Offer-Env"] = ", ".join(self._offered)
        if self._services:
            headers["Actp-Services"] = ", ".join(self._services)
        if self._link_id:
            headers["Actp-Link-Id"] = self._link_id
            headers["Actp-Last-Seq"] = str(self.channel.ack())
            headers |= self._end.progress().header()
        elif line := self._first_message():
            headers["Actp-First-Message"] = base64(line)
        return headers

    def _first_message(self) -> bytes:
        """What need not wait for the upgrade. A server that takes it answers with an ack of 1;
        for any other it is sent again. Only `initialize`, since proxies may log headers."""
        batch = self.channel.read(1)
        line = batch.data.partition(b"\n")[0] if batch else b""
        fits = 0 < len(line) <= MAX_FIRST_MESSAGE_BYTES
        return line if fits and text(line, "method") == "initialize" else b""

    def _handle_control(self, online: _Online, control: Json) -> None:
        kind = control.get("t")
        if kind == "status":
            self._say(text(control, "message"))
        elif kind == "credentials" and isinstance(names := control.get("names"), list):
            values = {name: value for name, value in self._offered.items() if name in names}
            online.protocol.queue_control("credentials", values=values)
        elif kind == "error" and control.get("code") not in RESUMABLE_ERRORS:
            reason = text(control, "message") or "ended"
            last_stderr = text(control, "data", "stderr").strip().rpartition("\n")[2]
            self.give_up(f"{reason}: {last_stderr}" if last_stderr else reason)

    def _go_offline(self, online: _Online, cause: str, now: float, spacing: float) -> None:
        # What ended a socket at once may end the next one too, so sockets are spaced.
        due = online.since + spacing
        online.protocol.release()
        self._online = None
        self._offline = _Offline(since=now, earliest_dial=due, next_dial=due)
        if not self._quitting:
            self._say(f"lost the connection to {self._server} ({cause}); reconnecting")

    def _fail_requests(self, reason: str) -> None:
        kept, errors = self._guard.fail_open_requests(self.channel.withdraw(), reason.rstrip("."))
        self._queue(kept)
        self._for_client += errors
