"""One folder of this machine, and its copy on one server. Calls block, and raise ActpError."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from actp.checkout.local import Checkout
from actp.checkout.records import Label, Outcome
from actp.checkout.repository import find_root
from actp.checkout.store import replace_file
from actp.checkout.transfer import Progress
from actp.client.here.service import CopyService, Hello
from actp.config import copies
from actp.config.home import in_home
from actp.errors import ActpError
from actp.wire.folders import is_windows
from actp.wire.jsontext import text

HISTORY_SECONDS = 2.0  # that a first prompt waits for older commits; more of them follow later
MAX_NAMED = 100  # folders that are remembered for one checkout

next_moment = itertools.count(1).__next__  # orders events across threads


class _Memory(msgspec.Struct):
    """What outlasts a client."""

    label: Label = Label()  # of the latest turn, whose edits may arrive after the client has gone
    named: dict[str, str] = {}  # each folder that a client has named, by the server's path


def _stores(hello: Hello) -> Path:
    return Path(in_home("checkouts", hello.identity))


def _recall(path: Path) -> _Memory:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Memory)
    return _Memory()


def named_before(hello: Hello) -> Iterator[tuple[str, str]]:
    """The folders that clients here have shared with this server: its path for each, and ours."""
    for path in _stores(hello).glob("*.json"):
        yield from _recall(path).named.items()


def root_of(cwd: str) -> Path:
    if not (os.path.isabs(cwd) and os.path.isdir(cwd)):
        raise ActpError(f"--here needs a folder of this machine, and {cwd!r} is not one")
    root = find_root(cwd)
    _check_links(Path(cwd), root)
    return root


def _name_of(root: Path) -> str:
    machine = copies.identity(Path(in_home("checkouts", "machine")))
    return copies.name_for(root.name, f"{machine} {root}")


def _check_links(cwd: Path, root: Path) -> None:
    """A server can put a link in any folder that it shares. None may make us share another."""
    for link in filter(Path.is_symlink, (cwd, *cwd.parents)):
        holder = link.parent.resolve()
        for folder in (holder, *holder.parents):
            was_shared = any(Path(in_home("checkouts")).glob(f"*/{_name_of(folder)}"))
            if was_shared and not root.is_relative_to(folder):
                raise ActpError(
                    f"{link} is a link out of {folder}, where an agent can make links. "
                    f"If you mean to send {root}, open it by that name."
                )


class SharedFolder:
    """`root` is from `root_of`. Nothing is sent before `sync`."""

    def __init__(self, service: CopyService, root: Path) -> None:
        hello = service.hello()
        self.root = root
        self.name = _name_of(root)
        self._separator = "\\" if is_windows(hello.area) else "/"
        self.remote = hello.area + self._separator + self.name
        pins = Path(in_home("checkouts", "pins", f"{self.name}.json"))
        self.checkout = Checkout(root, _stores(hello) / self.name, pins=pins)
        self._service = service
        self._memory = _stores(hello) / f"{self.name}.json"
        self._lock = threading.Lock()
        self._received_at = 0  # the moment at which the last sync that received began
        self.unconfirmed = False  # the server does not know that the last sync's work has arrived
        self._history: threading.Thread | None = None
        self._history_due = 0.0

    def remote_path(self, cwd: str) -> str:
        return self._separator.join([self.remote, *self._below(cwd).parts])

    def _below(self, cwd: str) -> Path:
        return Path(os.path.realpath(cwd)).relative_to(self.root)

    def enter(self, cwd: str) -> str:
        """Makes sure that a session can start there, after a `sync`. Returns the server's path."""
        if (below := self._below(cwd)).parts:
            self._service.ask("enter", name=self.name, path=below.as_posix())
            self.checkout.keep_folder(below.as_posix())
        memory = _recall(self._memory)
        memory.named[self.remote_path(cwd)] = cwd
        memory.named = dict(list(memory.named.items())[-MAX_NAMED:])
        self._remember(memory)
        return self.remote_path(cwd)

    def begin_turn(self, label: Label) -> None:
        self._remember(msgspec.structs.replace(_recall(self._memory), label=label))

    def _remember(self, memory: _Memory) -> None:
        with suppress(OSError, UnicodeError):
            replace_file(self._memory, msgspec.json.encode(memory))

    def sync(
        self,
        *,
        send: bool = True,
        receive: bool = True,
        label: Label | None = None,
        progress: Progress | None = None,
        unless_since: int | None = None,
    ) -> Outcome:
        """Does nothing if changes were fetched after the moment `unless_since`."""
        with self._lock:
            if unless_since is not None and self._received_at > unless_since:
                return Outcome()
            began = next_moment()
            label = label or _recall(self._memory).label
            sync = partial(
                self.checkout.sync, send=send, receive=receive, label=label, progress=progress
            )
            outcome = self._service.call("sync", sync, **self._params())
            if receive:
                self._received_at = began
            self.unconfirmed = any(
                (outcome.changed, outcome.conflicts, outcome.refs, outcome.fast_forwarded)
            )
            return outcome

    def confirm(self) -> None:
        """Without this, the copy counts as holding work until the next sync."""
        with suppress(ActpError):
            self._service.call("sync", self.checkout.confirm, **self._params())

    def learn_last_turn(self) -> None:
        """What waits in the copy is the work of another client's turn, if one was the last."""
        if not self._memory.exists():
            return
        turn = self._service.ask("other_turn", name=self.name)
        if session := text(turn, "session"):
            self.begin_turn(Label(session, f"turn {text(turn, 'turn')}"))

    def take(self, session: str, branch: str | None) -> Outcome:
        """Applies the work that waits in this folder's own copy."""
        take = partial(self.checkout.take, session=session, branch=branch)
        return self._service.call("sync", take, **self._params())

    def take_fork(self, session: str, fork: str, branch: str | None) -> Outcome:
        """It is recorded under the fork's name, which outlasts the session."""
        take = partial(self.checkout.take, session=fork, copy=fork, branch=branch)
        return self._service.call("sync", take, session=session)

    def _params(self) -> dict[str, str]:
        origin = f"{socket.gethostname()}:{self.root}".encode(errors="replace").decode()
        return {"name": self.name, "origin": origin}

    def send_history(self, progress: Progress | None = None) -> None:
        send = partial(self.checkout.send_history, progress=progress)
        self._service.call("sync", send, **self._params())

    def start_history(self, on_failure: Callable[[ActpError], None]) -> None:
        """Sends older commits in the background."""

        def send() -> None:
            try:
                self.send_history()
            except ActpError as error:
                on_failure(error)

        with self._lock:
            if self._history is None or not self._history.is_alive():
                self._history_due = self._history_due or time.monotonic() + HISTORY_SECONDS
                self._history = threading.Thread(target=send, daemon=True, name="actp-history")
                self._history.start()

    def await_short_history(self) -> None:
        if self._history:
            self._history.join(max(self._history_due - time.monotonic(), 0))
