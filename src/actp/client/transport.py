"""`actp.connect`: the bridge inside a Python program, as the official ACP SDK wants a transport."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from actp.client.link import LinkOptions, make_bridge
from actp.client.target import Target, resolve, split_address
from actp.errors import ActpError
from actp.wire import lines
from actp.wire.forwarding import parse_kinds
from actp.wire.jsontext import Json, encode, value

log = logging.getLogger("actp")

MAX_UNREAD_BATCHES = 8  # past this, the backlog waits on the server's disk


def connect(
    address: str,
    *,
    here: bool = False,
    cwd: str | None = None,
    maps: Mapping[str, str] = {},
    name: str | None = None,
    token: str | None = None,
    token_env: str | None = None,
    token_file: str | None = None,
    offer_env: Sequence[str] = (),
    offer_mcp: bool = False,
    forward: str | Sequence[str] = (),
    insecure: bool = False,
    config: str | None = None,
) -> "Transport":
    """The agent at `AGENT@SERVER`. The keywords are the bridge's flags, and the `token` itself.

        async with actp.connect("claude@workstation") as transport:
            agent = acp.connect_to_agent(client, transport)

    Raises ActpError if the server or its token is not known here.
    """
    agent, server = split_address(address)
    target = resolve(
        server,
        config=config,
        token=token,
        token_env=token_env,
        token_file=token_file,
        offer_env=offer_env,
        insecure=insecure,
    )
    options = LinkOptions(
        name=name, cwd=cwd, maps=maps, here=here, forward=parse_kinds(forward), offer_mcp=offer_mcp
    )
    return Transport(target, agent, options)


class Transport:
    """JSON-RPC messages as dicts: each arrives once and in order, through drops and restarts.

    It connects on `async with`, on `await`, or on first use; that raises ActpError if it fails.
    """

    def __init__(self, target: Target, agent: str, options: LinkOptions) -> None:
        self.lost: str | None = None  # why the link ended, if the server ended it
        self._bridge = make_bridge(target, agent, self._deliver, options, log.info)
        # The bridge's calls can block. One thread keeps them in order, and off the event loop.
        self._caller = ThreadPoolExecutor(1, "actp-transport")
        self._free_slots = threading.Semaphore(MAX_UNREAD_BATCHES)
        self._batches: asyncio.Queue[bytes] = asyncio.Queue()  # an empty one is the end
        self._lines: deque[bytes] = deque()
        self._started: asyncio.Future[None] | None = None
        self._connected = False
        self._closed = False

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.close()

    async def send(self, message: Json) -> None:
        """Does not wait for the network. Raises ActpError once the link has ended."""
        await self._start()
        if self.lost or self._closed:
            raise ActpError(f"the link has ended: {self.lost or 'it was closed'}. Connect again.")
        await self._call(self._bridge.send, encode(message) + b"\n")

    async def receive(self) -> Json | None:
        """The next message; None once the link has ended, and its open requests have failed."""
        await self._start()
        while not self._closed:
            if self._lines:
                line = self._lines.popleft()
                message = value(line)
                if isinstance(message, dict):
                    if "method" not in message:
                        await self._let_handlers_start(line)
                    return message
                log.warning("dropped a message that is nested too deeply for Python")
            elif data := await self._batches.get():
                self._lines += lines.split(data)
                self._free_slots.release()
            else:
                self._batches.put_nowait(b"")  # for the next call too
                break
        return None

    async def _let_handlers_start(self, reply: bytes) -> None:
        """The SDK handles updates in tasks, which their reply could otherwise overtake."""
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            self._lines.appendleft(reply)
            raise

    async def close(self) -> None:
        """Quit, as an editor does: a running turn goes on, and the session can be loaded later."""
        if not self._closed:
            self._closed = True
            self._free_slots.release()
            self._batches.put_nowait(b"")
            closing = self._call(self._disconnect)
            self._caller.shutdown(wait=False)
            await asyncio.shield(closing)

    async def _start(self) -> None:
        if not (self._connected or self._closed):
            self._loop = asyncio.get_running_loop()
            self._started = self._started or self._call(self._connect)
            await asyncio.shield(self._started)

    def _call(self, function: Callable[..., None], *arguments: bytes) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._caller, function, *arguments)

    # On other threads

    def _connect(self) -> None:
        self._bridge.start()
        self._connected = True
        threading.Thread(target=self._watch, daemon=True, name="actp-transport").start()

    def _disconnect(self) -> None:
        if self._connected:
            self._bridge.close()

    def _watch(self) -> None:
        self.lost = self._bridge.wait()
        self._hand_over(b"")

    def _deliver(self, data: bytes) -> None:
        if not self._closed:
            self._free_slots.acquire()
            self._hand_over(data)

    def _hand_over(self, data: bytes) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._batches.put_nowait, data)
