"""Holds a sandbox to its limits, from outside it. Linux only, and the standard library only.

Only a control group could make the kernel bound the memory of several processes, and an ordinary
user may have none. So the sandbox's watchdog measures it.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` without its enums
import ctypes
import os
import select
import sys

assert sys.platform == "linux"

CHECK_SECONDS = 0.2
BLOCK_BYTES = 512
SYS_PIDFD_SEND_SIGNAL = 424  # on every architecture; some builds of Python lack the call
FIRST_TO_BE_KILLED = 1000
_RESIDENT = (b"RssAnon", b"RssShmem", b"VmSwap")  # quick, but counts shared pages in each process
_PROPORTIONAL = (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")


def restrict(processes: int, segment_bytes: int) -> None:
    """Sets what the kernel enforces. Call it in the new user and IPC namespaces."""
    import resource

    # Unless the machine forbids it, the kernel takes a sandbox first when memory runs out.
    _set_if_allowed("/proc/self/oom_score_adj", FIRST_TO_BE_KILLED)
    if segment_bytes:  # System V's shared memory, which outlasts the processes that map it
        _set_if_allowed("/proc/sys/kernel/shmall", segment_bytes // resource.getpagesize())
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if processes and counts_each_namespace() and not 0 <= hard < processes:
        resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))


def _set_if_allowed(path: str, value: int) -> None:
    if os.access(path, os.W_OK):
        with open(path, "wb") as file:
            file.write(b"%d" % value)


def counts_each_namespace() -> bool:
    """Before Linux 5.14, the limit on processes counted all of the user's."""
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 14)


def enforce(proc: str, first: int, processes: int, memory_bytes: int) -> None:
    """`proc` is the sandbox's /proc, and `first` a descriptor of its first process."""
    paths = [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit()]
    statuses = {path: _figures(f"{path}/status") for path in paths}
    if 0 < processes < sum(status.get(b"Threads", 0) for status in statuses.values()):
        kill(first)
        say(f"the sandbox was stopped: it had over {processes} processes (sandbox_processes)")
    elif memory_bytes:
        _limit_memory(statuses, memory_bytes)


def _limit_memory(statuses: dict[str, dict[bytes, int]], limit: int) -> None:
    """Kills the largest processes until the rest fit."""
    sizes = {path: _bytes(status, _RESIDENT) for path, status in statuses.items()}
    if sum(sizes.values()) + _bytes(_figures("/proc/meminfo"), (b"Shmem",)) <= limit:
        return
    files: set[int] = set()
    open_bytes = {path: _memory_file_bytes(path, files) for path in sizes}
    if sum(sizes.values()) + sum(open_bytes.values()) <= limit:
        return
    mapped = 0
    for path, size in sizes.items():
        shares = _figures(f"{path}/smaps_rollup")
        sizes[path] = (_bytes(shares, _PROPORTIONAL) or size) + open_bytes[path]
        mapped += _bytes(shares, (b"Pss_Shmem",))
    counted_twice = min(mapped, sum(open_bytes.values()))
    while sum(sizes.values()) - counted_twice > limit:
        largest = max(sizes, key=sizes.__getitem__)
        del sizes[largest]
        say(f"a process was killed: the sandbox used over {limit >> 20} MB (sandbox_memory)")
        try:
            descriptor = os.open(largest, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            continue
        kill(descriptor)
        os.close(descriptor)


def _memory_file_bytes(process: str, counted: set[int]) -> int:
    """The size of the memfds that it has open, but for those `counted`. Adds to that set."""
    total = 0
    try:
        for entry in os.scandir(f"{process}/fd"):
            if os.readlink(entry).startswith("/memfd:") and entry.stat().st_ino not in counted:
                counted.add(entry.stat().st_ino)
                total += entry.stat().st_blocks * BLOCK_BYTES
    except OSError:  # it has closed one, or has ended
        pass
    return total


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


def kill(process: int) -> None:
    ctypes.CDLL(None).syscall(SYS_PIDFD_SEND_SIGNAL, process, signal.SIGKILL, None, 0)


def say(text: str) -> None:
    """Adds to the agent's stderr, unless the agent has filled it to hold us up."""
    if select.select([], [2], [], 0)[1]:
        os.write(2, f"actp: {text}\n".encode())
