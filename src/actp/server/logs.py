"""Rotates the files that take the server's stderr when the dashboard or a service starts it."""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

NAMES = ("actp.log", "service.log")
ROTATE_BYTES = 10 << 20
CHECK_SECONDS = 60.0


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
