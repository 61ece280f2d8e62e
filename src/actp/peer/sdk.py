"""Clients for a node's HTTP API. A failure raises RelayError."""

import asyncio
import json
import math
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar
from urllib.parse import quote

from actp.peer.calls import Calls
from actp.peer.models import Json, Message, Part, RelayError, Task

__all__ = ["AsyncRelayClient", "Message", "Part", "RelayClient", "RelayError", "Task"]

DEFAULT_URL = "http://localhost:7901"
POLL_SECONDS = 20.0  # one request waits this long at most, for a message or a sign of life
MAX_ASYNC_CALLS = 256
TASKS_PER_PAGE = 200

P = ParamSpec("P")
T = TypeVar("T")
Parts = Sequence[Part | Mapping[str, Any]]
Role = Literal["user", "agent"]


def _content(text: str | None, parts: Parts | None) -> Json:
    if not (text or parts):
        raise ValueError("give the message `text` or `parts`")
    listed = [part.to_dict() if isinstance(part, Part) else dict(part) for part in parts or ()]
    if text:
        listed.insert(0, {"type": "text", "content": text})
    return {"parts": listed}


def _path(kind: str, item_id: str, verb: str = "") -> str:
    return f"/{kind}/{quote(item_id, safe='')}{verb}"


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class RelayClient:
    """`token` is for a node that has one; the default is ACTP_PEER_TOKEN. Safe across threads."""

    def __init__(
        self, base_url: str = DEFAULT_URL, timeout: float = 10.0, *, token: str | None = None
    ) -> None:
        token = os.environ.get("ACTP_PEER_TOKEN", "").strip() if token is None else token
        self._calls = Calls(base_url, timeout, token)
        self._get = self._calls.get
        self._post = self._calls.post
        self._unanswered: list[str] = []  # the receipts of /recv calls that got no answer

    def close(self, *, final: bool = False) -> None:
        """Ends the calls under way. With `final`, every later call fails too."""
        self._calls.close(final=final)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The node and its peers

    def status(self) -> Json:
        return self._get("/status")

    def card(self) -> Json:
        return dict(self._get("/card")["self"])

    def query_skills(self, skill_id: str | None = None) -> Json:
        return self._post("/skills/query", skill_id=skill_id)

    def link(self) -> str:
        return str(self._get("/link")["link"])

    def rotate_link(self) -> str:
        """Replaces the link's token. Present peers stay; new ones need the new link."""
        return str(self._post("/link/rotate")["link"])

    def connect(self, link: str, name: str | None = None) -> str:
        """Returns the peer's id, once the other node has accepted this one."""
        return str(self._post("/peers/connect", link=link, name=name)["peer_id"])

    def is_connected(self) -> bool:
        return bool(self.status()["connected"])

    def peers(self) -> list[Json]:
        return list(self._get("/peers")["peers"])

    def peer(self, peer_id: str) -> Json:
        return self._get(_path("peers", peer_id))

    def remove_peer(self, peer_id: str, *, force: bool = False) -> None:
        """Removes a peer. With `force`, does so even if messages still wait for it."""
        self._calls.call("DELETE", _path("peers", peer_id), None, {"force": int(force)})

    # Messages

    def send(
        self,
        text: str | None = None,
        *,
        parts: Parts | None = None,
        peer_id: str | None = None,
        role: Role = "user",
        message_id: str | None = None,
        context_id: str | None = None,
        task_id: str | None = None,
        create_task: bool = False,
    ) -> Json:
        """Returns once the message is on the disk. A repeated `message_id` is sent only once."""
        return self._post(
            "/message:send",
            **_content(text, parts),
            role=role,
            peer_id=peer_id,
            message_id=message_id,
            context_id=context_id,
            task_id=task_id,
            create_task=create_task,
        )

    def ask(
        self,
        text: str | None = None,
        *,
        parts: Parts | None = None,
        peer_id: str | None = None,
        message_id: str | None = None,
        context_id: str | None = None,
        timeout: float = 30.0,
    ) -> Message:
        """Sends, and waits for the reply. One that comes after `timeout` goes to the inbox."""
        answer = self._post(
            "/message:send",
            extra_timeout=timeout,
            **_content(text, parts),
            role="user",
            peer_id=peer_id,
            message_id=message_id,
            context_id=context_id,
            sync=True,
            timeout=timeout,
        )
        return Message.from_dict(answer["reply_entry"])

    def reply(
        self,
        to: Message | str,
        text: str | None = None,
        *,
        parts: Parts | None = None,
        peer_id: str | None = None,
    ) -> Json:
        """Answers `to`: a received message, or its id, with `peer_id` if several have used that."""
        content = _content(text, parts)
        if isinstance(to, str):
            return self._post("/reply", correlation_id=to, peer_id=peer_id, **content)
        return self._post("/reply", correlation_id=to.message_id, peer_id=to.peer_id, **content)

    @contextmanager
    def _receipt(self) -> Iterator[str]:
        """Yields a receipt. If the call fails, the next reuses it and gets the same messages."""
        try:
            receipt = self._unanswered.pop()
        except IndexError:
            receipt = secrets.token_hex(8)
        try:
            yield receipt
        except BaseException:
            self._unanswered.append(receipt)
            raise

    def _take(self, limit: int, receipt: str) -> list[Message]:
        taken = self._get("/recv", limit=limit, receipt=receipt)["messages"]
        return [Message.from_dict(entry) for entry in taken]

    def _await_unread(self, until: float) -> bool:
        """Waits for a message without taking it. Returns False if `until` has passed."""
        wait = min(until - time.monotonic(), POLL_SECONDS)
        if wait <= 0:
            return False
        self._get("/recv", extra_timeout=wait, limit=0, wait=wait)
        return True

    def recv_messages(self, limit: int = 50) -> list[Message]:
        """Takes the oldest unread messages, without waiting."""
        with self._receipt() as receipt:
            return self._take(limit, receipt)

    def recv(self, timeout: float | None = 0) -> Iterator[Message]:
        """Takes messages one by one, until none has come for `timeout` seconds.

        With None it waits for ever. Messages that the loop does not reach stay unread.
        """
        until = _deadline(timeout)
        while (taken := self.recv_messages(1)) or self._await_unread(until):
            for message in taken:
                yield message
                until = _deadline(timeout)

    def history(self, limit: int = 100, *, context_id: str | None = None) -> list[Message]:
        """Returns the latest messages in both directions, oldest first."""
        if context_id is None:
            found = self._get("/history", limit=limit)["history"]
        else:
            path = _path("context", context_id, "/messages")
            found = self._get(path, limit=limit, sort="desc")["messages"][::-1]
        return [Message.from_dict(entry) for entry in found]

    def stream(self, timeout: float | None = None, *, since: int | None = None) -> Iterator[Json]:
        """Yields new events, or those after seq `since`, for `timeout` seconds or for ever."""
        until = _deadline(timeout)
        with self._calls.open("GET", "/stream", None, {"since": since}, 0) as (response, sock):
            while (left := until - time.monotonic()) > 0:
                sock.settimeout(min(left, POLL_SECONDS))
                try:
                    line = response.readline()
                except TimeoutError:
                    if left <= POLL_SECONDS:
                        return
                    raise
                if not line.endswith(b"\n"):
                    raise ConnectionError("the stream ended")
                event = json.loads(line[5:]) if line.startswith(b"data:") else None
                if event and event["type"] != "acp.ready":
                    yield event

    # Tasks

    def create_task(
        self,
        payload: Json,
        delegate: bool = False,
        *,
        peer_id: str | None = None,
        context_id: str | None = None,
    ) -> Task:
        """Creates a task. With `delegate` or a `peer_id`, shares it with the peer."""
        more: Json = {"peer_id": peer_id, "context_id": context_id}
        made = self._post("/tasks", payload=payload, delegate=delegate or bool(peer_id), **more)
        return Task.from_dict(made["task"])

    def tasks(self, status: str | None = None, peer_id: str | None = None) -> list[Task]:
        """Lists the tasks, newest first."""
        get = partial(self._get, "/tasks", status=status, peer_id=peer_id, limit=TASKS_PER_PAGE)
        found: list[Task] = []
        page: Json = {"has_more": True, "next_cursor": None}
        while page["has_more"]:
            page = get(cursor=page["next_cursor"])
            found += map(Task.from_dict, page["tasks"])
        return found

    def get_task(self, task_id: str) -> Task:
        return Task.from_dict(self._get(_path("tasks", task_id)))

    def update_task(
        self,
        task_id: str,
        status: str,
        output: Any = None,
        *,
        artifact: Any = None,
        error: str | None = None,
    ) -> Task:
        changes = {"status": status, "output": output, "artifact": artifact, "error": error}
        return Task.from_dict(self._post(_path("tasks", task_id, "/update"), **changes)["task"])

    def continue_task(
        self, task_id: str, text: str | None = None, parts: Parts | None = None
    ) -> Task:
        path = _path("tasks", task_id, "/continue")
        return Task.from_dict(self._post(path, **_content(text, parts))["task"])

    def cancel_task(self, task_id: str) -> Task:
        return Task.from_dict(self._post(_path("tasks", task_id, "/cancel"))["task"])

    def wait_for_task(self, task_id: str, timeout: float = 60.0) -> Task:
        """Waits until the task is final. Raises RelayError with ERR_TIMEOUT after `timeout`."""
        answer = self._get(_path("tasks", task_id, "/wait"), extra_timeout=timeout, timeout=timeout)
        if answer.get("timeout"):
            raise RelayError(408, "ERR_TIMEOUT", f"the task {task_id} is still {answer['status']}")
        return Task.from_dict(answer["task"])


