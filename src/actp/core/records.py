"""What the switchboard remembers.

Records are the journal's format: add fields with defaults, and never change or reuse a stored name.
All share one series of ids, which are also the JSON-RPC ids that agents and clients see. 0 is none.

Every field holds an immutable value, so assignment is the only way to change a record, and the
board sees every assignment. That is why a change cannot miss the journal.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from actp.core.states import IN_TRANSITION, State

Sandbox = tuple[str, ...] | None  # the folders that a run is confined to; None for no sandbox
SetupRequest = tuple[str, bytes]  # a method, and its parameters without the session's id

OBSERVER = "observer"  # in a record's `__dict__`: is called before each assignment


class Record(Struct, tag=True, kw_only=True, omit_defaults=True, eq=False, dict=True, weakref=True):
    id: int

    if not TYPE_CHECKING:  # mypy would take it to mean that any name may be assigned

        def __setattr__(self, name: str, value: object) -> None:
            before = getattr(self, name)
            if value != before:
                if observer := self.__dict__.get(OBSERVER):
                    observer(self, name, before)
                force_setattr(self, name, value)


class Login(Struct, kw_only=True, omit_defaults=True, frozen=True):
    """A client's request that logs an agent's process in or out, or sets one of its providers."""

    id: int  # that of its first Request
    method: str
    subject: str  # a later one with the same subject takes its place
    params: bytes  # empty if they may hold a secret
    since: float
    interactive: bool = False


class Link(Record, kw_only=True):
    secret: str  # resumes the link, together with its token
    agent: str
    token: str
    token_hash: str  # a new token under an old name inherits nothing
    user: str
    client: str
    max_message: int
    since: float
    state: Literal["attached", "detached", "left"] = "attached"
    resumable: bool = True  # otherwise a lost socket is a client that quit
    private: bool = False  # its one run is its own: never joined or revived, and ended with it
    door: str = ""  # names a door that takes its links up again after a restart
    maybe_unsynced: bool = field(default=True, name="exposed")  # a power cut may lose its traffic
    ended: str = ""  # why, for a client that tries to resume
    home: int = 0
    sessions: tuple[int, ...] = ()
    initialize: bytes = b""  # the parameters, for the next run
    version: int = 1
    marks: bool = False  # wants `_actp/turn`
    notices: bool = False  # understands `notice` updates
    refuses: bool = False  # its client refuses every permission, so its turns must ask
    allows: bool = False  # it is a job's with --yes, so we allow what its turns ask for
    job: int = 0  # the job that acts through it, in place of a client
    offers: tuple[str, ...] = ()  # the names of the credentials that its client has for the agent
    mcp_servers: tuple[str, ...] = ()  # the ids of those that its client serves over ACP
    logins: tuple[Login, ...] = ()  # for the next run

    @property
    def label(self) -> str:
        return self.secret[:8]


class Run(Record, kw_only=True):
    name: str  # names its keeper's socket, and tags its processes
    agent: str
    token: str
    user: str
    since: float
    sandbox: Sandbox = None
    credentials: tuple[str, ...] = ()  # the names of those that it gets from a client
    link: int = 0  # that it was started for; none for a spare
    state: Literal["starting", "live", "stopping"] = "starting"
    keeper_pid: int = 0  # shown and reaped, never signalled
    ready: bool = True  # false while our own `initialize` or logins are open
    missing_logins: tuple[Login, ...] = ()  # its link's, which could not be repeated
    abilities: tuple[str, ...] = ()  # of load, resume, close, delete, image and embeddedContext
    sessions: Mapping[str, int] = {}  # by the agent's id for each
    slash_commands: Mapping[int, bytes] = {}  # each session's latest update that lists them
    stop_reason: str = ""
    prompted_at: float = 0.0  # when it first was; what it starts from then on may be a user's work
    # The agent's ids of sessions that left it in a turn that would not end. It takes no new ones.
    abandoned: tuple[str, ...] = ()

    @property
    def can_revive(self) -> bool:
        """Whether its agent can open a session that an earlier process had."""
        return "load" in self.abilities or "resume" in self.abilities


class Choices(Struct, omit_defaults=True, frozen=True):
    offered: bytes = b"{}"  # `modes`, `models` and `configOptions`, as a client should see them now
    mode: str = ""
    model: str = ""
    options: Mapping[str, bytes] = {}  # the parameters of each `session/set_config_option`
    # While the session is made to ask for a refusal's turn: the requests that undo that.
    restore: tuple[SetupRequest, ...] | None = None
    set_for_next_turn: bool = False  # it has been made to ask, and no turn has begun since


class Outcome(Struct, omit_defaults=True, frozen=True):
    """How a turn ended: with the agent's stop reason, or with an error."""

    stop_reason: str = ""
    error_code: int = 0
    error: str = ""


class Turn(Struct, kw_only=True, omit_defaults=True, frozen=True):
    id: int  # that of its prompt's Request
    link: int  # its owner
    token: str
    label: str = ""  # its owner's name for it
    refuses: bool = False  # it runs in a mode that asks, and only its owner is asked
    problem: str = ""  # makes it a failure, even if the agent then says `end_turn`
    outcome: Outcome | None = None  # an open turn has one if we have already failed its prompt


class Cost(Struct, omit_defaults=True, frozen=True):
    """A session's cost so far, as its agent last stated it."""

    currency: str
    amount: float = 0.0
    run: int = 0  # that stated it
    at_start: float = 0.0  # what that run began with


class CommandResult(Struct, kw_only=True, frozen=True):
    """Of a job's set-up command or check."""

    command: str
    exit_code: int | None  # None if it ran out of time
    output: str  # the end of it


