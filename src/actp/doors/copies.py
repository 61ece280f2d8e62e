"""The side-stream service `copies`, through which a client reaches its user's copies.

A stream's `op` names what it is for. docs/reference/wire.md lists them.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakSet

from actp.checkout.records import MOST_TURNS, Limits
from actp.config.copies import is_name_of_job, workspace_digest
from actp.config.tokens import Token
from actp.core import events
from actp.core.records import Link, Session
from actp.errors import ActpError
from actp.server.context import Context
from actp.server.copies import Copies, no_space
from actp.server.feature import Feature
from actp.server.streams import Stream
from actp.system.background import off_loop
from actp.wire.jsontext import Json, encode, text

MAX_CALLS = 16  # of one user at once; each may take a thread
MEASURE_SECONDS = 60.0  # for which a measurement of a user's copies is trusted
SMALL_BYTES = 4096  # a user with no space left may still send this, to fetch work or delete files


def feature(server: Context) -> Feature:
    service = _Service(server)
    return Feature(services={"copies": service.serve}, listener=service.observe)


class _Space:
    """Keeps one user's copies within a token's limit. Measuring is slow, so it is done seldom.

    Its methods block.
    """

    def __init__(self, copies: Copies, area: str) -> None:
        self._copies = copies
        self._area = area
        self._sizes: dict[str, int] = {}
        self._received = 0  # since the measurement
        self._measured_at: float | None = None

    def measure(self) -> None:
        folders = self._copies.folders_in(self._area)
        self._sizes = {folder: self._copies.open(folder).size() for folder in folders}
        self._received = 0
        self._measured_at = time.monotonic()

    def refresh(self) -> None:
        if self._measured_at is None or time.monotonic() - self._measured_at > MEASURE_SECONDS:
            self.measure()

    def limits(self, token: Token, folder: str) -> Limits:
        if not token.copy_bytes:
            return Limits()
        if folder not in self._sizes or not os.path.isdir(folder):
            self.measure()
        others = sum(size for other, size in self._sizes.items() if other != folder)
        return Limits(copy_bytes=max(token.copy_bytes - others, 1))

    def has_room(self, token: Token, size: int) -> bool:
        self._received += size
        if sum(self._sizes.values()) + self._received > token.copy_bytes:
            self.measure()
            self._received = size
        return sum(self._sizes.values()) + self._received <= token.copy_bytes


class _Transfer:
    """A stream for the thread that serves a copy."""

    def __init__(self, stream: Stream, space: _Space) -> None:
        self._stream = stream
        self._space = space
        self._loop = asyncio.get_running_loop()
        self._received = 0

    def read(self, most: int) -> bytes:
        data = asyncio.run_coroutine_threadsafe(self._stream.read(most), self._loop).result()
        self._received += len(data)
        token = self._stream.token
        is_counted = token.copy_bytes and data and self._received > SMALL_BYTES
        if is_counted and not self._space.has_room(token, len(data)):
            raise no_space(token)
        return data

    def write(self, data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(self._stream.write(data), self._loop).result()


class _Service:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._copies = server.copies
        self._spaces: dict[str, _Space] = {}  # by area
        self._syncing: WeakSet[Link] = WeakSet()  # the links of `--here` clients
        self._other_turns: dict[str, Json] = {}  # by copy: its last turn, if no such link began it
        self._turns: dict[str, list[str]] = {}  # by copy: those whose edits may not be fetched yet
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, MAX_CALLS)
        )
        self._ops: dict[str, Callable[[Stream], Awaitable[object]]] = {
            "hello": self._hello,
            "sync": self._sync,
            "enter": self._enter,
            "other_turn": self._other_turn,
            "fingerprint": self._fingerprint,
            "find": self._find,
            "tell": self._tell,
            "undone": self._undone,
            "diff": self._diff,
            "list": self._list,
            "remove": self._remove,
        }

    def observe(self, event: events.Event) -> None:
        self._server.changes.observe(event)
        if not isinstance(event, events.TurnBegan):
            return
        session = event.session
        turns = self._server.sessions.running_turns(session)
        if turns and (folder := self._copies.holding(session.cwd)):
            if not session.job:
                unfetched = [*self._turns.get(folder, ()), str(turns[-1].id)]
                self._turns[folder] = unfetched[-MOST_TURNS:]
            self._other_turns.pop(folder, None)
            if all(link.id != turns[-1].link for link in self._syncing):
                turn = {"session": session.client_session_id, "turn": str(turns[-1].id)}
                self._other_turns[folder] = turn

    async def serve(self, stream: Stream) -> None:
        op = self._ops.get(text(stream.params, "op"))
        if op is None:
            raise ActpError("the server's actp is too old for this; upgrade it")
        try:
            async with self._slots[stream.token.user]:
                answer = await op(stream)
        except OSError as error:
            raise ActpError(f"the server cannot use the copy: {error.strerror}") from None
        if answer is not None:
            await stream.write(answer if isinstance(answer, bytes) else encode(answer))

    def _named(self, stream: Stream) -> str:
        return self._copies.folder(stream.token, text(stream.params, "name"))

    def _named_for_use(self, stream: Stream) -> str:
        folder = self._named(stream)
        if workspace_digest(folder):  # it is reached by a session, which the token must see
            raise ActpError("that name is for a copy of a workspace")
        return folder

    def _session(self, stream: Stream) -> Session:
        """Behind a gateway, the client knows the agent as HOST.AGENT."""
        name = text(stream.params, "session")
        agent = text(stream.params, "agent").rpartition(".")[2]
        return self._server.sessions.require(stream.token, agent, name)

    def _job_copy(self, stream: Stream) -> str:
        """The folder of the copy that is named in place of its session, which may be gone."""
        name = text(stream.params, "session")
        if not is_name_of_job(name):
            return ""
        folder = self._copies.folder(stream.token, name)
        if not self._copies.about(folder):
            raise ActpError(f"there is no copy {name}; `actp copies` lists them")
        if workspace_digest(folder) and not self._copies.workspace_behind(stream.token, folder):
            raise ActpError(f"{name} is of a workspace that this token may not use")
        return folder

    def _copy_of_session(self, stream: Stream) -> str:
        return self._job_copy(stream) or self._copies.holding(self._session(stream).cwd)

    async def _hello(self, stream: Stream) -> object:
        area = self._copies.area(stream.token)
        return {"identity": await off_loop(partial(self._copies.identity, area)), "area": area}

    async def _sync(self, stream: Stream) -> None:
        if "session" not in stream.params:
            folder = self._named_for_use(stream)
        elif not (folder := self._copy_of_session(stream)):
            raise ActpError("this session does not work in a copy")
        self._copies.area(stream.token)  # one that has only an own copy may send nothing into it
        if stream.link.record:
            self._syncing.add(stream.link.record)
        area = os.path.dirname(folder)
        space = self._spaces.setdefault(area, _Space(self._copies, area))
        token = stream.token
        transfer = _Transfer(stream, space)
        loop = asyncio.get_running_loop()

        def new_turns() -> list[str]:
            return asyncio.run_coroutine_threadsafe(self._new_turns(folder), loop).result()

        def serve() -> None:
            self._copies.note_use(folder, text(stream.params, "origin"))
            copy = self._copies.open(folder, space.limits(token, folder))
            copy.new_turns = new_turns
            copy.serve(transfer)
            if token.copy_bytes:
                space.refresh()

        await off_loop(serve)

    async def _new_turns(self, folder: str) -> list[str]:
        """A turn that still runs is named again the next time."""
        turns = self._turns.pop(folder, [])
        sessions = self._server.sessions
        inside = self._copies.sessions_in(folder) if turns else []
        if running := [str(turn.id) for each in inside for turn in sessions.running_turns(each)]:
            self._turns[folder] = running
        return turns

    async def _enter(self, stream: Stream) -> object:
        path = text(stream.params, "path")
        await off_loop(partial(self._copies.make_subfolder, self._named_for_use(stream), path))
        return {}

    async def _other_turn(self, stream: Stream) -> object:
        return self._other_turns.get(self._named(stream), {})

    async def _fingerprint(self, stream: Stream) -> object:
        session = self._session(stream)

        def read() -> Json:
            checkout = self._copies.checkout_at(stream.token.name, session.cwd)
            return {"folder": str(checkout.folder), "tree": checkout.tree()} if checkout else {}

        return await off_loop(read)

    async def _find(self, stream: Stream) -> object:
        folder = self._copy_of_session(stream)
        about = await off_loop(partial(self._copies.about, folder)) if folder else None
        if about is None:
            return {"folder": folder}
        if self._job_copy(stream):
            busy = any(map(self._server.sessions.is_busy, self._copies.sessions_in(folder)))
        else:
            busy = self._server.sessions.is_busy(self._session(stream))
        return {"folder": folder, "kind": about.kind, "origin": about.origin, "busy": busy}

    async def _tell(self, stream: Stream) -> object:
        self._server.sessions.tell_agent(self._session(stream), text(stream.params, "words"))
        return {}

    async def _undone(self, stream: Stream) -> object:
        folder = self._copy_of_session(stream)
        if folder and os.path.isdir(folder):
            await off_loop(self._copies.open(folder).note_undone)
        return {}

    async def _diff(self, stream: Stream) -> object:
        stat = stream.params.get("stat") is True
        if folder := self._job_copy(stream):
            return await off_loop(partial(self._copies.open(folder).diff, stat=stat))
        return await self._server.changes.patch(
            self._session(stream), stat=stat, viewer=stream.token
        )

    async def _list(self, stream: Stream) -> object:
        return {"copies": await self._copies.listed(stream.token)}

    async def _remove(self, stream: Stream) -> object:
        folder = self._named(stream)
        await self._copies.remove(folder, force=stream.params.get("force") is True)
        self._spaces.pop(os.path.dirname(folder), None)
        return {}
