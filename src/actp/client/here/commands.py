"""What `actp run --here`, `diff`, `take`, `undo` and `copies` do.

Calls block, and raise ActpError.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actp.checkout.records import Outcome
from actp.client.bridge import StreamsBridge
from actp.client.here import reports
from actp.client.here.folder import SharedFolder, root_of
from actp.client.here.service import CopyService
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError
from actp.wire.jsontext import Json, text


@contextmanager
def connected(target: Target, agent: str, say: Callable[[str], None]) -> Iterator[CopyService]:
    """Starts no agent. Behind a gateway, `agent` picks the host."""
    bridge = StreamsBridge(target, agent, on_status=say)
    bridge.start()
    try:
        yield CopyService(bridge, agent, target.name)
    finally:
        bridge.close()


def send(service: CopyService, cwd: str, say: Callable[[str], None]) -> dict[str, str]:
    """Sends the folder with all its history, and fetches nothing. Returns the server's paths for
    `cwd` and for the top of the folder."""
    folder = SharedFolder(service, root_of(cwd))
    progress = reports.TransferProgress(
        f"Sending {reports.names([folder.root.name])} to {service.server}", say
    )
    outcome = folder.sync(receive=False, progress=progress)
    for words in reports.for_user(outcome):
        say(words)
    if outcome.history_wanted:
        folder.send_history(progress)
    return {str(folder.root): folder.remote, cwd: folder.enter(cwd)}


def take(
    service: CopyService, session: str, branch: str | None, say: Callable[[str], None]
) -> Outcome:
    """Into the checkout that holds the current folder."""
    found = service.ask("find", session=session)
    folder, fork = _locate(service, found)
    if not text(found, "kind"):
        raise ActpError("this session's copy has been removed, so there is nothing to take.")
    if found.get("busy") is True:
        say("The session is still at work, so this is only what it has done so far.")
    outcome = folder.take_fork(session, fork, branch) if fork else folder.take(session, branch)
    if outcome.conflicts and not fork:
        service.ask("tell", session=session, words=reports.for_agent(outcome.conflicts))
    return outcome


def undo(service: CopyService, session: str, say: Callable[[str], None]) -> Outcome:
    found = service.ask("find", session=session)
    folder, fork = _locate(service, found)
    if fork:  # it keeps its work, which must not pass for taken
        service.ask("undone", session=session)
        return folder.checkout.undo(fork, fork)
    if not text(found, "kind"):  # the copy has been removed
        return folder.checkout.undo(session)
    folder.learn_last_turn()  # it may have ended while no client was here
    for words in reports.for_user(folder.sync(send=False)):
        say(words)
    outcome = folder.checkout.undo(session)
    if not outcome.changed:
        return outcome
    try:
        service.ask("tell", session=session, words=reports.undone(outcome))
        for words in reports.for_user(folder.sync(receive=False)):
            say(words)
    except ActpError as error:
        say(f"The undo has not reached the agent yet: {error}")
    return outcome


def _locate(service: CopyService, found: Json) -> tuple[SharedFolder, str]:
    """The current folder, and the name of the session's copy unless that is the folder's own."""
    copy = text(found, "folder")
    if not copy:
        raise ActpError(
            f"this session works in a folder of {service.server} itself, and not in a copy. "
            "`actp diff` prints its changes, which `git apply` can take."
        )
    folder = SharedFolder(service, root_of(os.getcwd()))
    name = copy.replace("\\", "/").rpartition("/")[2]
    if name == folder.name and copy == folder.remote:
        return folder, ""
    if text(found, "kind") == "here":
        origin = one_line(text(found, "origin")) or "another folder"
        raise ActpError(
            f"this session works on {origin}. Run this there, with the same token. If that folder "
            "has moved, move it back, or use `actp diff`, whose output `git apply` can take."
        )
    return folder, name
