"""Runs actp on a simulated disk: `python slow_disk.py FOLDER ARGS`. Each run is a new boot.

SQLite writes its main file only in checkpoints, which it syncs itself, so what a power cut can take
is in the write-ahead log. FOLDER/synced is that log as it was when its last finished sync began.
A sync waits while FOLDER/hold exists, and fails if FOLDER/fail does. FOLDER/begun has a byte for
each sync.
"""

import errno
import os
import secrets
import sys
import time
from pathlib import Path

import actp.cli
from actp.system import processes

SYNC_SECONDS = 0.005  # long enough for more to arrive during each sync
disk = Path(sys.argv.pop(1))


def sync(descriptor):
    path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
    if path.name != "journal.db-wal":
        return
    content = path.read_bytes()
    with open(disk / "begun", "ab") as begun:
        begun.write(b".")
    time.sleep(SYNC_SECONDS)
    while (disk / "hold").exists():
        time.sleep(SYNC_SECONDS)
    if (disk / "fail").exists():
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    (disk / "next").write_bytes(content)
    (disk / "next").replace(disk / "synced")


(disk / "synced").write_bytes(b"")  # a node starts with a checkpoint
os.fsync = os.fdatasync = sync
processes.boot_id = secrets.token_hex
actp.cli.main()
