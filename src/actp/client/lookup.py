"""Lists and finds sessions on every server that this machine knows: its own, and saved remotes.

All are asked at once, so one that is offline holds up no other. `connection` is always the keyword
arguments of `target.resolve`.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from actp.client import sessions
from actp.client.sessions import Session
from actp.client.target import Target, resolve
from actp.client.text import one_line, warn
from actp.config.home import in_home
from actp.config.remotes import SavedRemote, saved_remotes
from actp.config.writing import write_private
from actp.errors import ActpError

Connection = Mapping[str, Any]
Fetch = Callable[[Target], list[Session]]

THIS_MACHINE = "(local)"  # no remote can have this name
GATHER_SECONDS = 0.3  # answers that come this soon are handled together
PATIENCE_SECONDS = 2.0  # for the other servers, once one has given something
THOROUGH_SECONDS = 15.0  # instead, when the result of a slow server must not be missed
TELLING_CHARACTERS = 4  # of an id: once they match, slower servers are not waited for
SILENCE_SECONDS = 600  # after missing that limit, a server gets only GATHER_SECONDS for this long


class Found(NamedTuple):
    server: str
    target: Target
    session: Session


class Survey:
    """One question to several servers. Each comes as a function that gives its target."""

    def __init__(self, servers: dict[str, Callable[[], Target]]) -> None:
        self.servers = servers
        self.left_out: list[str] = []  # once `ask` has ended
        self._answers: queue.SimpleQueue[tuple[str, list[Found] | Exception]] = queue.SimpleQueue()
        self._failures: dict[str, Exception] = {}
        self._seen: set[tuple[object, ...]] = set()

    @classmethod
    def of(cls, server: str | None, connection: Connection) -> "Survey":
        """Of that server, or with None, of all. Raises ActpError if there is none."""
        if server:
            return cls({server: partial(resolve, server, **connection)})
        from actp.client.admin import Admin, NoServer

        config = connection.get("config")
        try:
            local = Admin.find(config).target
        except NoServer as error:
            if servers := _remotes(connection):
                return cls(servers)
            raise ActpError(f"{error} For another machine, use `actp sessions SERVER`.") from None
        try:
            servers = _remotes(connection)
        except ActpError as error:  # the server runs on, despite a mistake in its settings
            warn(f"saved remotes are left out: {error}")
            servers = {}
        return cls({THIS_MACHINE: lambda: local, **servers})

    def ask(
        self, fetch: Fetch, *, must_find: bool = False, thorough: bool = False
    ) -> Iterator[list[Found]]:
        """The sessions, as they arrive. Raises ActpError if no server answers.

        Once one has answered, the others have little time. With `must_find`, an empty answer
        does not count.
        """
        for name in self.servers:
            threading.Thread(target=self._ask_one, args=(name, fetch), daemon=True).start()
        began = time.monotonic()
        pending = set(self.servers)
        awaited = {name for name in pending if thorough or not _was_silent(name)}
        patience = THOROUGH_SECONDS if thorough else PATIENCE_SECONDS
        gathered: list[Found] = []
        has_result = False
        while pending:
            limit = patience if pending & awaited and not gathered else GATHER_SECONDS
            timeout = max(0, began + limit - time.monotonic()) if has_result else None
            try:
                name, answer = self._answers.get(timeout=timeout)
            except queue.Empty:
                if not gathered:
                    break
                yield gathered
                gathered = []
                continue
            pending.remove(name)
            if isinstance(answer, Exception):
                self._failures[name] = answer
            else:
                gathered += answer
                has_result |= bool(answer) or not must_find
        if gathered:
            yield gathered
        for name in pending & awaited:
            _mark_silent(name)
        self._report_missing(pending)

    def unseen(self, batch: list[Found]) -> list[Found]:
        """Leaves out the sessions that were given before. This machine's own server goes first."""
        kept = []
        for found in sorted(batch, key=lambda found: found.server != THIS_MACHINE):
            if (identity := _identity(found)) not in self._seen:
                self._seen.add(identity)
                kept.append(found)
        return kept

    def _ask_one(self, name: str, fetch: Fetch) -> None:
        try:
            target = self.servers[name]()
            if len(self.servers) > 1:
                target.never_ask()  # a password prompt would be left behind on the terminal
            target.connect_ahead()
            found = [Found(name, target, session) for session in fetch(target)]
        except Exception as error:
            self._answers.put((name, error))
            return
        with suppress(OSError):
            os.unlink(_silence_mark(name))
        self._answers.put((name, found))

    def _report_missing(self, silent: set[str]) -> None:
        self.left_out = sorted(silent | self._failures.keys())
        for name in sorted(silent):
            named = "" if name == THIS_MACHINE else f" `actp sessions {name}` waits longer."
            warn(f"{name} is left out: it has not answered in time.{named}")
        for name, error in self._failures.items():
            if len(self.servers) == 1 or not isinstance(error, ActpError):
                raise error
            warn(f"{name} is left out: {error}")
        if len(self._failures) == len(self.servers):
            raise ActpError("no server answered.")