class JobReport(Struct, kw_only=True, omit_defaults=True, frozen=True):
    """What a session keeps of the job that made it."""

    unsent: str = ""  # the prompt's text until it is sent, so that an early end does not lose it
    batch: str = ""  # the same for all jobs of one command
    turns: int = 0  # that the job has begun
    check: CommandResult | None = None  # after the latest of them
    outcome: str = ""  # empty until the job ends
    error: str = ""
    turn: int = 0  # the session's latest when the job ended


class Session(Record, kw_only=True):
    agent: str
    client_session_id: str = field(name="name")
    # Another if the session was made anew, or if its id was taken.
    agent_session_id: str = field(name="alias")
    state: State  # only `board.move` changes it
    created_at: float
    updated_at: float
    version: int = 1
    parent: int = 0  # a subagent's session shares its root's watchers and transcript
    title: str = ""
    title_given: bool = False  # by its user, so it finds the session and outranks the agent's
    label: str = ""  # of the request that made it
    cost: Cost | None = None
    news: tuple[str, ...] = ()  # for the agent, with its next prompt
    job: JobReport | None = None

    # Who may use it
    user: str
    token: str  # that last opened or prompted it
    cwd: str
    folders: tuple[str, ...] = ()
    sandbox: Sandbox = None

    # What revives it
    credentials: tuple[str, ...] = ()  # as its first run's; no later run may do without them
    setup: bytes = b"{}"
    setup_outdated: bool = False  # it is live with an older one
    naming: bytes = b""  # a client's `session/set_title`, which an unsaved session would lose
    choices: Choices = Choices()
    prompted: bool = False
    stored: bool = False  # the agent is known to have saved it
    truncated: bool = False  # the transcript lacks its beginning

    # While it opens
    adopting: bool = False  # started outside actp, and not yet known to exist
    replay_to: tuple[int, ...] | None = None  # the only links that get the agent's replay
    setup_requests: tuple[SetupRequest, ...] = field(default=(), name="steps")  # still to send

    # While it is live
    run: int = 0
    watchers: tuple[int, ...] = ()
    turns: tuple[Turn, ...] = field(default=(), name="open_turns")
    last_turn: Turn | None = None
    activity: str = "idle"  # ACP v2 follows turns by `state_update`
    unattended_at: float = 0.0  # since when it has worked with no watcher and no question
    cancelled_at: float = 0.0  # when its running turn was first asked to stop
    commands_sent_at: Mapping[int, float] = {}  # for each link that is to get them once more

    @property
    def working(self) -> bool:
        return bool(self.turns) or self.activity != "idle"

    @property
    def in_transition(self) -> bool:
        return self.state in IN_TRANSITION


class Request(Record, kw_only=True):
    """Sent to a run, and not yet answered."""

    run: int
    method: str
    link: int = 0  # none for our own
    client_id: bytes = b""
    session: int = 0
    params: bytes = b""  # kept where the answer needs them
    joins: bool = False  # made its link a watcher, which a failure undoes
    notes: tuple[str, ...] = ()  # what policy dropped, to tell the client afterwards
    early: tuple[bytes, ...] = ()  # updates for sessions not yet known, which wait for its answer
    folders: Mapping[str, str] = {}  # the real paths that `initialize` asked about
    answer: bytes = b""  # the agent's, while the folders that it names are looked up
    login: Login | None = None


class Question(Record, kw_only=True):
    """An agent's request to its client."""

    run: int
    agent_id: bytes
    method: str
    line: bytes
    since: float
    session: int = 0
    link: int = 0  # whom to ask, if it belongs to no session
    asked: Mapping[int, int] = {}  # each id that it was asked under, and the link
    seen: bool = False  # an attached client has had it
    alone_at: float = 0.0  # since when no attached client has


class Held(Record, kw_only=True):
    """A client's message that waits for a run, a session, or a look-up of folders."""

    waits_for: int  # for a look-up, the id of the message that needs it: maybe this one
    link: int
    line: bytes
    method: str
    client_id: bytes | None
    session: int = 0
    session_name: str = ""  # as the message spells it, also where the session is unknown


class JobOrder(Struct, kw_only=True, omit_defaults=True, frozen=True):
    """What a user has asked of a job."""

    prompt: bytes  # ACP's content blocks; dropped once they are sent
    initialize: bytes  # the parameters
    answer: str = ""  # yes or no, for every permission request
    check: str = ""
    retries: int = 0
    setup: str | None = None  # None defers to the project
    model: str = ""
    mode: str = ""
    title: str = ""
    batch: str = ""


JobStage = Literal["queued", "preparing", "opening", "ready", "prompted", "checking"]


class Job(Record, kw_only=True):
    """A job that has not ended."""

    session: int
    link: int
    order: JobOrder
    stage: JobStage = "queued"
    request: str = ""  # the id of its link's latest request
    reply: bytes = b""  # to that request
    command_tag: str = ""  # marks its latest command's processes, so that any server can end them


class Usage(Struct, kw_only=True, omit_defaults=True):
    """What a turn used, or a rise in a session's cost. It is stored with its step."""

    time: float
    user: str
    account: str  # the token whose budget it spends
    agent: str
    session: str  # as clients know it
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0  # with the cached ones
    cost: float = 0.0
    currency: str = ""


AnyRecord = Link | Run | Session | Request | Question | Held | Job


def without(ids: tuple[int, ...], id: int) -> tuple[int, ...]:
    return tuple(each for each in ids if each != id)
