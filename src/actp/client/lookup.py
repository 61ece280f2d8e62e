"""Lists and finds sessions on every server that this machine knows: its own, and saved remotes.

All are asked at once, so one that is offline holds up no other. `connection` is always the keyword
arguments of `target.resolve`.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from actp.client import sessions
from actp.client.sessions import Session
from actp.client.target import Target, resolve
from actp.client.text import one_line
from actp.config.remotes import SavedRemote, saved_remotes
from actp.errors import ActpError

Connection = Mapping[str, Any]
Fetch = Callable[[Target], list[Session]]

THIS_MACHINE = "(local)"  # no remote can have this name
GATHER_SECONDS = 0.3  # answers that come this soon are handled together
PATIENCE_SECONDS = 2.0  # for the other servers, once one has given something


class Found(NamedTuple):
    server: str
    target: Target
    session: Session


@dataclass
class Survey:
    """One question to several servers. A session that two names lead to is given once."""

    servers: dict[str, Callable[[], Target | None]]  # a function gives None if there is no server
    answered: list[str] = field(default_factory=list)
    failures: dict[str, Exception] = field(default_factory=dict)
    _seen: set[tuple[object, ...]] = field(default_factory=set)

    @classmethod
    def of(cls, server: str | None, connection: Connection) -> "Survey":
        """Of that server, or with None, of all."""
        if server:
            return cls({server: partial(resolve, server, **connection)})
        remotes = saved_remotes(connection.get("config"))
        reach = partial(_reach_remote, connection=connection, alone=len(remotes) == 1)
        servers = {name: partial(reach, remote) for name, remote in remotes.items()}
        return cls({THIS_MACHINE: partial(_reach_this_machine, connection), **servers})

    def ask(self, fetch: Fetch) -> Iterator[list[Found]]:
        """The sessions, as they arrive. Raises ActpError if no server answers."""
        answers: queue.SimpleQueue[tuple[str, list[Found] | Exception | None]] = queue.SimpleQueue()

        def ask_one(name: str) -> None:
            try:
                answers.put((name, self._fetch_from(name, fetch)))
            except Exception as error:
                answers.put((name, error))

        for name in self.servers:
            threading.Thread(target=ask_one, args=(name,), daemon=True).start()
        began = time.monotonic()
        pending = set(self.servers)
        gathered: list[Found] = []
        has_any = False
        while pending:
            limit = GATHER_SECONDS if gathered else PATIENCE_SECONDS
            timeout = max(0, began + limit - time.monotonic()) if has_any else None
            try:
                name, answer = answers.get(timeout=timeout)
            except queue.Empty:
                if not gathered:
                    break
                yield gathered
                gathered = []
                continue
            pending.remove(name)
            if isinstance(answer, Exception):
                self.failures[name] = answer
            elif answer is not None:
                self.answered.append(name)
                gathered += answer
                has_any |= bool(answer)
        if gathered:
            yield gathered
        self._report_missing(pending)

    def unseen(self, batch: list[Found]) -> list[Found]:
        """Leaves out the sessions that were given before. This machine's own server goes first."""
        kept = []
        for found in sorted(batch, key=lambda found: found.server != THIS_MACHINE):
            if (identity := _identity(found)) not in self._seen:
                self._seen.add(identity)
                kept.append(found)
        return kept

    def _fetch_from(self, name: str, fetch: Fetch) -> list[Found] | None:
        target = self.servers[name]()
        if target is None:
            return None
        target.connect_ahead()
        return [Found(name, target, session) for session in fetch(target)]

    def _report_missing(self, silent: set[str]) -> None:
        if not self.answered and len(self.failures) == 1:
            raise next(iter(self.failures.values()))
        for name in sorted(silent):
            named = "" if name == THIS_MACHINE else f" `actp sessions {name}` waits longer."
            _warn(f"{name} is left out: it has not answered in time.{named}")
        for name, error in self.failures.items():
            if not isinstance(error, ActpError):
                raise error
            _warn(f"{name} is left out: {error}")
        if self.failures and not self.answered:
            raise ActpError("no server answered.")
        if not self.answered:
            raise ActpError(
                "no server runs on this machine, and no remote is saved. Start one with "
                "`actp serve`, or name one, as in `actp sessions SERVER`."
            )


