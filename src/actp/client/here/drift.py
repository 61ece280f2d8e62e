"""With `--map`, warns once if the two checkouts differ. Nothing about ours is sent."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from actp.client.bridge import Bridge
from actp.client.here.service import CopyService
from actp.client.paths import Paths
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import dig, text


class MappedBridge(Bridge):
    """Compares them beside each prompt, which does not wait for that."""

    def __init__(
        self,
        target: Target,
        agent: str,
        deliver: Callable[[bytes], None],
        *,
        paths: Paths,
        **options: Any,
    ) -> None:
        super().__init__(target, agent, deliver, paths=paths, **options)
        self._paths = paths
        self._service = CopyService(self, agent, target.name)
        self._offered: object = None  # the client's `initialize`
        self._comparing = threading.Lock()  # stays taken once there is no more to say

    def send(self, data: bytes) -> None:
        super().send(data)
        if b"initialize" not in data and b"prompt" not in data:
            return
        for message in filter(None, map(rpc.parse, lines.split(data))):
            if message.method == "initialize":
                self._offered = message.params
            elif message.method == "session/prompt" and self._comparing.acquire(blocking=False):
                session = text(message.params, "sessionId")
                threading.Thread(target=self._compare, args=(session,), daemon=True).start()

    def _compare(self, session: str) -> None:
        with suppress(ActpError, OSError):  # such as an older server, or no Git
            theirs = self._service.ask("fingerprint", session=session)
            folder = self._paths.client_path(text(theirs, "folder"))
            if folder and _is_checkout(folder) and tree_of(folder) != text(theirs, "tree"):
                self._warn(session, folder)
            else:
                self._comparing.release()

    def _warn(self, session: str, folder: str) -> None:
        words = one_line(
            f"`{folder}` differs from the checkout on {self._service.server}, which is the one "
            "that the agent reads and edits. To have it work on yours, use `--here` in place of "
            "`--map`."
        )
        if dig(self._offered, "clientCapabilities", "_meta", acp.WANTS_MARKS) is True:  # a terminal
            self._emit((b"", [words]))
        else:
            notice = acp.notice(session, words, understood=acp.shows_notices(self._offered))
            self._emit((notice + b"\n", [words]))


def _is_checkout(folder: str) -> bool:
    leaves_the_map = ".." in folder.replace("\\", "/").split("/")
    return not leaves_the_map and os.path.exists(os.path.join(folder, ".git"))


def tree_of(folder: str) -> str:
    """The Git tree id of the tracked and unignored files. Writes nothing in the repository."""
    import shutil
    import tempfile
    from pathlib import Path

    from actp.checkout.git import Git

    git = Git(Path(folder))
    with tempfile.TemporaryDirectory(prefix="actp-") as scratch:
        index = git.text("rev-parse", "--path-format=absolute", "--git-path", "index")
        with suppress(FileNotFoundError):
            shutil.copy2(index, scratch)
        changed = git.run("ls-files", "-z", "--modified", "--others", "--exclude-standard")
        private = git.using(GIT_INDEX_FILE=Path(scratch, "index"), GIT_OBJECT_DIRECTORY=scratch)
        options = ("--add", "--remove", "--replace", "--info-only", "--no-split-index")
        private.run("update-index", *options, "-z", "--stdin", feed=changed)
        return private.text("write-tree", "--missing-ok")
