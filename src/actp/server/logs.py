"""Keeps the server's own log short: limits repeated warnings, and rotates the files that take its
stderr when the dashboard or a service starts it."""

import asyncio
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from actp.allowance import Allowance

NAMES = ("actp.log", "service.log")
ROTATE_BYTES = 10 << 20
CHECK_SECONDS = 60.0
REPEATS_A_MINUTE = 20  # of one warning or error about one link or agent


class RepeatLimit(logging.Filter):
    """A message's subject, if it has one, is its first argument."""

    def __init__(self) -> None:
        super().__init__()
        self._repeats: Allowance[tuple[str, int, str]] = Allowance(REPEATS_A_MINUTE, 60)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        first = record.args[0] if isinstance(record.args, tuple) and record.args else ""
        subject = first if isinstance(first, str) else ""
        count = self._repeats.count((record.pathname, record.lineno, subject), record.created)
        if count == REPEATS_A_MINUTE:
            record.msg = f"{record.msg} (more like this are left out for up to a minute)"
        return count <= REPEATS_A_MINUTE


async def rotate_periodically(log_dir: str) -> None:
    while True:
        for name in NAMES:
            await asyncio.to_thread(_rotate, Path(log_dir, name))
        await asyncio.sleep(CHECK_SECONDS)


def _rotate(log: Path) -> None:
    """Copy and truncate, since whoever started the server holds the file open."""
    with suppress(OSError):
        if log.stat().st_size > ROTATE_BYTES:
            with suppress(OSError):  # on a full disk, cutting it short matters more
                shutil.copy(log, f"{log}.1")
            os.truncate(log, 0)
