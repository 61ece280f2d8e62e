"""Save a change to a YAML file that a person also edits. The caller holds `writing.locked`."""

import contextlib
import time
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping

from actp.config import editing
from actp.config.reading import read_text
from actp.config.writing import write_private

# A file that has not changed for this long is taken to be completely written.
SETTLE_SECONDS = 1.5


def write_edited(path: str, text: str) -> None:
    """Replace the file, and keep its BOM: without it, some Windows tools misread UTF-8."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(BOM_UTF8)) == BOM_UTF8:
            text = "\ufeff" + text
    # The file is complete, so it is dated as already settled and a server reads it at once.
    write_private(path, text, modified_at=time.time() - SETTLE_SECONDS)


def append_entry(path: str, entry: Mapping[str, object], key: str) -> None:
    """Add to the list `key` in a valid file."""
    write_edited(path, editing.appended(read_text(path), [key], dict(entry)))


def remove_entries(path: str, indexes: Iterable[int], key: str) -> None:
    write_edited(path, editing.removed(read_text(path), [key], *sorted(indexes)))
