"""A connection to NATS that reconnects by itself.

A gateway writes to `actp.to.HOST.MACHINE.VERB`, and names `actp.from.HOST.GATEWAY.NUMBER` for the
answers. A host needs nothing outside its own two prefixes, so NATS can keep hosts apart.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from actp.config.saved_remote import LONGEST_TOKEN_CHARS
from actp.config.schema import Nats
from actp.errors import ActpError, Refused, install_extra
from actp.net.backoff import Backoff
from actp.net.tls import verifying_context
from actp.system.background import in_background
from actp.wire.addresses import is_loopback

try:
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.errors import Error as NatsError
    from nats.js import JetStreamContext
except ImportError:
    raise ActpError(f"a fleet needs the NATS client: {install_extra('fleet')}") from None

__all__ = ["Bus", "Msg", "NatsError", "address", "check_settings", "return_address", "unavailable"]

log = logging.getLogger(__name__)
# The library's way of starting TLS makes asyncio say this, harmlessly, whenever NATS hangs up.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in str(record.msg))

OPEN = "open"
DATA = "data"
REPORT = "report"
CONNECT_SECONDS = 5
REDIAL = Backoff(shortest=0.1, longest=2.0, share=0.3)
PING_SECONDS = 5  # NATS is given up after two pings without an answer
CLOSE_SECONDS = 1.0


def address(host: str, machine: str = "*", verb: str = "*") -> str:
    return f"actp.to.{host}.{machine}.{verb}"


def return_address(host: str, gateway: str, number: object = "*") -> str:
    return f"actp.from.{host}.{gateway}.{number}"


def unavailable(detail: object) -> Refused:
    return Refused(503, "fleet_unavailable", f"the fleet is out of reach: {detail}")


def _servers(settings: Nats) -> tuple[list[str], bool]:
    """The URLs, and whether they ask for TLS."""
    urls = [url.strip() for url in settings.url.split(",")]
    try:
        parts = [urlsplit(url) for url in urls]
        valid = all(p.hostname and p.port != 0 and p.scheme == parts[0].scheme for p in parts)
    except ValueError:
        valid = False
    if not valid or parts[0].scheme not in ("tls", "wss", "nats", "ws"):
        raise ActpError("the fleet's URL must be like tls://HOST:4222 or wss://HOST:443")
    if any("@" in part.netloc for part in parts):
        raise ActpError(
            "keep the user and password out of the fleet's URL: use `user` and `password_file` "
            "in the settings, or --nats-user and --nats-password-file"
        )
    secure = parts[0].scheme in ("tls", "wss") or bool(settings.tls_ca or settings.tls_cert)
    if not (secure or settings.insecure or all(is_loopback(p.hostname or "") for p in parts)):
        raise ActpError(
            f"{settings.url} would carry sessions in clear text. Use tls:// or wss://; if that "
            "network is private, set `insecure: true` or pass --insecure."
        )
    return urls, secure


def _options(settings: Nats) -> dict[str, Any]:
    """Files are read for every connection, so that they can be renewed. Raises ActpError."""
    urls, secure = _servers(settings)
    options: dict[str, Any] = {"servers": urls, "user": settings.user or None}
    try:
        if path := settings.password_file:
            with open(path, encoding="utf-8-sig") as file:
                secret = file.read(LONGEST_TOKEN_CHARS).strip()
            options["password" if settings.user else "token"] = secret
        if path := settings.credentials_file:
            with open(path, encoding="utf-8") as file:
                text = file.read()
            if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
                raise ValueError("it is not a NATS .creds file")
            options["user_credentials"] = path
        if secure:
            path = settings.tls_ca
            context = ssl.create_default_context(cafile=path) if path else verifying_context()
            options["tls"] = context
            if path := settings.tls_cert:
                context.load_cert_chain(path, settings.tls_key or None, password="")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ActpError(f"cannot use {path} for the fleet: {reason}") from None
    return options


def check_settings(settings: Nats) -> None:
    """Raises ActpError for a URL or a file that cannot be used."""
    _options(settings)


class Bus:
    """`on_message` gets what arrives on `subject`. Raises ActpError for unusable settings."""

    def __init__(self, settings: Nats, subject: str, on_message: Callable[[Msg], None]) -> None:
        check_settings(settings)
        self.problem = f"not yet connected to NATS at {settings.url}"  # empty while connected
        self.max_payload = 1 << 20
        self._settings = settings
        self._subject = subject
        self._on_message = on_message
        self._client = Client()
        self._unsent: asyncio.Queue[tuple[str, bytes, str]] = asyncio.Queue()
        self._tried = asyncio.Event()

    def require(self) -> None:
        if self.problem:
            raise unavailable(self.problem)

    def jetstream(self, timeout: float) -> JetStreamContext:
        """Raises Refused."""
        self.require()
        prefix = self._settings.jetstream_prefix
        return self._client.jetstream(prefix=prefix, timeout=timeout)

    def send(self, subject: str, data: bytes, reply: str = "") -> None:
        """Messages arrive in order, and at most once. While disconnected they are dropped."""
        if not self.problem and len(data) <= self.max_payload:
            self._unsent.put_nowait((subject, data, reply))

    async def first_attempt(self) -> None:
        await self._tried.wait()

    @asynccontextmanager
    async def reconnecting(self) -> AsyncIterator[None]:
        async with in_background(self._reconnect_forever()):
            try:
                yield
            finally:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._unsent.join(), CLOSE_SECONDS)

    async def _reconnect_forever(self) -> None:
        # Each connection is a new client: the library's own reconnecting gives up for good on
        # some errors, and holds messages back while it is away.
        failing_since = time.monotonic()
        while True:
            try:
                await self._use_connection()
                problem = f"lost the connection to NATS at {self._settings.url}"
                failing_since = time.monotonic()
            except ActpError as error:
                problem = str(error)
            if problem != self.problem:
                log.warning("fleet: %s", problem)
            self.problem = problem
            self._tried.set()
            await asyncio.sleep(REDIAL.pause(time.monotonic() - failing_since))

    async def _use_connection(self) -> None:
        """Returns when it is lost. Raises ActpError if it cannot be made."""
        self._client = Client()
        lost = asyncio.Event()
        writer = asyncio.create_task(self._write())
        writer.add_done_callback(lambda _: lost.set())
        try:
            await self._connect(lost)
            self.problem = ""
            self.max_payload = self._client.max_payload
            log.info("fleet: connected to NATS at %s", self._settings.url)
            self._tried.set()
            await lost.wait()
        finally:
            self.problem = self.problem or "reconnecting to NATS"
            writer.cancel()
            self._unsent = asyncio.Queue()
            with suppress(Exception):
                await asyncio.wait_for(self._client.close(), CLOSE_SECONDS)

    async def _connect(self, lost: asyncio.Event) -> None:
        errors: list[Exception] = []

        async def failed(error: Exception) -> None:
            if not self.problem and str(error) not in map(str, errors):
                log.warning("fleet: %s", error)
            errors[:] = [error]

        async def closed() -> None:
            lost.set()

        async def received(message: Msg) -> None:
            self._on_message(message)

        options = _options(self._settings)
        try:
            await self._client.connect(
                **options,
                name="actp",
                error_cb=failed,
                closed_cb=closed,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_SECONDS,
                ping_interval=PING_SECONDS,
            )
            await self._client.subscribe(self._subject, cb=received)
        except Exception as error:
            cause = errors[0] if errors else error
            raise ActpError(
                f"cannot connect to NATS at {self._settings.url} ({str(cause) or 'no answer'}). "
                "Check that it runs, and the URL, user, password and certificates."
            ) from None

    async def _write(self) -> None:
        unsent = self._unsent
        with suppress(NatsError, OSError):
            while True:
                await self._client.publish(*await unsent.get())
                unsent.task_done()
