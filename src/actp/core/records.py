"""What the switchboard remembers, and the commands that it gives.

Records are the journal's format: add fields with defaults, and never rename or reuse one. All share
one series of ids, which are also the JSON-RPC ids that agents and clients see. 0 means none.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from msgspec import Struct, field

Sandbox = tuple[str, ...] | None  # the folders that a run is confined to; None for no sandbox


class Record(Struct, tag=True, kw_only=True, omit_defaults=True, eq=False):
    id: int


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
    exposed: bool = True  # its latest traffic may not have reached the disk yet
    ended: str = ""  # why, for a client that tries to resume
    home: int = 0
    sessions: list[int] = []
    initialize: bytes = b""  # the parameters, for the next run
    version: int = 1
    marks: bool = False  # wants `_actp/turn`
    notices: bool = False  # understands `notice` updates
    offers: tuple[str, ...] = ()  # the names of the credentials that its client has for the agent

    @property
    def label(self) -> str:
        return self.secret[:8]


class Run(Record, kw_only=True):
    name: str  # names its keeper's socket, and tags its processes
    agent: str
    token: str
    user: str
    since: float
    needed_at: float  # when it last had work or an attached link
    sandbox: Sandbox = None
    credentials: tuple[str, ...] = ()  # the names of those that it gets from a client
    link: int = 0  # that it was started for; none for a spare
    state: Literal["starting", "live", "stopping"] = "starting"
    keeper_pid: int = 0  # shown and reaped, never signalled
    ready: bool = True  # false while our own `initialize` is open
    abilities: list[str] = []  # of load, resume, close and delete
    sessions: dict[str, int] = {}  # by the agent's name for each
    stop_reason: str = ""


class Choices(Struct, omit_defaults=True):
    offered: bytes = b"{}"  # `modes`, `models` and `configOptions`, as a client should see them now
    mode: str = ""
    model: str = ""
    options: dict[str, bytes] = {}  # the parameters of each `session/set_config_option`


class Session(Record, kw_only=True):
    agent: str
    name: str  # its id, to clients
    alias: str  # its id, to the agent: another if it was made anew, or its id was taken
    user: str
    token: str
    cwd: str
    folders: list[str] = []
    sandbox: Sandbox = None
    credentials: tuple[str, ...] = ()  # as its first run's; no later run may do without them
    created_at: float
    updated_at: float
    version: int = 1
    parent: int = 0  # a subagent's session shares its root's watchers and transcript
    title: str = ""
    label: str = ""  # of the request that made it
    setup: bytes = b"{}"
    choices: Choices = field(default_factory=Choices)
    run: int = 0
    watchers: list[int] = []
    turns: list[int] = []  # open prompts
    activity: str = "idle"  # ACP v2 follows turns by `state_update`
    prompted: bool = False
    stored: bool = False  # the agent is known to have saved it
    adopting: bool = False  # started outside actp, and not yet known to exist
    opening: bool = False  # being loaded, set up or closed; clients' messages wait
    replay_to: list[int] | None = None  # the only links that get the agent's replay
    steps: list[tuple[str, bytes]] = []  # requests still to make before it is open
    truncated: bool = False  # the transcript lacks its beginning
    removed: bool = False  # kept so that its id stays owned
    unattended_at: float = 0.0
    cancelled_at: float = 0.0

    @property
    def working(self) -> bool:
        return bool(self.turns) or self.activity != "idle"


class Request(Record, kw_only=True):
    """Sent to a run, and not yet answered."""

    run: int
    method: str
    link: int = 0  # none for our own
    client_id: bytes = b""
    session: int = 0
    params: bytes = b""  # kept where the answer needs them
    joins: bool = False  # made its link a watcher, which a failure undoes
    notes: list[str] = []  # what policy dropped, to tell the client afterwards
    early: list[bytes] = []  # updates for the session that it makes, from before its answer


class Question(Record, kw_only=True):
    """An agent's request to its client."""

    run: int
    agent_id: bytes
    method: str
    line: bytes
    since: float
    session: int = 0
    link: int = 0  # whom to ask, if it belongs to no session
    asked: dict[int, int] = {}  # each id that it was asked under, and the link
    seen: bool = False  # an attached client has had it
    alone_at: float = 0.0  # since when no attached client has


class Held(Record, kw_only=True):
    """A client's message that waits for a run or a session."""

    waits_for: int
    link: int
    line: bytes
    method: str
    client_id: bytes | None
    session: int = 0


AnyRecord = Link | Run | Session | Request | Question | Held


# What a step adds to the journal


class Output(Struct, tag=0, array_like=True, gc=False):
    channels: tuple[int, ...]
    lines: list[bytes]
    transcript: int = 0  # the session whose transcript also gets them
    mark: bool = False

    def goes_with(self, other: "Output") -> bool:
        same_place = self.transcript == other.transcript and self.channels == other.channels
        return same_place and self.mark == other.mark


class Replay(Struct, tag=1, array_like=True):
    session: int
    link: int
    marks: bool
    count: int = 0  # its lines and bytes, once the journal has queued it
    size: int = 0

    @property
    def channels(self) -> tuple[int, ...]:
        return (self.link,)


class Erase(Struct, tag=2, array_like=True):
    session: int
    channels: ClassVar[tuple[int, ...]] = ()


# Commands, carried out after their step's commit


@dataclass(slots=True)
class StartRun:
    run: Run


@dataclass(slots=True)
class StopRun:
    run: Run


@dataclass(slots=True)
class CloseLink:
    link: Link
    code: str
    message: str


Command = StartRun | StopRun | CloseLink
