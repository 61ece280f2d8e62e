"""The handshake with another node, as host or as guest, and redialling after a drop.

Both ends start with their card, which is all that an original relay knows of. If both cards
announce acks, the guest sends a `hello` and the host answers with its own. A hello proves its
sender's key and says where both numberings stand; the channel's frames follow.
"""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from actp.client.text import one_line
from actp.errors import Refused
from actp.net import backoff
from actp.net.accepting import mark_stranger
from actp.net.socket import offered_protocols
from actp.peer import frames, sockets, tasks
from actp.peer.carriers import AckedCarrier, PlainCarrier
from actp.peer.identity import Identity, Link, key_of, make_token, parse_link
from actp.peer.node import Node, Peer
from actp.peer.sockets import PeerSocket, unreachable
from actp.wire import websocket
from actp.wire.connection import TICK_SECONDS
from actp.wire.jsontext import Json, dig, encode, text

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 8.0  # under the 10 s for which clients wait for /peers/connect
CARD_SECONDS = 2.0  # a node without acks need not send a card
PRUNE_INTERVAL_SECONDS = 3600.0
MAX_CARD_BYTES = 64 << 10
MAX_LINE_NUMBER = (1 << 32) - 1
MAX_STREAM_CHARACTERS = 64
_REFUSALS = {
    "invalid_token": "the other node does not take this link's token. Get its current link.",
    "removed": "the other node has removed this one. Ask for a link with a new token.",
}


class Hello(msgspec.Struct, tag="actp.hello"):
    proof: str
    stream: str
    acked: int  # of the sender's stream
    your_stream: str
    received: int  # of that one


class _Rejected(Refused):
    """The answering node refused us. Without a pin, it may be another node on that port."""

    def __init__(self, code: str) -> None:
        super().__init__(403, f"ERR_{code.upper()}", _REFUSALS[code])


class _Remote(msgspec.Struct):
    """What the first frame says of the other end. Only a hello proves the key."""

    card: Json | None = None
    certificate: str = ""
    key: str = ""
    nonce: str = ""

    @property
    def name(self) -> str | None:
        return frames.get_id(self.card or {}, "name")


