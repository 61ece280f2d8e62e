"""One session's files: when they travel, and who is told what came of it. Calls block."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from actp.checkout.records import Label
from actp.checkout.selection import IGNORED
from actp.client.here import reports
from actp.client.here.folder import SharedFolder
from actp.client.here.service import CopyService
from actp.client.here.signals import Signals
from actp.errors import ActpError, StreamReset


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, ActpError) else f"actp failed: {error!r}"


class SessionFiles:
    """`log` gets words for the user at once. `show` gets the session's id too, and only once an
    editor has a place for them."""

    def __init__(
        self,
        id: str,
        service: CopyService,
        log: Callable[[str], None],
        show: Callable[[str, str], None],
    ) -> None:
        self.id = id  # empty until the agent has made the session
        self.folders: list[SharedFolder] = []
        self.label: Label | None = None  # of the last turn that was seen to begin
        self.loading = False
        self.has_missing_edits = False  # some of that turn's edits conflict, are refused, or wait
        self.signals = Signals()
        self._service = service
        self._log = log
        self._show = show
        self._unshown: list[str] | None = []
        self._for_agent: list[str] = []
        self._last_failure = ""
        self._last_waiting: dict[SharedFolder, str] = {}
        self._lock = threading.Lock()

    def open(self, folders: list[SharedFolder]) -> None:
        """Raises ActpError."""
        self.folders = list(dict.fromkeys(folders))
        self.loading = True
        for folder in self.folders:
            folder.learn_last_turn()
            self._sync(folder)

    def before_prompt(self) -> None:
        """Raises ActpError."""
        self.start_showing()
        for folder in self.folders:
            self._sync(folder, receive=False)
            folder.await_short_history()
        self._tell_agent()
        self.begin_turn()

    def begin_turn(self) -> None:
        self.label = Label(self.id, secrets.token_hex(4))
        self.has_missing_edits = False
        for folder in self.folders:
            folder.begin_turn(self.label)

    def before_answer(self) -> None:
        self._try("Your latest edits did not reach the agent", receive=False)

    def after_edits(self, label: Label | None, moment: int) -> str:
        """Fetches the agent's edits. Returns why that failed, or ""."""
        return self._try(
            "The agent's edits have not arrived", send=False, label=label, unless_since=moment
        )

    def start_showing(self) -> None:
        with self._lock:
            unshown = self._unshown or []
            self._unshown = None
        for words in unshown:
            self._show(self.id, words)

    def _try(self, failure: str, **how: Any) -> str:
        """The conversation goes on whatever happens. Returns what the user is told of a failure."""
        try:
            for folder in self.folders:
                self._sync(folder, **how)
            self._tell_agent()
            words = ""
        except Exception as error:
            words = f"{failure}: {describe(error)}"
            if words != self._last_failure:
                self._say(words)
        self._last_failure = words
        return words

    def _sync(self, folder: SharedFolder, **how: Any) -> None:
        what = f"Sending {reports.names([folder.root.name])} to {self._service.server}"
        outcome = folder.sync(progress=reports.TransferProgress(what, self._report_progress), **how)
        self.has_missing_edits |= bool(outcome.conflicts) or outcome.held
        self.has_missing_edits |= any(why != IGNORED for why in outcome.refused.values())
        if outcome.waiting == self._last_waiting.get(folder):
            outcome.waiting = ""
        elif outcome.waiting or outcome.changed:
            self._last_waiting[folder] = outcome.waiting
        for words in reports.for_user(outcome):
            self._say(words)
        if outcome.conflicts:
            self._for_agent.append(reports.for_agent(outcome.conflicts))
        if outcome.history_wanted:
            folder.start_history(self._history_failed)

    def _tell_agent(self) -> None:
        with self._lock:
            news = self._for_agent
            self._for_agent = []
        for words in news:
            with suppress(StreamReset):  # the session is gone
                self._service.ask("tell", session=self.id, words=words)

    def _history_failed(self, error: ActpError) -> None:
        if not (isinstance(error, StreamReset) and error.code == "link_ended"):
            self._say(f"The copy lacks your older commits: {error}")

    def _report_progress(self, words: str) -> None:
        self._log(words)
        if self._unshown is None:
            self._show(self.id, words)

    def _say(self, words: str) -> None:
        self._log(words)
        with self._lock:
            if self._unshown is not None:
                self._unshown.append(words)
                return
        self._show(self.id, words)
