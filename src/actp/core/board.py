"""The switchboard's records in memory, and what the current step has changed and sent."""

import secrets
from collections.abc import Iterable
from typing import Any, TypeVar

from actp.core import events
from actp.core.policy import Grant, Rules
from actp.core.records import (
    AnyRecord,
    Command,
    Erase,
    Held,
    Link,
    Output,
    Question,
    Replay,
    Request,
    Run,
    Session,
)
from actp.wire import acp, rpc
from actp.wire.rpc import Message, RpcError

MAX_HELD_MESSAGES = 256  # for each link
MAX_HELD_BYTES = 128 << 20

R = TypeVar("R", bound=AnyRecord)


class Board:
    def __init__(self, rules: Rules, records: Iterable[AnyRecord] = (), last_id: int = 0) -> None:
        self.rules = rules
        self.now = self.ticked_at = 0.0
        self.last_id = last_id
        self.links: dict[int, Link] = {}
        self.runs: dict[int, Run] = {}
        self.sessions: dict[int, Session] = {}
        self.requests: dict[int, Request] = {}
        self.questions: dict[int, Question] = {}
        self.held: dict[int, Held] = {}
        self._tables: dict[type, dict[int, Any]] = {
            Link: self.links,
            Run: self.runs,
            Session: self.sessions,
            Request: self.requests,
            Question: self.questions,
            Held: self.held,
        }
        self._by_name: dict[tuple[str, str], Session] = {}
        self._by_alias: dict[tuple[str, str], Session] = {}
        # The step
        self.changed: dict[int, AnyRecord | None] = {}
        self.outputs: list[Output | Replay | Erase] = []
        self.commands: list[Command | events.Event] = []
        self.woken: list[int] = []  # runs and sessions whose held messages can go on
        # Forgotten at a restart
        self.closing = False
        self.clogged: set[int] = set()  # runs that have stopped reading or answering
        # For each agent and user: the exits in a row, when it may start again, and the last error.
        self.crashes: dict[tuple[str, str], tuple[int, float, RpcError]] = {}
        self.spares_wanted: set[int] = set()  # links that the next tick starts a spare for
        for record in records:
            self.save(record)
        self.changed.clear()

    # Records

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def new_secret(self, size: int) -> str:
        return secrets.token_hex(size)

    def save(self, record: R) -> R:
        """Add `record`, or note that it changes in this step."""
        self._tables[type(record)][record.id] = self.changed[record.id] = record
        if isinstance(record, Session):
            self._by_name[record.agent, record.name] = record
            if record.alias != record.name:
                self._by_alias[record.agent, record.alias] = record
        return record

    def delete(self, record: AnyRecord) -> None:
        del self._tables[type(record)][record.id]
        self.changed[record.id] = None
        if isinstance(record, Session):
            del self._by_name[record.agent, record.name]

    def named(self, agent: str, name: str) -> Session | None:
        return self._by_name.get((agent, name))

    def aliased(self, agent: str, alias: str) -> Session | None:
        return self._by_alias.get((agent, alias))

    def root(self, session: Session) -> Session:
        return self.sessions.get(session.parent, session)

    def live_on(self, run: Run) -> list[Session]:
        return [s for id in run.sessions.values() if not (s := self.sessions[id]).parent]

    def watchers(self, session: Session) -> list[Link]:
        return [self.links[id] for id in session.watchers]

    def grant(self, holder: Link | Session) -> Grant:
        """Raises RpcError if the token or the agent is gone."""
        return self.rules.grant(holder.token, holder.agent)

    # Output

    def send(self, to: Link | Run | None, *lines: bytes) -> None:
        if to is not None and to.state != "left":
            self.output((to.id,), [*lines])

    def output(
        self, channels: Iterable[int], lines: list[bytes], transcript: int = 0, mark: bool = False
    ) -> None:
        """Takes `lines` for its own."""
        output, outputs = Output(tuple(channels), lines, transcript, mark), self.outputs
        if outputs and isinstance(last := outputs[-1], Output) and last.goes_with(output):
            last.lines += lines
        elif lines and (transcript or output.channels):
            outputs.append(output)

    def notify(self, link: Link, session: Session, title: str) -> None:
        self.send(link, acp.notice(session.name, title, understood=link.notices))

    def report(self, event: events.Event) -> None:
        self.commands.append(event)

    def refuse(self, link: Link | None, client_id: bytes | None, problem: RpcError) -> None:
        if client_id:
            self.send(link, rpc.error(client_id, problem))

    # Messages that wait

    def hold(self, link: Link, message: Message, on: Run | Session, session: int = 0) -> None:
        """Keep `message` until `on` is woken, then route it afresh."""
        sizes = [len(held.line) for held in self.held_by(link)]
        if len(sizes) >= MAX_HELD_MESSAGES or sum(sizes) + len(message.line) > MAX_HELD_BYTES:
            self.report(events.RequestRefused(link, "held_overflow", {}))
            raise RpcError(
                rpc.INTERNAL_ERROR,
                f"session busy: {len(sizes)} messages already wait for it; "
                "send this one again after an answer",
            )
        self.save(
            Held(
                id=self.new_id(),
                waits_for=on.id,
                link=link.id,
                line=message.line,
                method=message.method,
                client_id=message.id,
                session=session,
            )
        )

    def held_by(self, link: Link) -> list[Held]:
        return [held for held in self.held.values() if held.link == link.id]

    def held_for(self, id: int) -> list[Held]:
        return [held for held in self.held.values() if held.waits_for == id]

    def drop_held(self, link: Link) -> None:
        for held in self.held_by(link):
            self.delete(held)

    def wake(self, record: Run | Session) -> None:
        self.woken.append(record.id)

    def fail_held(self, record: Run | Session, problem: RpcError) -> None:
        for held in self.held_for(record.id):
            self.delete(held)
            self.refuse(self.links.get(held.link), held.client_id, problem)
