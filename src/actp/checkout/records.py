"""What is stored, sent and reported. Paths are relative to the folder, with forward slashes."""

from typing import Annotated

from msgspec import Meta, Struct

FORMAT = 1  # of a store, and of the messages
MOST_HEADS = 20  # in one reply; the rest follow in the next
MOST_PARTS = 4  # packs that are made at once, and that may follow the first in one upload
MOST_CONFLICTS = 1000
MOST_TURNS = 100  # that are counted together
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
FILE = "100644"
EXECUTABLE = "100755"
LINK = "120000"
SUBMODULE = "160000"
TREE = "40000"

Oid = Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")]
Name = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,40}\Z")]
Size = Annotated[int, Meta(ge=0)]


class Limits(Struct, frozen=True):
    file_bytes: int = 100 << 20
    folder_bytes: int = 2 << 30
    files: int = 200_000
    history_bytes: int = 512 << 20  # older commits than fit in this stay behind
    copy_bytes: int | None = None  # a copy's disk space, past which it takes no large transfer


class Entry(Struct, frozen=True, array_like=True):
    mode: str
    oid: Oid


class Change(Struct, frozen=True, array_like=True):
    path: str
    old: Entry | None
    new: Entry | None


class FileStat(Struct, frozen=True):
    path: str
    added: int | None  # lines; None for a binary file
    removed: int | None


class ListedCopy(Struct, rename="camel"):
    name: str
    origin: str
    size: int
    has_work: bool
    used_at: float


class Conflict(Struct, frozen=True):
    """The user's file stays. In the copy, `git show OID` prints the agent's side."""

    path: str
    agent: Entry | None  # None if the agent deleted the file
    saved: str = ""  # a file on the client that holds the agent's side


class Head(Struct, frozen=True):
    commit: Oid | None = None
    branch: str = ""  # empty if detached


class Author(Struct, frozen=True):
    name: str
    email: str


class Position(Struct, frozen=True):
    """What a repository has checked out."""

    head: Head
    staged: Oid
    rebasing: bool = False
    author: Author | None = None  # of the commits that are made there


def place_of(position: Position | None) -> str:
    """The branch, or what stands in for one. Work done in one place is not applied in another."""
    if not position:
        return ""
    return "a rebase" if position.rebasing else position.head.branch or "a detached HEAD"


class Label(Struct, frozen=True):
    """Changes that arrive under one label, one after another, are undone together."""

    session: str = ""
    turn: str = ""


class Applied(Struct):
    label: Label
    changes: list[Change]
    name: str


class Outcome(Struct):
    """Names and reasons may come from the server: show them as text."""

    changed: list[str] = []  # in the user's folder
    conflicts: list[Conflict] = []
    refused: dict[str, str] = {}  # changes that stay in the copy, with why; each is told once
    left_out: dict[str, str] = {}  # what is absent from the other side, with why; each is told once
    waiting: str = ""  # why the agent's work was not applied
    incomplete: bool = False  # the copy has files that it cannot send
    held: bool = False  # the latest work is among what waits
    fast_forwarded: str = ""  # the commit that the user's branch was moved to
    refs: list[str] = []  # where commits wait instead
    history_wanted: bool = False
    turns: int = 0  # for an undo: how many turns may have made the edits
    redone: bool = False  # what was undone was an undo


class Ack(Struct, frozen=True):
    """The client has merged this reply. `base` is its tree, less the changes that were refused."""

    reply: Name
    base: Oid | None = None
    tree: Oid | None = None
    commits: bool = True  # false if some could not be stored
    forwarded: bool = False  # the user's branch has moved to the reply's head
    kept: bool = False  # the client has the whole tree, though the copy's base stays


class Holdings(Struct, frozen=True):
    """What a copy's store is known to hold."""

    tree: str | None = None
    staged: str | None = None
    commits: tuple[str, ...] = ()


class Upload(Struct, tag=True):
    """Offers a large pack. The answer is an `Offset`, and the rest of the pack follows that."""

    name: Name
    size: Size
    shallow: list[Oid] | None = None
    parts: Annotated[list[Size], Meta(max_length=MOST_PARTS)] = []  # of packs after the first


class Offset(Struct, tag=True):
    offset: Size


