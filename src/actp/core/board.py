"""The switchboard's records, with what the current step has sent and commanded."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from actp.allowance import Allowance
from actp.core import events, states
from actp.core.effects import Command, Erase, LookUpFolders, Output, Replay
from actp.core.policy import Denied, Grant, Rules
from actp.core.records import AnyRecord, Held, Job, Link, Question, Run, Session
from actp.core.states import State
from actp.core.tables import Archive, Tables
from actp.wire import acp, rpc
from actp.wire.jsontext import text
from actp.wire.rpc import Message, RpcError

MAX_HELD_MESSAGES = 256  # for each link
MAX_HELD_BYTES = 128 << 20
PARSE_ERRORS_A_MINUTE = 100  # for each link, in answer to lines that have no id
REPLAYS_A_PERIOD = 20  # of one session to one link
REPLAY_PERIOD_SECONDS = 10.0

# How far the step had got: its changes, its outputs, the last one's lines, and its commands.
Savepoint = tuple[int, int, int, int]


@dataclass(slots=True)
class Watch:
    """What has been seen of a run's activity. A restart forgets it, and assumes the most."""

    needed_at: float  # when it last had work or an attached link
    turn_ended_at: float
    spoke_at: float = 0.0  # when it last sent an update outside any turn
    outdated: bool = False  # it began before its agent's latest login
    inspecting: bool = False
    inspected_at: float = 0.0
    commands: list[str] = field(default_factory=list)  # that it had left running then


