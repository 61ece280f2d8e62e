"""Holds a sandbox to its limits, from outside it. Linux only, and the standard library only.

Only a control group could make the kernel bound the memory of several processes, and an ordinary
user may have none. So a process beside the sandbox measures it, and lives as long as it does.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` without its enums
import ctypes
import os
import select
import sys

assert sys.platform == "linux"

CHECK_SECONDS = 0.2
INFO_BYTES = 4096
SYS_PIDFD_OPEN = 434  # on every architecture; some builds of Python lack these two calls
SYS_PIDFD_SEND_SIGNAL = 424
FIRST_TO_BE_KILLED = b"1000"
_RESIDENT = (b"RssAnon", b"RssShmem", b"VmSwap")  # quick, but counts shared pages in each process
_PROPORTIONAL = (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")


def fork_watchdog(processes: int, memory_bytes: int) -> int:
    """Starts the watchdog, and returns the descriptor for bubblewrap's `--info-fd`."""
    info_read, info_write = os.pipe()
    if os.fork() == 0:
        try:
            os.dup2(info_read, 0)  # the agent's stdin and stdout must end when it does
            os.dup2(2, 1)
            os.closerange(3, info_write + 1)
            _watch(_read_first_pid(), processes, memory_bytes)
        finally:
            os._exit(0)
    os.set_inheritable(info_write, True)
    return info_write


def restrict(processes: int) -> None:
    """Sets what the kernel enforces. Call it in the new user namespace, which it counts apart."""
    import resource

    # Unless the machine forbids it, the kernel takes a sandbox first when memory runs out.
    if os.access("/proc/self/oom_score_adj", os.W_OK):
        with open("/proc/self/oom_score_adj", "wb") as file:
            file.write(FIRST_TO_BE_KILLED)
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if processes and counts_each_namespace() and not 0 <= hard < processes:
        resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))


def counts_each_namespace() -> bool:
    """Before Linux 5.14, the limit on processes counted all of the user's."""
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 14)


def _read_first_pid() -> int:
    info = b""
    while b"," not in info and b"}" not in info and (more := os.read(0, INFO_BYTES)):
        info += more
    return int(info.split(b'"child-pid":')[1].split()[0].rstrip(b","))


def _watch(first_pid: int, processes: int, memory_bytes: int) -> None:
    first = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, first_pid, 0)
    proc = ""
    while not select.select([first], [], [], CHECK_SECONDS)[0]:
        if not (proc := proc or _open_proc(first_pid)):
            continue
        paths = [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit()]
        statuses = {path: _figures(f"{path}/status") for path in paths}
        if 0 < processes < sum(status.get(b"Threads", 0) for status in statuses.values()):
            _kill(first)
            _say(f"the sandbox was stopped: it had over {processes} processes (sandbox_processes)")
        elif memory_bytes:
            _limit_memory(statuses, memory_bytes)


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


def _limit_memory(statuses: dict[str, dict[bytes, int]], limit: int) -> None:
    """Kills the largest processes until the rest fit."""
    sizes = {path: _bytes(status, _RESIDENT) for path, status in statuses.items()}
    if sum(sizes.values()) <= limit:
        return
    for path, size in sizes.items():
        sizes[path] = _bytes(_figures(f"{path}/smaps_rollup"), _PROPORTIONAL) or size
    while sum(sizes.values()) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        del sizes[largest]
        _say(f"a process was killed: the sandbox used over {limit >> 20} MB (sandbox_memory)")
        try:
            descriptor = os.open(largest, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            continue
        _kill(descriptor)
        os.close(descriptor)


def _figures(path: str) -> dict[bytes, int]:
    """The numbers in a file of /proc, by name. There are none once its process has ended."""
    try:
        with open(path, "rb") as file:
            rows = [line.split() for line in file]
    except OSError:
        return {}
    return {row[0].rstrip(b":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def _bytes(kilobytes: dict[bytes, int], names: tuple[bytes, ...]) -> int:
    return sum(kilobytes.get(name, 0) for name in names) << 10


def _kill(process: int) -> None:
    ctypes.CDLL(None).syscall(SYS_PIDFD_SEND_SIGNAL, process, signal.SIGKILL, None, 0)


def _say(text: str) -> None:
    """Adds to the agent's stderr, unless the agent has filled it to hold us up."""
    if select.select([], [2], [], 0)[1]:
        os.write(2, f"actp: {text}\n".encode())
