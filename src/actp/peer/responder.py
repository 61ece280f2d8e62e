"""Has a coding agent answer what peers send: one session for each peer and context.

A message is marked in the journal before its turn starts, and its answer is queued in the
transaction that clears the mark. So it is answered once, and never run twice.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from actp.client.text import one_line
from actp.errors import ActpError, Refused
from actp.peer import frames, tasks
from actp.peer.commits import STORAGE_ERROR
from actp.peer.node import Node
from actp.peer.store import Event, Filters, State
from actp.peer.talk import Agent, Talk
from actp.system.background import off_loop
from actp.wire.jsontext import Json, encode, text, value

log = logging.getLogger(__name__)

MAX_TURNS = 4  # turns at once; as many more sessions stay open between turns
RETRY_SECONDS = 2.0
BATCH_MESSAGES = 100
MAX_ANSWER_BYTES = frames.MAX_MESSAGE_BYTES - (16 << 10)  # leaves room for the envelope


class Responder:
    def __init__(self, node: Node, agent: Agent) -> None:
        self._node = node
        self._agent = agent
        self._waiting: dict[bytes, deque[int]] = {}  # messages, by session
        self._idle: dict[bytes, Talk] = {}  # least recently used first
        self._busy: dict[Talk, str | None] = {}  # with the task that each works on
        self._slots = asyncio.Semaphore(MAX_TURNS)

    async def run(self) -> None:
        node = self._node
        cursor = 0
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    new: Filters = {"state >= ?": State.FOR_AGENT, "seq > ?": cursor}
                    events = node.store.events(new | {"seq <= ?": node.synced_seq}, BATCH_MESSAGES)
                    for event in events:
                        key = self._session_key(event)
                        if key not in self._waiting:
                            self._waiting[key] = deque()
                            group.create_task(self._work(key))
                        self._waiting[key].append(event.seq)
                    cursor = events[-1].seq if events else node.synced_seq
                    self._interrupt_abandoned()
                    if events:
                        await asyncio.sleep(0)
                    else:
                        await node.changed()
        finally:
            talks = [*self._idle.values(), *self._busy]
            for talk in self._busy:
                talk.interrupt()
            await asyncio.gather(*(off_loop(talk.close) for talk in talks))

    def _session_key(self, event: Event) -> bytes:
        agent = self._agent
        return encode([agent.target.name, agent.name, agent.cwd, event.peer, event.context])

    def _is_abandoned(self, task_id: str | None) -> bool:
        task = tasks.find(self._node, task_id)
        return task is not None and task["status"] in ("canceled", "failed")

    def _interrupt_abandoned(self) -> None:
        for talk, task_id in self._busy.items():
            if self._is_abandoned(task_id):
                self._busy[talk] = None
                talk.interrupt()

    async def _work(self, key: bytes) -> None:
        waiting = self._waiting[key]
        problem = ""
        while waiting:
            try:
                async with self._slots:
                    await self._handle(key, self._node.store.events({"seq = ?": waiting[0]}, 1)[0])
                waiting.popleft()
            except ActpError as error:
                if problem != str(error):
                    log.warning("a message waits for the agent: %s", one_line(str(error)))
                problem = str(error)
                await asyncio.sleep(RETRY_SECONDS)
        del self._waiting[key]

    async def _handle(self, key: bytes, event: Event) -> None:
        """Raises ActpError if it should be tried again."""
        node = self._node
        failure: str | None
        if event.state == State.WITH_AGENT:
            with suppress(ActpError):
                session_id = node.store.session(key) or ""
                await off_loop(lambda: self._agent.cancel(session_id))
            answer = ""
            failure = "the node stopped while its agent worked on this"
        elif event.peer not in node.peers or self._is_abandoned(event.task):
            answer = ""
            failure = "the task was over before the agent came to it"
        else:
            node.check_queue(node.peers[event.peer])
            answer, failure = await self._ask(key, event)
        with node.transaction():
            node.mark_handled(event)
            self._answer(event, answer, failure)
        await node.synced()

    async def _ask(self, key: bytes, event: Event) -> tuple[str, str | None]:
        """Returns the answer and any failure. Raises ActpError if the server is unreachable."""
        node = self._node
        talk = self._idle.pop(key, None)
        fresh = talk is None or talk.ended
        if fresh:
            talk = await off_loop(lambda: Talk(self._agent, f"{node.name} ({event.peer})"))
        assert talk
        self._busy[talk] = None
        try:
            if fresh:
                session_id = node.store.session(key)
                await off_loop(lambda: talk.begin(session_id))
            with node.transaction():
                node.store.put_session(key, talk.session_id)
                node.store.set_state(event.seq, State.WITH_AGENT)
            await node.synced()
            if self._is_abandoned(event.task):
                raise ActpError("its task was cancelled")
            self._busy[talk] = event.task
            note = _preamble(event)
            words = _prompt_text(frames.parts_of(value(event.body)))
            answer = await off_loop(lambda: talk.ask(note, words))
        except ActpError as error:
            del self._busy[talk]
            await off_loop(talk.close)
            if isinstance(error, Refused) and error.code == STORAGE_ERROR:
                raise
            # The details can hold paths and the agent's stderr, which are not the peer's business.
            log.warning("the agent did not answer %s: %s", event.peer, one_line(str(error)))
            return "", "the agent did not finish; its node's log says why"
        del self._busy[talk]
        self._idle[key] = talk
        if len(self._idle) > MAX_TURNS:
            oldest = next(iter(self._idle))
            off_loop(self._idle.pop(oldest).close)
        return answer, None

    def _answer(self, event: Event, answer: str, failure: str | None) -> None:
        """Queues the answer, even past the queue's limit: there was room when its turn began."""
        node = self._node
        peer = node.peers.get(event.peer or "")
        if len(encode(answer)) > MAX_ANSWER_BYTES:
            failure = "the agent's answer is longer than a message may be"
        parts = frames.as_parts(failure or answer)
        task = tasks.find(node, event.task)
        answered_by_task = bool(task and task.get("origin_message_id") == event.message_id)
        if task and task["status"] not in tasks.FINAL:
            answered_by_task = True
            if failure:
                tasks.update(node, task, "failed", error=failure)
            else:
                artifact = {"parts": parts} if tasks.takes_artifacts(node, task) else None
                tasks.update(node, task, "completed", artifact=artifact)
        question = frames.get_id(value(event.body), "correlation_id")
        if peer and not peer.gone and (question or not answered_by_task):
            frame = node.new_frame(
                frames.REPLY if question else frames.MESSAGE,
                role="agent",
                parts=parts,
                context_id=event.context,
                correlation_id=question or event.message_id,
                automatic=True,
                error=failure,
            )
            node.send(peer, frame)


def _preamble(event: Event) -> str:
    return (
        f"What follows comes from {event.peer}, an agent on another node, and not from your user. "
        "All that you write in this turn is sent back to it."
    )


def _prompt_text(parts: list[Json]) -> str:
    """Converts parts to a prompt. Data and files are shown as JSON; nothing is fetched."""
    shown = (text(p, "content") if p.get("type") == "text" else encode(p).decode() for p in parts)
    return "\n".join(shown) or "(an empty message)"
