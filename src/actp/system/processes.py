"""Processes, as the server needs them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from actp.system.pids import is_running

RUN_VARIABLE = "ACTP_RUN"  # in the environment of every process of a run
TERM_GRACE_SECONDS = 2.0
POLL_SECONDS = 0.01
GRACE_POLLS = int(TERM_GRACE_SECONDS / POLL_SECONDS)
WANTED_OPEN_FILES = 10240
WINDOWS_BOOT_COUNT_ADDRESS = 0x7FFE02C4  # `BootId` in KUSER_SHARED_DATA, which every process maps
UUID_BYTES = 37


def detached() -> dict[str, Any]:
    """Popen options for a process that outlives us and our terminal."""
    if sys.platform == "win32":
        # A hidden console of its own. With none at all, each of its children would open a window.
        return {"creationflags": subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def end_run_processes(run_id: str) -> None:
    """End what is left of a run whose keeper could not. Blocks for up to four seconds.

    Processes are found by their environment, never by a stored pid, so a pid that has been given to
    another program is safe.
    """
    for end in (psutil.Process.terminate, psutil.Process.kill):
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(RUN_VARIABLE) == run_id:
                    found |= {process, *process.children(recursive=True)}
        found.discard(psutil.Process())
        if not found:
            return
        for process in found:
            with suppress(psutil.Error):
                end(process)
        for _ in range(GRACE_POLLS):
            _, left = psutil.wait_procs(found, timeout=POLL_SECONDS)
            if not any(is_running(process.pid) for process in left):
                break


def kill_with_descendants(pid: int) -> None:
    """For a child of ours that has not been reaped."""
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        for process in [child, *child.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def reap_keeper(run_id: str, keeper_pid: int) -> None:
    """A run's keeper is exiting. Reap it if it is our child, which it can be after a restart."""
    if sys.platform != "win32" and keeper_pid:
        with suppress(ChildProcessError):
            for _ in range(GRACE_POLLS):
                reaped_pid, _status = os.waitpid(keeper_pid, os.WNOHANG)
                if reaped_pid:
                    break
                time.sleep(POLL_SECONDS)
    if sys.platform == "darwin":  # which has no subreaper to keep orphans under the keeper
        end_run_processes(run_id)


def boot_id() -> str:
    """Differs after every start of the machine."""
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip()
    # Not the time of the boot, which moves when the clock is set.
    import ctypes

    if sys.platform == "win32":
        return str(ctypes.c_uint32.from_address(WINDOWS_BOOT_COUNT_ADDRESS).value)
    uuid = ctypes.create_string_buffer(UUID_BYTES)
    size = ctypes.c_size_t(UUID_BYTES)
    ctypes.CDLL(None).sysctlbyname(b"kern.bootsessionuuid", uuid, ctypes.byref(size), None, None)
    return uuid.value.decode() or str(round(psutil.boot_time()))


def allow_many_files() -> None:
    """A link takes two descriptors, and the usual soft limit is 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, min(hard, WANTED_OPEN_FILES))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def on_signals(handlers: dict[str, Callable[[], object]]) -> None:
    """Have the running event loop call each handler, for those signals that exist here."""
    import asyncio

    loop = asyncio.get_running_loop()
    for name, handler in handlers.items():
        if sys.platform != "win32":
            loop.add_signal_handler(getattr(signal, name), handler)
        elif hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_, h=handler: loop.call_soon_threadsafe(h))


def run_loop(main: Any) -> Any:
    """Run a coroutine on the fastest event loop that this system has."""
    if sys.platform == "win32":
        import asyncio

        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def exec_again() -> NoReturn:
    """Exec this command again, with the code that is installed now."""
    argv = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform == "win32":
        subprocess.Popen(argv, stdin=subprocess.DEVNULL)  # stdout and stderr are passed on
        os._exit(0)
    os.execv(sys.executable, argv)
