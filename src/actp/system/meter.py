"""A token's budget and its count for the day, in a file that its key proxies share. Unix only.

The server states the budget, and the proxies count, so a budget holds while no server runs.
"""

import hashlib
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from actp.config.budgets import day_of

_STORED = struct.Struct("!3Q")
_MOST_TOKENS = 2**64 - 1


@dataclass
class Reading:
    day: int
    budget: int  # 0 for none
    spent: int


def path_of(state_dir: str, account: str) -> str:
    digest = hashlib.sha256(account.encode(errors="replace")).hexdigest()
    return os.path.join(state_dir, "meters", digest[:32])


@contextmanager
def opened(path: str) -> Iterator[Reading]:
    """Today's reading, under a lock. Changes to it are stored. Raises OSError."""
    if sys.platform == "win32":
        raise OSError("Windows has no sandbox, and so no key proxy")
    import fcntl

    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        stored = os.pread(descriptor, _STORED.size, 0).ljust(_STORED.size, b"\0")
        reading = Reading(*_STORED.unpack(stored))
        today = day_of(time.time())
        if reading.day != today:
            reading = Reading(today, reading.budget, spent=0)
        yield reading
        reading.spent = min(reading.spent, _MOST_TOKENS)
        if (changed := _STORED.pack(*astuple(reading))) != stored:
            os.pwrite(descriptor, changed, 0)
    finally:
        os.close(descriptor)