class Board(Tables):
    def __init__(
        self, rules: Rules, archive: Archive, records: Iterable[AnyRecord], last_id: int
    ) -> None:
        super().__init__(archive, records, last_id)
        self.rules = rules
        self.now = 0.0
        # The step
        self.outputs: list[Output | Replay | Erase] = []
        self.commands: list[Command | events.Event] = []
        self.woken: list[int] = []  # the ids that held messages need no longer wait for
        # Forgotten at a restart
        self.closing = False
        self.parse_errors: Allowance[int] = Allowance(PARSE_ERRORS_A_MINUTE, 60)
        self.replays: Allowance[tuple[int, int]] = Allowance(
            REPLAYS_A_PERIOD, REPLAY_PERIOD_SECONDS
        )
        self.watches: dict[int, Watch] = {}  # by run
        self.clogged: set[int] = set()  # runs that have stopped reading or answering
        # For each agent and user: the exits in a row, when it may start again, and the last error.
        self.crashes: dict[tuple[str, str], tuple[int, float, RpcError]] = {}
        self.baselines_due: set[int] = set()  # sessions whose next prompt waits for a snapshot
        self.spares_wanted: set[int] = set()  # links that the next tick starts a spare for
        self.login_secrets: dict[int, bytes] = {}  # by Login: the parameters that are not stored

    def new_secret(self, size: int) -> str:
        return secrets.token_hex(size)

    # The step

    def savepoint(self) -> Savepoint:
        last = self.outputs[-1] if self.outputs else None
        lines = len(last.lines) if type(last) is Output else 0
        return len(self.undo_log), len(self.outputs), lines, len(self.commands)

    def roll_back(self, savepoint: Savepoint) -> None:
        """Take back all that was changed, sent and commanded since then."""
        changes, outputs, lines, commands = savepoint
        self.undo(changes)
        del self.outputs[outputs:]
        if self.outputs and type(last := self.outputs[-1]) is Output:
            del last.lines[lines:]
        del self.commands[commands:]

    def committed(self) -> None:
        self.changed = {}
        self.outputs = []
        self.undo_log.clear()

    # Reading

    def live_on(self, run: Run) -> list[Session]:
        """Its root sessions."""
        sessions = (self.sessions[id] for id in run.sessions.values())
        return [session for session in sessions if not session.parent]

    def watch_of(self, run: Run) -> Watch:
        if run.id not in self.watches:
            self.watches[run.id] = Watch(needed_at=self.now, turn_ended_at=self.now)
        return self.watches[run.id]

    def watchers(self, session: Session) -> list[Link]:
        return [self.links[id] for id in session.watchers]

    def questions_in(self, session: Session) -> list[Question]:
        return [question for question in self.questions.values() if question.session == session.id]

    def grant(self, holder: Link | Session) -> Grant:
        """Raises RpcError if the token or the agent is gone."""
        return self.rules.grant(holder.token, holder.agent)

    # A session's state

    def move(self, session: Session, state: State) -> None:
        """Raises IllegalMove. Held messages go on when a transition ends."""
        states.check_move(session.state, state)
        if session.in_transition and state not in states.IN_TRANSITION:
            self.wake(session.id)
        session.state = state

    def open_state(self, session: Session) -> State:
        """Which of the open states its turns and questions amount to."""
        if self.questions and self.questions_in(session):
            return State.WAITING
        return State.RUNNING if session.working else State.IDLE

    def follow_activity(self, session: Session) -> None:
        """Call this when a turn or a question begins or ends."""
        if session.state in states.OPEN:
            self.move(session, self.open_state(session))

    # Output

    def send(self, to: Link | Run | None, *lines: bytes) -> None:
        if to is not None and to.state != "left":
            self.output((to.id,), [*lines])
        elif type(to) is Link and to.job:
            self._keep_reply(self.jobs[to.job], lines)

    def _keep_reply(self, job: Job, lines: Iterable[bytes]) -> None:
        """A job's link has no channel. Of all that is sent to it, the job needs only its reply."""
        for message in filter(None, map(rpc.parse, lines)):
            if not message.method and job.request and text(message.id) == job.request:
                job.reply = message.line
                self.report(events.JobAnswered())

    def output(
        self, channels: Iterable[int], lines: list[bytes], transcript: int = 0, mark: bool = False
    ) -> None:
        """Keeps and mutates `lines`; pass a copy."""
        output = Output(tuple(channels), lines, transcript, mark)
        outputs = self.outputs
        if outputs and isinstance(last := outputs[-1], Output) and last.goes_with(output):
            last.lines += lines
        elif lines and (transcript or output.channels):
            outputs.append(output)

    def notify(self, link: Link, session: Session, title: str, severity: str = "warning") -> None:
        id = session.client_session_id
        self.send(link, acp.notice(id, title, understood=link.notices, severity=severity))

    def notify_watchers(self, session: Session, title: str, severity: str = "warning") -> None:
        for link in self.watchers(session):
            self.notify(link, session, title, severity)

    def record_notice(self, session: Session, title: str, severity: str = "warning") -> None:
        """Tell the watchers, and whoever reads the session later."""
        self.notify_watchers(session, title, severity)
        self.output(
            (), [acp.notice(session.client_session_id, title, understood=False)], session.id
        )

    def count_replay(self, link: Link, session: Session) -> None:
        """Raises RpcError past the limit. One that is rolled back does not count."""
        key = link.id, session.id
        self.undo_log.append(lambda: self.replays.take_back(key))
        if not self.replays.allows(key, self.now):
            reason = "this session was loaded too often just now; wait a few seconds, or resume it"
            raise RpcError(rpc.INTERNAL_ERROR, reason)

    def report(self, event: events.Event) -> None:
        self.commands.append(event)

    def refuse(self, link: Link | None, client_id: bytes | None, problem: RpcError) -> None:
        if link and isinstance(problem, Denied):
            self.report(events.RequestRefused(link, problem.event, problem.details))
        if client_id:
            self.send(link, rpc.error(client_id, problem))

    # Messages that wait

    def hold(self, link: Link, message: Message, waits_for: int) -> Held:
        """Keep `message` until that id is woken, then route it afresh. Raises Denied."""
        sizes = [len(held.line) for held in self.held_by(link)]
        if len(sizes) >= MAX_HELD_MESSAGES or sum(sizes) + len(message.line) > MAX_HELD_BYTES:
            problem = Denied(
                "held_overflow",
                f"session busy: {len(sizes)} messages already wait for it; "
                "send this one again after an answer",
            )
            problem.code = rpc.INTERNAL_ERROR  # nothing is wrong with the parameters
            raise problem
        name = text(message.params.get("sessionId"))
        session = self.named(link.agent, name) if name else None
        held = Held(
            id=self.new_id(),
            waits_for=waits_for,
            link=link.id,
            line=message.line,
            method=message.method,
            client_id=message.id,
            session=self.root(session).id if session else 0,
            session_name=name,
        )
        return self.add(held)

    def hold_for_lookup(self, link: Link, message: Message, paths: list[str]) -> None:
        held = self.hold(link, message, 0)
        held.waits_for = held.id
        self.commands.append(LookUpFolders(held.id, paths))

    def held_by(self, link: Link) -> list[Held]:
        return [held for held in self.held.values() if held.link == link.id]

    def held_for(self, id: int) -> list[Held]:
        return [held for held in self.held.values() if held.waits_for == id]

    def drop_held(self, link: Link) -> None:
        for held in self.held_by(link):
            self.delete(held)

    def wake(self, id: int) -> None:
        if self.held:
            self.woken.append(id)

    def fail_held(self, record: Run | Session, problem: RpcError) -> None:
        for held in self.held_for(record.id):
            self.delete(held)
            self.refuse(self.links.get(held.link), held.client_id, problem)