class Request(Struct, tag=True):
    format: int
    copy: Name  # the copy that the client has sent to before, if any
    client: Name
    serial: int
    ack: Ack | None
    tree: Oid | None  # None if nothing is sent
    position: Position | None  # None for a folder that is no repository
    shallow: list[Oid]
    receive: bool
    take: bool
    trees: list[Oid]  # some that the client holds
    commits: list[Oid]
    size: Size = 0  # of the pack that follows
    holds: Holdings = Holdings()  # what later packs may build on


class Reply(Struct, tag=True):
    copy: Name
    name: Name = ""
    base: Oid | None = None
    tree: Oid | None = None
    head: Head | None = None  # what the copy has checked out
    heads: list[Head] = []  # commits that the client has not had
    conflicts: list[Conflict] = []
    left_out: dict[str, str] = {}
    waiting: list[str] = []  # other places that have work
    size: Size = 0
    turns: list[str] = []  # that have run in the copy since its files were last merged


class Unknown(Struct, tag=True):
    """The server lacks what the client built on, so the client must send everything."""


class Failure(Struct, tag=True):
    message: str


class Taken(Struct, frozen=True):
    """How much of a fork's work a folder has."""

    tree: str  # as last merged
    retry_from: str  # the base for taking that same tree again; older, if it had conflicts


class Peer(Struct):
    """What a client knows of one copy."""

    copy: str = ""
    holds: Holdings = Holdings()
    upload: Upload | None = None  # begun, and not yet confirmed
    will_hold: Holdings = Holdings()  # after that upload
    position: Position | None = None  # as last sent, or fast-forwarded
    ack: Ack | None = None
    lacks_history: bool = False
    whole_history: str | None = None
    told_left_out: dict[str, str] = {}
    told_refused: dict[str, str] = {}
    refused_versions: dict[str, str] = {}  # a further edit is told again
    taken: Taken | None = None
    taken_before: Taken | None = None  # what `undo` goes back to
    undone: bool = False  # the two have changed places
    turns: dict[str, list[str]] = {}  # by a label's turn: all whose edits came under that label

    def set_undone(self, undone: bool) -> None:
        if undone != self.undone:
            self.taken, self.taken_before = self.taken_before, self.taken
            self.undone = undone


class Parked(Struct):
    """The agent's work on a branch that the user has left."""

    base: str
    tree: str


class State(Struct):
    format: int = FORMAT
    name: str = ""
    tree: str | None = None  # the last snapshot
    touched: list[str] = []  # the next snapshot looks at these, whatever Git's scan finds
    conflicts: list[Conflict] = []  # not yet reported
    serial: int = 0
    entered: list[str] = []  # the last subfolders in which sessions have started
    pruned_bytes: int = 0  # of the objects, after the last pruning
    unmeasured_calls: int = 0
    # On a client.
    index_stamp: list[int] = []
    lagging: list[str] = []  # paths for which the snapshot is ahead of our index
    staged: str | None = None
    frozen: dict[str, str] = {}  # paths whose files are neither read nor written, with why
    commits: list[str] = []  # the newest of the user's that the store holds
    history_cut: bool = False  # the repository has older ones
    whole_history: str | None = None  # a commit of which the store holds every ancestor
    modes: dict[str, Entry] = {}  # arrived with modes that the file system cannot hold
    trees: list[str] = []  # the last that were exchanged
    peers: dict[str, Peer] = {}
    # In a copy.
    client: str = ""
    base: str | None = None  # the newest tree that both sides have merged
    position: Position | None = None
    reply: Reply | None = None  # not yet acknowledged
    heads: list[Head] = []  # commits that left the copy's branch before the client had them
    shown: Position | None = None  # what the copy's .git was last set to
    kept: str | None = None  # a tree that a client has put on a branch, or taken from a fork
    returned: list[str] = []
    offered: Head | None = None  # what the copy had checked out when a client last fetched
    recent: list[str] = []  # objects that the last requests and replies have named
    uploaded: bool = False  # since the last request, which alone says what an upload is for
    imported: list[str] = []  # packs of the copy's .git
    planned: str | None = None  # the tree of a fork whose files are not yet written
    parked: dict[str, Parked] = {}
    turns: list[str] = []  # that have run since a client last merged the files