def _silence_mark(server: str) -> str:
    return in_home("cache", "silent-" + quote(server, safe="", errors="replace"))


def _mark_silent(server: str) -> None:
    with suppress(ActpError):
        write_private(_silence_mark(server), b"")


def _was_silent(server: str) -> bool:
    try:
        return 0 <= time.time() - os.path.getmtime(_silence_mark(server)) < SILENCE_SECONDS
    except OSError:
        return False


def _identity(found: Found) -> tuple[object, ...]:
    return found.session["id"], found.session.get("createdAt")


def _remotes(connection: Connection) -> dict[str, Callable[[], Target]]:
    remotes = saved_remotes(connection.get("config"))
    reach = partial(_reach_remote, connection=connection, alone=len(remotes) == 1)
    return {name: partial(reach, remote) for name, remote in remotes.items()}


def _reach_remote(remote: SavedRemote, connection: Connection, alone: bool) -> Target:
    """A token that was not saved for this remote may be meant for another, so it is not sent."""
    if not alone and (connection.get("token_env") or connection.get("token_file")):
        raise ActpError("a token flag is for one server, so name that server.")
    if not alone and remote.token_source == "ACTP_TOKEN":
        raise ActpError("it has no saved token, so it is asked only when you name it.")
    return resolve(remote.name, **connection)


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
    name: str,
    connection: Connection,
    *,
    server: str | None = None,
    needs_link: bool = False,
    thorough: bool = False,
) -> list[Found]:
    """As `locate`, but a title gives every session that has it, less earlier runs, newest first.

    With `thorough`, a title is refused if a server that was left out might have it too.
    """
    if server is None:
        name, server = _split_server(name, connection)
    fetch = partial(sessions.named, name=name)
    matches: list[Found] = []  # two remotes may lead to one session
    survey = Survey.of(server, connection)
    for batch in survey.ask(fetch, must_find=True, thorough=thorough):
        matches += batch
        if len(name) >= TELLING_CHARACTERS and not any(_is_titled(each, name) for each in matches):
            break
    # A session that this machine's server holds is better reached by its saved remote.
    matches.sort(key=lambda each: each.server != THIS_MACHINE)
    distinct = {_identity(each): each for each in matches}.values()
    best = sessions.best_matches([each.session for each in distinct], name)
    if best and sessions.has_title(best[0], name):
        best = sessions.of_last_run(best)
    found = [each for each in distinct if each.session in best]
    if not found:
        listing = f"actp sessions {server}" if server else "actp sessions"
        advice = f"`{listing}` lists them."
        if "@" in name and not server:
            advice += " After an @, put a saved remote or a whole URL, such as https://HOST:PORT."
        raise ActpError(f"no session starts with {name!r}, or has that title. {advice}")
    if len(found) > 1 and not _is_titled(found[0], name):
        raise _ambiguous(name, found)
    if thorough and survey.left_out and _is_titled(found[0], name):
        raise ActpError(
            f"{', '.join(survey.left_out)} may have sessions with that title too. Give the ids, or "
            "the title as TITLE@SERVER."
        )
    found.sort(key=lambda each: each.session["updatedAt"], reverse=True)
    return [_with_token(each, connection) for each in found] if needs_link else found


def _is_titled(found: Found, name: str) -> bool:
    return sessions.has_title(found.session, name)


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
    advice = "Give an id." if _is_titled(found[0], name) else "Give more of the id."
    if same_id:
        advice = "Name the server too."
    return ActpError(
        one_line(f"{len(found)} sessions match {name!r}: {', '.join(places)}. {advice}")
    )


def _with_token(found: Found, connection: Connection) -> Found:
    if found.server != THIS_MACHINE:
        return found
    from actp.client.admin import Admin

    url = Admin.find(connection.get("config")).url
    return Found(url, resolve(url, **connection), found.session)
