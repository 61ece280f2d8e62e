"""A process beside each sandbox that lives as long as it does, and that it cannot see.

It holds the sandbox to its limits, and keeps its routes and mounts in step with the machine.
Linux only, and the standard library only.
"""

import ctypes
import os
import select
import sys
import time

from actp.system import limits, mounts
from actp.system.routes import RejectRoutes

assert sys.platform == "linux"

MOUNTS_SECONDS = 1.0  # between two looks for replaced files and new sockets
INFO_BYTES = 4096
SYS_PIDFD_OPEN = 434  # on every architecture; some builds of Python lack the call


class Watchdog:
    def __init__(self, processes: int, memory_bytes: int, read_only: list[str]) -> None:
        self.routes: RejectRoutes | None = None
        self.sockets: mounts.SocketCovers | None = None
        self._processes = processes
        self._memory_bytes = memory_bytes
        self._read_only = read_only

    def fork(self) -> int:
        """Returns the descriptor for bubblewrap's `--info-fd`. All others stay open in the fork."""
        info_read, info_write = os.pipe()
        if os.fork() == 0:
            try:
                os.dup2(info_read, 0)  # the agent's stdin and stdout must end when it does
                os.dup2(2, 1)
                os.close(info_write)
                self._guard(_read_first_pid())
            finally:
                os._exit(0)
        os.set_inheritable(info_write, True)
        return info_write

    def _guard(self, first_pid: int) -> None:
        first = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, first_pid, 0)
        try:
            self._watch(first_pid, first)
        except OSError as error:
            if not select.select([first], [], [], 0)[0]:
                limits.kill(first)
                limits.say(f"the sandbox was stopped, since it could not be watched: {error}")

    def _watch(self, first_pid: int, first: int) -> None:
        awaited = [first, self.routes.fileno()] if self.routes else [first]
        mounts_due = time.monotonic() + MOUNTS_SECONDS
        proc = ""
        while first not in (ready := select.select(awaited, [], [], limits.CHECK_SECONDS)[0]):
            if self.routes and ready:
                self.routes.update()
            if not (proc := proc or _open_proc(first_pid)):
                continue
            limits.enforce(proc, first, self._processes, self._memory_bytes)
            if time.monotonic() >= mounts_due:
                mounts_due = time.monotonic() + MOUNTS_SECONDS
                mounts.restore(self._read_only)
                if self.sockets:
                    self.sockets.update()


def _read_first_pid() -> int:
    info = b""
    while b"," not in info and b"}" not in info and (more := os.read(0, INFO_BYTES)):
        info += more
    return int(info.split(b'"child-pid":')[1].split()[0].rstrip(b","))


def _open_proc(first_pid: int) -> str:
    """A lasting name for the sandbox's own /proc, or "" while it still has the machine's."""
    try:
        descriptor = os.open(f"/proc/{first_pid}/root/proc", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return ""
    path = f"/proc/self/fd/{descriptor}"
    # Only the /proc of another pid namespace has a first process, and no entry for us.
    if os.path.exists(f"{path}/1") and not os.path.exists(f"{path}/self"):
        return path
    os.close(descriptor)
    return ""
