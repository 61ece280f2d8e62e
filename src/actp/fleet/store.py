"""What the fleet remembers, in four JetStream key-value buckets.

Readers keep a copy, and ask for what has changed. They do not watch: a watch needs the right to
make consumers, which a host should not have, and it can fall silent without saying so.
"""

import asyncio
import base64
import itertools
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError, ServiceUnavailableError

from actp.config.fleet import FleetToken
from actp.fleet.bus import Bus, NatsError, unavailable

WRITE_SECONDS = 5.0
# For each try. NATS may drop a request or its answer, and a cluster that has lost a node takes up
# to nine seconds to choose a new leader.
READ_SECONDS = (1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 4.0)
REPLICAS = 3  # in a cluster, so that it can lose a node
WRONG_REVISION = (10071, 10164)
NO_SUCH_MESSAGE = 10037
NO_SUCH_STREAM = 10059

_NOT_TAKEN = (ServiceUnavailableError, NoStreamResponseError)  # so a write can be made again

T = TypeVar("T")
V = TypeVar("V")
Machine = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


def key_for(name: str) -> str:
    """Encode a name that has characters which NATS does not allow in a key."""
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    return "=" + base64.urlsafe_b64encode(name.encode(errors="replace")).decode()


class Bucket(Generic[V]):
    """Every call raises Refused (503) when NATS does not answer."""

    def __init__(self, bus: Bus, name: str, kind: Any) -> None:
        self.entries: dict[str, V] = {}  # as of the last `refresh`
        self._bus = bus
        self._name = name
        self._kind = kind
        self._stream = f"KV_{name}"
        self._prefix = f"$KV.{name}."
        self._revisions: dict[str, int] = {}  # of deleted keys too
        self._created: object = None
        self._lock = asyncio.Lock()
        self._clock = itertools.count(1)  # orders calls and reads
        self._fresh_at = 0  # when the last complete read began

    @contextmanager
    def _jetstream(self) -> Iterator[JetStreamContext]:
        try:
            yield self._bus.jetstream(WRITE_SECONDS)
        except (NatsError, OSError) as error:
            if getattr(error, "err_code", None) == NO_SUCH_STREAM:
                raise unavailable(
                    "NATS holds no fleet yet. Start one with `actp token create --fleet URL`."
                ) from None
            raise unavailable(
                f"NATS did not serve the bucket {self._name} ({error}). Check that JetStream is "
                "on, this NATS user's permissions, and a host's `jetstream_prefix`."
            ) from None

    async def make(self) -> None:
        """Create the bucket if it is missing. It takes no roll-ups: one would erase every key."""
        with self._jetstream() as jetstream:
            try:
                await self._patiently(lambda js: js.stream_info(self._stream))
            except NotFoundError:
                config = api.StreamConfig(
                    name=self._stream,
                    subjects=[self._prefix + ">"],
                    max_msgs_per_subject=1,
                    discard=api.DiscardPolicy.NEW,
                )
                try:
                    await jetstream.add_stream(config, num_replicas=REPLICAS)
                except APIError:  # it is no cluster, or too few of its nodes are up
                    await jetstream.add_stream(config)

    async def replicate(self) -> bool:
        """Keep it on three nodes. False if NATS is no cluster, or has too few for that now."""
        with self._jetstream() as jetstream:
            info = await self._patiently(lambda js: js.stream_info(self._stream))
            if info.cluster is None or not info.cluster.name:
                return False
            if (info.config.num_replicas or 1) >= REPLICAS:
                return True
            try:
                await jetstream.update_stream(info.config, num_replicas=REPLICAS)
            except APIError:
                return False
        return True

    async def _patiently(
        self,
        request: Callable[[JetStreamContext], Awaitable[T]],
        retry_on: tuple[type[Exception], ...] = (TimeoutError, *_NOT_TAKEN),
    ) -> T:
        """Try again for as long as a cluster may be without a leader."""
        loop = asyncio.get_running_loop()
        for pause in READ_SECONDS[:-1]:
            next_try = loop.time() + pause
            timeout = pause if TimeoutError in retry_on else WRITE_SECONDS
            with suppress(*retry_on):
                return await request(self._bus.jetstream(timeout))
            await asyncio.sleep(next_try - loop.time())
        return await request(self._bus.jetstream(READ_SECONDS[-1]))

    async def refresh(self) -> dict[str, V]:
        """The entries, with every change that was made before this call."""
        asked_at = next(self._clock)
        async with self._lock:
            if self._fresh_at < asked_at:  # callers that queued up share one read
                started_at = next(self._clock)
                with self._jetstream():
                    await self._patiently(self._catch_up)
                self._fresh_at = started_at
        return self.entries

    async def _catch_up(self, jetstream: JetStreamContext) -> None:
        info = await jetstream.stream_info(self._stream)
        known = max(self._revisions.values(), default=0)
        if info.created == self._created and known <= info.state.last_seq:
            await self._read(jetstream, self.entries, self._revisions, info.state.last_seq)
            if len(self._revisions) == info.state.messages:
                return
        # The bucket is new to us, or it has been purged or restored.
        entries: dict[str, V] = {}
        revisions: dict[str, int] = {}
        await self._read(jetstream, entries, revisions, info.state.last_seq)
        self.entries = entries
        self._revisions = revisions
        self._created = info.created

    async def _read(
        self, jetstream: JetStreamContext, entries: dict[str, V], seen: dict[str, int], last: int
    ) -> None:
        seq = max(seen.values(), default=0)
        while seq < last:
            try:
                found = await jetstream.get_msg(
                    self._stream, seq + 1, self._prefix + ">", next=True
                )
            except NotFoundError as error:
                if error.err_code == NO_SUCH_MESSAGE:
                    return
                raise
            key = str(found.subject).removeprefix(self._prefix)
            seq = found.seq or last
            seen[key] = seq
            entries.pop(key, None)
            with suppress(msgspec.DecodeError):  # a deletion has no value
                entries[key] = msgspec.json.decode(found.data or b"", type=self._kind)

    def was_deleted(self, key: str) -> bool:
        """As of the last `refresh`. A key that was purged counts as never written."""
        return key in self._revisions and key not in self.entries

    async def put(self, key: str, value: V | None) -> bool:
        """Write, or with None delete. False if the key has changed since the last `refresh`."""
        headers = {"Nats-Expected-Last-Subject-Sequence": str(self._revisions.get(key, 0))}
        if value is None:
            headers["KV-Operation"] = "DEL"
            data = b""
        else:
            data = msgspec.json.encode(value)
        with self._jetstream():
            try:
                await self._patiently(
                    lambda js: js.publish(self._prefix + key, data, headers=headers), _NOT_TAKEN
                )
            except APIError as error:
                if error.err_code in WRONG_REVISION:
                    return False
                raise
        return True

    async def purge(self, key: str) -> None:
        """Delete with no trace, so that one who cannot read the bucket can write the key again."""
        with self._jetstream() as jetstream:
            await jetstream.purge_stream(self._stream, subject=self._prefix + key)


class Store:
    def __init__(self, bus: Bus) -> None:
        self.tokens = Bucket[FleetToken](bus, "actp_tokens", FleetToken)
        # A name belongs to the first machine that writes it, or two hosts would run prompts twice.
        self.hosts = Bucket[str](bus, "actp_hosts", Machine)
        self.users = Bucket[dict[str, str]](bus, "actp_users", dict[str, str])  # host by agent
        self.drained = Bucket[bool](bus, "actp_drained", bool)
        self._buckets = (self.hosts, self.users, self.drained, self.tokens)

    async def make(self) -> None:
        for bucket in self._buckets:
            await bucket.make()

    async def replicate(self) -> bool:
        """False if some bucket stays on too few nodes. Needs the admin's rights."""
        return all([await bucket.replicate() for bucket in self._buckets])
