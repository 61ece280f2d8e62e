"""Finds the commands that an agent's turns have left running, such as a dev server."""

import os
import sys
import time
from contextlib import suppress

import psutil

CLOCK_SLACK_SECONDS = 0.02  # the system counts a process's start in hundredths
SHOWN_CHARACTERS = 60


def commands_left_running(keeper_pid: int, since: float) -> list[str]:
    """The commands under a keeper that began after `since`, outermost first. Blocks.

    The agent's own helpers and its MCP servers do not count: they come back with it.
    """
    if not keeper_pid:
        return []
    try:
        descendants = psutil.Process(keeper_pid).children(recursive=True)
    except psutil.Error:
        return []
    found = []
    for process in descendants:
        with suppress(psutil.Error, OSError):
            alive = process.status() != psutil.STATUS_ZOMBIE
            if alive and started_after(process, since) and not _serves_over_stdio(process):
                found.append(" ".join(process.cmdline())[:SHOWN_CHARACTERS])
    return found


def started_after(process: psutil.Process, moment: float) -> bool:
    started = process.create_time()
    if sys.platform == "linux":  # where psutil adds a boot time that is cut to whole seconds
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
        started = time.time() - age
    return started >= moment - CLOCK_SLACK_SECONDS


def _serves_over_stdio(process: psutil.Process) -> bool:
    """Whether both its stdin and its stdout lead to another process. Only Linux tells."""
    if sys.platform != "linux":
        return False
    ends = (os.readlink(f"/proc/{process.pid}/fd/{number}") for number in (0, 1))
    try:
        return all(end.startswith(("pipe:", "socket:")) for end in ends)
    except OSError:
        return False
