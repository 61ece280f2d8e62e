"""Follows a file that people edit, and never reports a save that is still under way.

Half of a YAML file often parses, so its text cannot show that it is complete. A change counts:

- at once, if another file was renamed over it and it is not just the start of the old text;
- otherwise, once it has not changed for SETTLE_SECONDS. actp dates its own writes so;
- only after STALL_SECONDS, if it is missing, empty, or still open for writing.
"""

import os
import time

from actp.config.home import stamp
from actp.config.reading import read_text
from actp.config.saving import SETTLE_SECONDS
from actp.system.files import FileIdentity, is_open_for_writing

STALL_SECONDS = 10.0
POLL_SECONDS = 0.05


def wait_while_saving(path: str) -> None:
    """For a start, which has no earlier text to keep. Blocks for up to STALL_SECONDS."""
    deadline = time.monotonic() + STALL_SECONDS
    while time.monotonic() < deadline:
        just_emptied = os.path.isfile(path) and not read_text(path) and _age(path) < SETTLE_SECONDS
        if not (just_emptied or is_open_for_writing(path)):
            return
        time.sleep(POLL_SECONDS)


def _age(path: str) -> float:
    """Seconds since the file was last written."""
    try:
        return time.time() - os.stat(path).st_mtime
    except OSError:
        return 0.0


class WatchedFile:
    def __init__(self, path: str) -> None:
        """Starts from the file as it is. Raises ActpError if that cannot be read."""
        self.path = path
        self._saved_stamp = stamp(path)  # that of `text`
        self.text = read_text(path)  # as last completely saved
        self.stalled = False  # whether a save has begun, and is taking unusually long
        self._identity = FileIdentity(path)
        self._identity.remember()
        self._seen_stamp: list[int] | None = None
        self._seen_at = 0.0

    def poll(self, *, wait_to_settle: bool = True) -> bool:
        """Whether it was saved again. Raises ActpError if unreadable; the next call tries again."""
        current = stamp(self.path)
        if current == self._saved_stamp:
            return False
        if current != self._seen_stamp:
            self._seen_stamp = current
            self._seen_at = time.monotonic()
        text = read_text(self.path)
        if not self._is_complete(text, wait_to_settle):
            self._identity.forget()  # whatever follows is part of this save
            return False
        if stamp(self.path) != current:
            return False
        self.text = text
        self.stalled = False
        self._saved_stamp = current
        self._identity.remember()
        return True

    def close(self) -> None:
        self._identity.forget()

    def _is_complete(self, text: str, wait_to_settle: bool) -> bool:
        if text == self.text:
            return True
        observed_seconds = time.monotonic() - self._seen_at
        if not text.strip() or is_open_for_writing(self.path):
            self.stalled = observed_seconds >= SETTLE_SECONDS
            return observed_seconds >= STALL_SECONDS
        is_cut_short = self.text.startswith(text)
        if not wait_to_settle or (self._identity.was_replaced() and not is_cut_short):
            return True
        return max(observed_seconds, _age(self.path)) >= SETTLE_SECONDS