def _awaitable(
    method: Callable[Concatenate[RelayClient, P], T],
) -> Callable[Concatenate["AsyncRelayClient", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncRelayClient", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._run(partial(method, self._client, *args, **options))

    wraps(method)(call)
    return call


class AsyncRelayClient:
    """RelayClient's methods, to be awaited. Each call waits in a thread, not in the event loop."""

    def __init__(
        self, base_url: str = DEFAULT_URL, timeout: float = 10.0, *, token: str | None = None
    ) -> None:
        self._new_client = partial(RelayClient, base_url, timeout, token=token)
        self._client = self._new_client()
        self._threads = ThreadPoolExecutor(MAX_ASYNC_CALLS, "actp-relay")

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def close(self) -> None:
        self._client.close()
        self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    status = _awaitable(RelayClient.status)
    card = _awaitable(RelayClient.card)
    query_skills = _awaitable(RelayClient.query_skills)
    link = _awaitable(RelayClient.link)
    rotate_link = _awaitable(RelayClient.rotate_link)
    connect = _awaitable(RelayClient.connect)
    is_connected = _awaitable(RelayClient.is_connected)
    peers = _awaitable(RelayClient.peers)
    peer = _awaitable(RelayClient.peer)
    remove_peer = _awaitable(RelayClient.remove_peer)
    send = _awaitable(RelayClient.send)
    ask = _awaitable(RelayClient.ask)
    reply = _awaitable(RelayClient.reply)
    history = _awaitable(RelayClient.history)
    create_task = _awaitable(RelayClient.create_task)
    tasks = _awaitable(RelayClient.tasks)
    get_task = _awaitable(RelayClient.get_task)
    update_task = _awaitable(RelayClient.update_task)
    continue_task = _awaitable(RelayClient.continue_task)
    cancel_task = _awaitable(RelayClient.cancel_task)
    wait_for_task = _awaitable(RelayClient.wait_for_task)

    async def recv_messages(self, limit: int = 50) -> list[Message]:
        """If this is cancelled, the next call returns the messages that it took."""
        with self._client._receipt() as receipt:
            return await self._run(partial(self._client._take, limit, receipt))

    async def recv(self, timeout: float | None = 0) -> AsyncIterator[Message]:
        until = _deadline(timeout)
        with self._new_client() as waiter:  # closing it frees the thread that waits
            while True:
                taken = await self.recv_messages(1)
                for message in taken:
                    yield message
                    until = _deadline(timeout)
                if not taken and not await self._run(partial(waiter._await_unread, until)):
                    return

    async def stream(
        self, timeout: float | None = None, *, since: int | None = None
    ) -> AsyncIterator[Json]:
        with self._new_client() as reader:
            events = reader.stream(timeout, since=since)
            while event := await self._run(lambda: next(events, None)):
                yield event
