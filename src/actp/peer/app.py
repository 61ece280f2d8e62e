"""Starts a node's parts, and stops them in order."""

import asyncio
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import filelock
from aiohttp import web

from actp.config.writing import write_private
from actp.errors import ActpError, Refused
from actp.net.http import refusals
from actp.net.listening import listen
from actp.peer import api
from actp.peer.card import make_card, parse_skills
from actp.peer.commits import SyncFailed
from actp.peer.folder import URL_FILE, folder_of
from actp.peer.identity import DEFAULT_PORT, Identity, parse_link
from actp.peer.network import Network
from actp.peer.node import Node
from actp.peer.responder import Responder
from actp.peer.store import Store
from actp.peer.talk import Agent
from actp.store.journal import Damaged, Unwritable
from actp.system import processes
from actp.system.syncing import sync_path
from actp.wire.addresses import is_loopback, join_host

log = logging.getLogger(__name__)

HTTP_PORT_OFFSET = 100
MAX_PORT = 65535
LOCK_SECONDS = 1.0  # a command that looks for the node holds its lock for a moment
MIN_TOKEN_CHARACTERS = 16


@dataclass
class Options:
    name: str
    ws_host: str
    ws_port: int | None
    http_host: str
    http_port: int | None
    advertise: str | None
    plaintext: bool
    join: tuple[str, ...]
    skills: str
    max_queue: int
    token: str
    agent: Agent | None


def run(options: Options) -> None:
    """Runs a node until a signal stops it. Raises ActpError."""
    uses_token = options.token or not is_loopback(options.http_host)
    if uses_token and len(options.token) < MIN_TOKEN_CHARACTERS:
        raise ActpError(
            f"the API needs a token of {MIN_TOKEN_CHARACTERS} characters or more in "
            "ACTP_PEER_TOKEN; `actp token generate` makes one. Only on loopback can it do without."
        )
    if options.agent:
        options.agent.check_at_start()
    processes.allow_many_files()
    folder = folder_of(options.name)
    try:
        with (
            _lock_folder(folder, options.name),
            closing(Store(str(folder / "journal.db"))) as store,
        ):
            processes.run_loop(_serve(options, folder, store))
    except Unwritable as error:
        raise ActpError(f"cannot write in {folder}: {error}. Free some space.") from None
    except SyncFailed as error:
        raise ActpError(
            f"cannot sync {folder} to the disk: {error}. Check the disk and its free space, then "
            "start the node again."
        ) from None
    except Damaged as error:
        raise ActpError(
            f"{folder / 'journal.db'} is damaged ({error}). Move it away to start without its "
            "peers and messages."
        ) from None


@contextmanager
def _lock_folder(folder: Path, name: str) -> Iterator[None]:
    for path in (folder.parent.parent, folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock", timeout=LOCK_SECONDS, mode=0o600)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ActpError(f"a node named {name} already runs; give this one another --name") from None
    try:
        (folder / URL_FILE).unlink(missing_ok=True)
        yield
    finally:
        (folder / URL_FILE).unlink(missing_ok=True)
        lock.release()


async def _serve(options: Options, folder: Path, store: Store) -> None:
    card = make_card(options.name, parse_skills(options.skills), needs_token=bool(options.token))
    identity = Identity(str(folder / "key.pem"))
    _sync_folder(folder)
    node = Node(store, options.name, options.max_queue, processes.boot_id(), bool(options.agent))
    network = Network(node, identity, card, plaintext=options.plaintext)
    stop = asyncio.Event()
    processes.on_signals({"SIGINT": stop.set, "SIGTERM": stop.set})
    async with AsyncExitStack() as stack:
        stack.callback(node.close)
        url = await _listen(stack, options, network)
        work = [stop.wait(), network.tick_periodically()]
        if options.agent:
            work.append(Responder(node, options.agent).run())
        running: list[asyncio.Future[Any]] = [asyncio.ensure_future(part) for part in work]
        stack.push_async_callback(_cancel, running)
        for link in map(parse_link, options.join):
            if not network.dialled_at(link):
                await network.connect(link)
        await node.synced()
        write_private(str(folder / URL_FILE), url)
        _print_ready(options, network, url)
        gc.freeze()
        ended, _ = await asyncio.wait([*running, node.failure], return_when="FIRST_COMPLETED")
        if isinstance(outcome := ended.pop().result(), Damaged | SyncFailed):
            raise outcome


def _sync_folder(folder: Path) -> None:
    """A synced journal is of no use if a power cut takes its folder, or the node's key."""
    try:
        sync_path(folder / "key.pem")
        for path in (folder, *folder.parents):
            if os.access(path, os.R_OK | os.W_OK):  # else the node has made nothing in it
                sync_path(path)
    except OSError as error:
        raise SyncFailed(error.strerror) from None


async def _cancel(running: list[asyncio.Future[Any]]) -> None:
    for task in running:
        task.cancel()
    await asyncio.wait(running)


def _ports(options: Options, node: Node) -> tuple[int, int]:
    """Returns the peers' and the API's port. Both default to the last run's, to keep the link."""
    last_ws = node.int_fact("ws_port", DEFAULT_PORT)
    ws = last_ws if options.ws_port is None else options.ws_port
    if options.http_port is not None:
        return ws, options.http_port
    if ws == last_ws and "http_port" in node.facts:
        return ws, node.int_fact("http_port")
    if 0 < ws <= MAX_PORT - HTTP_PORT_OFFSET:
        return ws, ws + HTTP_PORT_OFFSET
    return ws, 0


async def _listen(stack: AsyncExitStack, options: Options, network: Network) -> str:
    """Opens both ports, and returns the API's URL."""
    node = network.node
    identity = network.identity
    ws_port, http_port = _ports(options, node)
    peer_app = web.Application(middlewares=[refusals])
    peer_app.router.add_get("/{token}", network.accept)
    context = None if options.plaintext else identity.server_context
    peers = listen(peer_app, options.ws_host, ws_port, context, "--ws-port")
    bound = urlsplit(await stack.enter_async_context(peers))
    assert bound.hostname and bound.port
    network.address = _advertised(options.advertise or bound.hostname, bound.port)
    context = None if is_loopback(options.http_host) else identity.server_context
    app = api.make_app(network, options.token)
    url = await stack.enter_async_context(
        listen(app, options.http_host, http_port, context, "--http-port")
    )
    with node.transaction():
        node.put_fact("ws_port", bound.port)
        node.put_fact("http_port", urlsplit(url).port)
    return f"{url}#sha256={identity.pin}" if context else url


def _advertised(given: str, port: int) -> tuple[str, int]:
    """Parses a host with an optional port; `port` is the default. Raises ActpError."""
    bare_ipv6 = given.count(":") > 1 and not given.startswith("[")
    has_port = not bare_ipv6 and ":" in given.rpartition("]")[2]
    address = given if has_port else join_host(given.strip("[]"), port)
    try:
        link = parse_link(f"acp://{address}/token")
    except Refused:
        raise ActpError(f"--advertise {given}: write it like HOST or HOST:PORT") from None
    return link.host, link.port


def _print_ready(options: Options, network: Network, url: str) -> None:
    if options.plaintext:
        log.warning("with --plaintext, anyone on the network can read and forge these messages")
    print(
        f"{options.name} is ready. Its API is at {url}\n"
        f"Your link: {network.link}\n"
        "Whoever has the link can connect to this node.",
        flush=True,
    )