class Network:
    def __init__(self, node: Node, identity: Identity, card: Json, *, plaintext: bool) -> None:
        self.node = node
        self.identity = identity
        self.card = card
        self.plaintext = plaintext
        self.address = ("", 0)  # that the link carries
        self.reconnects = 0
        self.started_at = time.time()
        self._redialling: set[str] = set()
        self._work: set[asyncio.Task[None]] = set()

    @property
    def link(self) -> Link:
        pin = "" if self.plaintext else self.identity.pin
        return Link(*self.address, make_token(str(self.node.facts["secret"]), pin))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)

    async def tick_periodically(self) -> None:
        """Checks liveness, redials, saves acks and prunes the history, until cancelled."""
        node = self.node
        prune_at = 0.0
        try:
            while True:
                for peer in list(node.peers.values()):
                    if peer.carrier:
                        peer.carrier.tick()
                    self._redial_soon(peer)
                with suppress(Refused):
                    node.save_acks()
                    if (now := time.time()) >= prune_at:
                        with node.transaction():
                            tasks.fail_orphans(node)
                            more = node.store.prune_history(now, tasks.FINAL)
                        prune_at = now if more else now + PRUNE_INTERVAL_SECONDS
                await asyncio.sleep(TICK_SECONDS)
        finally:
            for task in self._work:
                task.cancel()

    # As host

    async def accept(self, request: web.Request) -> web.StreamResponse:
        offered_protocols(request)
        socket = PeerSocket(secure=not self.plaintext)
        self._spawn(self._host(socket, request))
        return await socket.serve(request)

    async def _host(self, socket: PeerSocket, request: web.Request) -> None:
        token = request.match_info["token"].encode(errors="replace")
        invited = hmac.compare_digest(token, self.link.token.encode())
        claimed = request.headers.get(sockets.KEY_HEADER, "")
        is_actp = request.headers.get("User-Agent", "").startswith(sockets.USER_AGENT)
        try:
            if not (invited or self.node.peer_with_key(claimed)):
                mark_stranger(request)
                await self.node.synced()  # the guest takes this refusal as final
                raise _Rejected("invalid_token")
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                other, nonce = await self._exchange_cards(
                    socket, keyed=is_actp or not self.plaintext
                )
                hello = await self._read_hello(socket, other, nonce) if other.key else None
            await self._admit(other, invited=invited)
            with self.node.transaction():
                peer = self.node.peer_with_key(other.key) if hello else self.node.add_peer("")
                if peer is None:
                    raise unreachable("the peer was removed")
                if hello:
                    socket.send_json(self._hello(socket, other, peer))
                self._attach(peer, socket, other, hello)
        except Refused as refusal:
            code = refusal.code.removeprefix("ERR_").lower()
            socket.send_json({"type": "error", "code": code, "message": str(refusal)})
            socket.close(websocket.NORMAL)
        except TimeoutError:
            socket.close(websocket.GOING_AWAY)

    async def _admit(self, other: _Remote, *, invited: bool) -> None:
        """Adds a guest with a new key as a peer, or raises Refused.

        The guest acts on either answer, so what the answer rests on is synced first.
        """
        node = self.node
        known = node.peer_with_key(other.key)
        banned = node.is_banned(other.key)
        if other.key and invited and not (known or banned):
            with node.transaction():
                peer = node.add_peer(other.key)
                peer.record.name = other.name or peer.id
        await node.synced()
        if banned:
            raise _Rejected("removed")
        if not (invited or known):
            raise _Rejected("invalid_token")

    # As guest

    async def connect(self, link: Link, name: str | None = None) -> tuple[Peer, bool]:
        """Returns the peer, and whether it was already known. Raises Refused."""
        known = list(self.node.peers.values())
        peer = self.dialled_at(link)
        if not (peer and peer.carrier):
            peer = await self._dial(link, None)
        if name:
            with self.node.transaction():
                self.node.rename(peer, name)
        await self.node.synced()
        return peer, peer in known

    def dialled_at(self, link: Link) -> Peer | None:
        return next((p for p in self.node.peers.values() if p.record.link == str(link)), None)

    async def _dial(self, link: Link, expected: Peer | None) -> Peer:
        """Raises Refused."""
        if not (link.pin or self.plaintext):
            raise frames.invalid(
                "this link's token holds no pin: it is cut short, or its node has no TLS, as with "
                "the original relay. For such a node, start this one with --plaintext."
            )
        socket = None
        key = link.pin or (expected.record.key if expected else "")
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                own_key = self.identity.pin if expected else ""
                socket = await sockets.dial(link, own_key, HANDSHAKE_SECONDS)
                other, nonce = await self._exchange_cards(socket, keyed=bool(key))
                if (key or expected) and other.key != key:
                    raise unreachable(f"another node now answers at {link.address}")
                ours = self._hello(socket, other, self.node.peer_with_key(other.key))
                if other.key:
                    socket.send_json(ours)
                hello = await self._read_hello(socket, other, nonce) if other.key else None
            if expected and self.node.peers.get(expected.id) is not expected:
                raise unreachable("the peer was removed")
            with self.node.transaction():
                peer = self.node.peer_with_key(other.key) if hello else self._keyless_at(link)
                peer = peer or self.node.add_peer(other.key)
                peer.record.link = str(link)
                if hello and peer.record.stream != ours["stream"]:
                    raise unreachable("the peer changed while connecting; try again")
                self._attach(peer, socket, other, hello)
            return peer
        except BaseException as error:
            if socket:
                socket.abort()
            if isinstance(error, TimeoutError):
                message = f"no node answered at {link.address} within {HANDSHAKE_SECONDS:.0f} s"
                raise unreachable(message) from None
            raise

    def _keyless_at(self, link: Link) -> Peer | None:
        peer = self.dialled_at(link)
        return None if peer is None or peer.record.key else peer

    def _redial_soon(self, peer: Peer) -> None:
        if peer.record.link and not peer.carrier and peer.id not in self._redialling:
            self._redialling.add(peer.id)
            self._spawn(self._redial(peer))

    async def _redial(self, peer: Peer) -> None:
        since = time.monotonic()
        try:
            while True:
                await asyncio.sleep(backoff.REDIAL.pause(time.monotonic() - since))
                if peer.carrier or self.node.peers.get(peer.id) is not peer:
                    return
                try:
                    await self._dial(parse_link(peer.record.link or ""), peer)
                    self.reconnects += 1
                    return
                except Refused as refusal:
                    self._record_dial_failure(peer, refusal)
        finally:
            self._redialling.discard(peer.id)

    def _record_dial_failure(self, peer: Peer, refusal: Refused) -> None:
        if peer.dial_error != str(refusal):
            log.warning("still trying to reach %s: %s", peer.id, refusal)
        peer.dial_error = str(refusal)
        if refusal.status == 403:
            peer.refusal = peer.dial_error
        if not isinstance(refusal, _Rejected) or peer.has_removed_us or peer.carrier:
            return
        # Only a node that has taken the link's token says "removed".
        if refusal.code == "ERR_REMOVED" or parse_link(peer.record.link or "").pin:
            peer.has_removed_us = True
            with suppress(Refused), self.node.transaction():
                tasks.fail_orphans(self.node)

    # At both ends

    async def _exchange_cards(self, socket: PeerSocket, *, keyed: bool) -> tuple[_Remote, str]:
        """Returns the other end and the nonce that it must sign. `keyed` requires a key."""
        nonce = secrets.token_hex(16)
        proof = {"certificate": self.identity.certificate, "nonce": nonce}
        socket.send_json(self.node.new_frame(frames.CARD, card=self.card, actp=proof))
        first: Json = {}
        other = _Remote()
        with suppress(TimeoutError):
            async with asyncio.timeout(None if keyed else CARD_SECONDS):
                first = await _peek_frame(socket)
        if first.get("type") == frames.CARD:
            socket.unread.popleft()
            other.card = first["card"] if isinstance(first.get("card"), dict) else None
            if dig(other.card, "capabilities", "acks") is True:
                other.certificate = text(first, "actp", "certificate")
                other.key = key_of(other.certificate)
                other.nonce = text(first, "actp", "nonce")
        if keyed and not other.key:
            raise unreachable("the other end has no key; both nodes then need --plaintext")
        if other.key == self.identity.pin:
            raise frames.invalid("that is this node's own link; give it to the other node")
        return other, nonce

    def _hello(self, socket: PeerSocket, other: _Remote, peer: Peer | None) -> Json:
        proof = self.identity.prove(other.nonce, other.key, secure=socket.secure)
        hello = Hello(proof, self.node.next_stream, 0, "", 0)
        if peer:
            record = peer.record
            channel = peer.channel
            hello = Hello(proof, record.stream, channel.acked, record.their_stream, channel.settled)
        return dict(msgspec.to_builtins(hello))

    async def _read_hello(self, socket: PeerSocket, other: _Remote, nonce: str) -> Hello:
        try:
            hello = msgspec.convert(await _peek_frame(socket), Hello)
        except msgspec.ValidationError:
            raise unreachable("the other node announces acks, but not as this one knows") from None
        socket.unread.popleft()
        valid_ack = 0 <= hello.acked <= MAX_LINE_NUMBER
        valid_stream = hello.stream.isascii() and len(hello.stream) <= MAX_STREAM_CHARACTERS
        proved = self.identity.accepts(other.certificate, nonce, hello.proof, secure=socket.secure)
        if not (valid_ack and valid_stream and proved):
            raise unreachable("the other node did not prove its key")
        return hello

    def _resume(self, peer: Peer, hello: Hello) -> int:
        """Adopts the peer's numbering, and returns the last of our lines that it has.

        Raises Refused.
        """
        record = peer.record
        channel = peer.channel
        theirs = hello.received if hello.your_stream == record.stream else 0
        if theirs > channel.queued:  # our journal is older than what it has seen: start anew
            record.stream = secrets.token_hex(8)
            raise unreachable("this node's journal has gone back in time; starting anew")
        if hello.stream != record.their_stream or hello.acked > channel.received:
            if hello.stream == record.their_stream:
                log.warning("messages from %s are missing from this node's journal", peer.id)
            record.their_stream = hello.stream
            channel.received = hello.acked
            channel.settled = hello.acked
            # A commit that also queues lines would save the new name beside the old position.
            self.node.store.put_position(record.number, channel.received, channel.acked)
        return theirs

    def _attach(self, peer: Peer, socket: PeerSocket, other: _Remote, hello: Hello | None) -> None:
        node = self.node
        record = peer.record
        node.mark_dirty(peer)
        if peer.carrier:
            peer.carrier.drop()
        carrier: AckedCarrier | PlainCarrier
        if hello:
            carrier = AckedCarrier(node, peer, socket, self._resume(peer, hello))
        else:
            carrier = PlainCarrier(node, peer, socket)
        card = encode(other.card)
        node.put_fact(peer.card_fact, card if len(card) <= MAX_CARD_BYTES else None)
        if not record.named_here:
            record.name = other.name or peer.id
        record.connected_at = frames.timestamp(time.time())
        record.disconnected_at = None
        peer.carrier = carrier
        peer.refusal = ""
        peer.dial_error = ""
        peer.has_removed_us = False
        node.emit("peer", event="connected", peer_id=peer.id, name=record.name)
        log.info("%s (%s) is connected", peer.id, one_line(record.name))
        socket.on_frames = carrier.receive
        socket.pause(False)
        carrier.receive(list(socket.unread))
        socket.unread.clear()
        self._spawn(self._watch(peer, socket, carrier.drop))

    async def _watch(self, peer: Peer, socket: PeerSocket, drop: Callable[[], None]) -> None:
        try:
            await socket.closed()
        finally:
            drop()
        if not peer.carrier and self.node.peers.get(peer.id) is peer:
            log.info("%s is disconnected", peer.id)
            with suppress(Refused), self.node.transaction():
                peer.record.disconnected_at = frames.timestamp(time.time())
                self.node.mark_dirty(peer)
                self.node.emit("peer", event="disconnected", peer_id=peer.id)
                if peer.gone:
                    tasks.fail_orphans(self.node)
            self._redial_soon(peer)


async def _peek_frame(socket: PeerSocket) -> Json:
    """Raises Refused if the other end refuses us."""
    frame = await socket.peek()
    if frame.get("type") != "error":
        return frame
    if (code := text(frame, "code")) in _REFUSALS:
        raise _Rejected(code)
    said = one_line(frames.get_id(frame, "message") or code)
    raise unreachable(f"the other node refused: {said[: frames.MAX_ID_CHARACTERS]}")