def _warn(text: str) -> None:
    print(one_line(f"actp: {text}"), file=sys.stderr)


def _identity(found: Found) -> tuple[object, ...]:
    return found.session["id"], found.session.get("createdAt")


def _reach_this_machine(connection: Connection) -> Target | None:
    from actp.client.admin import Admin, NoServer

    try:
        return Admin.find(connection.get("config")).target
    except NoServer:
        return None


def _reach_remote(remote: SavedRemote, connection: Connection, alone: bool) -> Target | None:
    """A token that was not saved for this remote may be meant for another, so it is not sent."""
    if not alone and (connection.get("token_env") or connection.get("token_file")):
        raise ActpError("a token flag is for one server, so name that server.")
    if not alone and remote.token_source == "ACTP_TOKEN":
        raise ActpError("it has no saved token, so it is asked only when you name it.")
    target = resolve(remote.name, **connection)
    if not alone:
        target.never_ask()  # several would ask at once, and the others would wait for that
    return target


def locate(
    name: str, connection: Connection, *, server: str | None = None, needs_link: bool = False
) -> Found:
    """The one session that `name` means. Raises ActpError.

    `name` is an id, the start of one, or a title that was given; `@SERVER` may follow it.
    With `needs_link`, the target has a token, which the admin API of this machine's server lacks.
    """
    found = locate_all(name, connection, server=server, needs_link=needs_link)
    if len(found) > 1:
        raise _ambiguous(name, found)
    return found[0]


def locate_all(
    name: str, connection: Connection, *, server: str | None = None, needs_link: bool = False
) -> list[Found]:
    """As `locate`, but a title gives every session that has it, newest first."""
    if server is None:
        name, server = _split_server(name, connection)
    survey = Survey.of(server, connection)
    copies = [each for batch in survey.ask(partial(sessions.named, name=name)) for each in batch]
    # A session that this machine's server holds is better reached by its saved remote.
    copies.sort(key=lambda each: each.server != THIS_MACHINE)
    distinct = {_identity(each): each for each in copies}.values()
    best = sessions.best_matches([each.session for each in distinct], name)
    found = [each for each in distinct if each.session in best]
    if not found:
        listing = f"actp sessions {server}" if server else "actp sessions"
        raise ActpError(
            f"no session starts with {name!r}, or has that title. `{listing}` lists them."
        )
    if len(found) > 1 and not sessions.has_title(found[0].session, name):
        raise _ambiguous(name, found)
    found.sort(key=lambda each: each.session["updatedAt"], reverse=True)
    return [_with_token(each, connection) for each in found] if needs_link else found


def _split_server(name: str, connection: Connection) -> tuple[str, str | None]:
    """A title may hold an @ too."""
    before, _, server = name.partition("@")
    if "://" in server:
        return before, server
    before, _, server = name.rpartition("@")
    if before and server in saved_remotes(connection.get("config")):
        return before, server
    return name, None


def _ambiguous(name: str, found: list[Found]) -> ActpError:
    places = [
        f"{each.session['id']} ({each.session['agent']} on {each.server})"
        for each in found[: sessions.NAMED_MATCHES]
    ]
    same_id = len({each.session["id"] for each in found}) == 1
    advice = "Name the server too." if same_id else "Give more of the id."
    return ActpError(
        one_line(f"{len(found)} sessions match {name!r}: {', '.join(places)}. {advice}")
    )


def _with_token(found: Found, connection: Connection) -> Found:
    if found.server != THIS_MACHINE:
        return found
    from actp.client.admin import Admin

    url = Admin.find(connection.get("config")).url
    return Found(url, resolve(url, **connection), found.session)
