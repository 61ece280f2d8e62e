"""One link to a server, kept up through any number of sockets.

Two threads, since asyncio alone takes longer to import than the bridge may take to start. One
dials, reads and delivers; a client that stops reading blocks it, and that is the back-pressure. The
other keeps time. Callers send from their own threads.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import quote

from actp.client import net
from actp.client.guard import Guard, Lines
from actp.client.paths import Paths
from actp.client.target import Target
from actp.errors import ActpError, Refused
from actp.net.blocking_socket import Closed, Socket
from actp.wire import codecs, lines
from actp.wire.channel import Channel, Gap
from actp.wire.connection import TICK_SECONDS, Connection
from actp.wire.jsontext import Json, text
from actp.wire.websocket import Frame, Violation

DIAL_SECONDS = 15.0
FIRST_REDIAL_SECONDS = 4.0  # a dial into a dead network is given up early, and then ever later
MIN_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 5.0
OFFLINE_SECONDS = 600.0  # awake, before the client's open requests are failed
BYE_SECONDS = 3.0
FINAL_STATUSES = (401, 403, 404, 409, 410)  # from actp itself, not from a proxy or a portal
RESUMABLE_ERRORS = ("sequence_gap", "protocol_error")


class _Ended(Exception):
    """The link is over."""


class Bridge:
    """`deliver` gets whole lines, one call at a time. `on_status` gets words for a person."""

    def __init__(
        self,
        target: Target,
        agent: str,
        deliver: Callable[[bytes], None],
        *,
        name: str | None = None,
        paths: Paths | None = None,
        on_status: Callable[[str], None] | None = None,
    ) -> None:
        self._target = target
        self._path = f"/actp/v1/agents/{quote(agent, safe='')}/link"
        self._name = (name or socket.gethostname())[:128]
        self._deliver = deliver
        self._say = on_status or (lambda words: None)
        self._guard = Guard(paths or Paths(), self._say)
        self._channel = Channel()
        self._link_id = ""
        self._protocols = list(codecs.CODECS)
        self._lock = threading.RLock()  # for the channel and the guard; never held while blocked
        self._delivery = threading.RLock()
        self._connection: Connection
        self._socket: Socket | None = None
        self._offline_seconds = 0.0
        self._delivering = self._leaving = self._said_bye = False
        self._hurry = threading.Event()  # cuts a back-off short
        self._ended = threading.Event()
        self._loss: str | None = None

    def start(self) -> None:
        """Make the first connection, which is not tried again. Raises ActpError."""
        self._dial(DIAL_SECONDS)
        for work in (self._run, self._keep_time):
            threading.Thread(target=work, daemon=True, name="actp-bridge").start()

    def send(self, data: bytes) -> None:
        """Whole lines from the client. Does not wait for the network."""
        with self._lock:
            limit, waiting = self._connection.codec.max_message, self._channel.outbox.size
            onward, back = self._guard.from_client(data, limit, waiting)
            self._queue(onward)
            if self._loss is not None:
                back += self._give_up(f"remote session lost: {self._loss}")
            elif self._socket is None:
                self._hurry.set()
        if back:
            self._to_client(back)

    def close(self) -> None:
        """Tell the server that the client has quit, after all that it sent."""
        with self._lock:
            self._leaving = True
            self._flush()
        self._hurry.set()
        self._ended.wait(BYE_SECONDS)
        self._ended.set()
        if current := self._socket:
            current.abort("the client has quit")

    def wait(self) -> str | None:
        """Block until the bridge ends. Gives the reason, if the link was lost."""
        self._ended.wait()
        return self._loss

    # Under the lock

    def _queue(self, onward: Lines) -> None:
        if onward:
            self._channel.queue(lines.join(onward), len(onward))
        self._flush()

    def _flush(self) -> None:
        if self._socket:
            frames = self._connection.outgoing(time.monotonic())
            if self._leaving and not self._said_bye and self._channel.sent == self._channel.queued:
                frames.append(codecs.control("bye"))
                self._said_bye = True
            self._socket.send(frames)

    def _give_up(self, reason: str) -> Lines:
        kept, errors = self._guard.give_up(self._channel.withdraw(), reason.rstrip("."))
        self._queue(kept)
        return errors

    # The reading thread

    def _to_client(self, onward: Lines) -> None:
        if onward:
            with self._delivery:
                self._deliver(lines.join(onward))

    def _dial(self, timeout: float) -> None:
        headers = {
            "Sec-WebSocket-Protocol": ", ".join(self._protocols),
            "Actp-Client-Name": self._name,
        }
        if self._target.offered:
            headers["Actp-Offer-Env"] = ", ".join(self._target.offered)
        if self._link_id:
            headers |= {"Actp-Link-Id": self._link_id, "Actp-Last-Seq": str(self._channel.ack())}
        raw, answer, early = net.upgrade(self._target, self._path, headers, timeout)
        protocol, ack = answer.get("sec-websocket-protocol", ""), answer.get("actp-last-seq") or "0"
        if protocol not in self._protocols or not ack.isdecimal() or "actp-link-id" not in answer:
            raw.close()
            raise ActpError(f"the WebSocket at {self._target.shown} is not actp's; check the URL")
        if self._target.offered and not codecs.CODECS[protocol].extra_controls:
            raw.close()
            raise ActpError(f"{self._target.name} cannot take credentials; leave out --offer-env")
        with self._lock:
            same = self._link_id in ("", answer["actp-link-id"])
            if not same or not self._channel.can_resume_from(int(ack)):
                raw.close()
                raise Refused(410, "link_gone", "the server has lost messages that it had taken")
            self._link_id = answer["actp-link-id"]
            self._protocols = [protocol]  # what is queued was sized for this one
            codec = codecs.CODECS[protocol]()
            self._connection = Connection(self._channel, codec, int(ack), time.monotonic())
            self._socket, self._said_bye, self._offline_seconds = Socket(raw, early), False, 0.0
            self._flush()

    def _run(self) -> None:
        reason = "the bridge failed"
        try:
            while True:
                self._redial(self._use_socket())
        except _Ended as end:
            reason = str(end)
        finally:
            with self._lock:
                self._loss = None if self._leaving else reason
                errors = [] if self._leaving else self._give_up(f"remote session lost: {reason}")
            self._to_client(errors)
            self._ended.set()

    def _use_socket(self) -> str:
        """Read until the socket is lost. Gives the reason."""
        current, since = self._socket, time.monotonic()
        assert current
        try:
            while True:
                self._take(current.receive())
        except (Closed, Gap, Violation) as error:
            if self._said_bye and current.closed_by_server:
                raise _Ended("the client has quit") from None
            # What ends a socket at once may do so again, so dials are spaced.
            spacing = MIN_BACKOFF_SECONDS if isinstance(error, Closed) else TICK_SECONDS
            time.sleep(max(0.0, since + spacing - time.monotonic()))
            return str(error)
        finally:
            with self._lock:
                self._socket = None
            current.close()

    def _take(self, frames: list[Frame]) -> None:
        channel = self._channel
        with self._lock:
            data, controls = self._connection.receive(frames)
            onward, back = self._guard.from_server(data)
        self._delivering = True  # a client that is slow to read is not a silent server
        self._to_client(onward)
        with self._lock:
            if self._socket:
                self._socket.heard_at = time.monotonic()
            self._delivering = False
            channel.settle()
            maybe_pinged = len(frames) > 1 or not data
            if back or maybe_pinged or channel.ack_due or channel.sent < channel.queued:
                self._queue(back)
        for control in controls:
            self._obey(control)

    def _obey(self, control: Json) -> None:
        if control.get("t") == "status":
            self._say(text(control, "message"))
        elif control.get("t") == "credentials" and isinstance(names := control.get("names"), list):
            values = {name: item for name, item in self._target.offered.items() if name in names}
            with self._lock:
                self._connection.tell("credentials", values=values)
                self._flush()
        elif control.get("t") == "error" and control.get("code") not in RESUMABLE_ERRORS:
            stderr = text(control, "data", "stderr").strip().rpartition("\n")[2]
            raise _Ended(": ".join(filter(None, [text(control, "message") or "ended", stderr])))

    def _redial(self, cause: str) -> None:
        """Returns with a new socket. Raises _Ended."""
        if not self._leaving:
            self._say(f"lost the connection to {self._target.name} ({cause}); reconnecting")
        since = time.monotonic()
        while not self._ended.is_set():
            offline = time.monotonic() - since
            self._hurry.clear()
            try:
                self._dial(min(FIRST_REDIAL_SECONDS + offline / 4, DIAL_SECONDS))
                return None if self._leaving else self._say(f"reconnected to {self._target.name}")
            except ActpError as error:
                if isinstance(error, Refused) and error.status in FINAL_STATUSES:
                    raise _Ended(str(error)) from None
                self._fail_if_long_offline(error)
            time.sleep(MIN_BACKOFF_SECONDS)
            jitter = 0.5 + os.urandom(1)[0] / 512  # so that a server's links do not dial as one
            pause = min(offline / 15, MAX_BACKOFF_SECONDS - MIN_BACKOFF_SECONDS) * jitter
            self._hurry.wait(0 if self._leaving else pause)
        raise _Ended("the client has quit")

    def _fail_if_long_offline(self, cause: ActpError) -> None:
        if self._offline_seconds >= OFFLINE_SECONDS:
            minutes = round(self._offline_seconds / 60)
            with self._lock:
                errors = self._give_up(f"offline for {minutes} minutes, and still trying: {cause}")
            self._to_client(errors)

    # The clock's thread

    def _keep_time(self) -> None:
        while not self._ended.wait(TICK_SECONDS):
            with self._lock:
                if self._socket is None:
                    self._offline_seconds += TICK_SECONDS  # counted in ticks, which sleep stops
                    continue
                now = time.monotonic()
                self._connection.heard_at = now if self._delivering else self._socket.heard_at
                if self._connection.tick(now, impatient=bool(self._guard.open)):
                    self._flush()
                else:
                    self._socket.abort("it went silent")
