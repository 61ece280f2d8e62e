"""`Child` for Windows, where select() takes only sockets and a job object holds a process tree."""

import _winapi
import ctypes
import io
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, cast

assert sys.platform == "win32"

JOB_EXTENDED_LIMITS = 9
KILL_ON_JOB_CLOSE = 0x2000
READ_BYTES = 256 << 10


def _through_socket(work: Callable[[IO[bytes]], object]) -> io.RawIOBase:
    """Our non-blocking end of a socket pair whose other end a thread gives to `work`."""
    ours, theirs = socket.socketpair()

    def run() -> None:
        with theirs, suppress(OSError), theirs.makefile("rwb", 0) as far:
            work(cast("IO[bytes]", far))

    threading.Thread(target=run, daemon=True).start()
    ours.setblocking(False)
    with ours:  # the socket stays open until its file is closed
        return ours.makefile("rwb", 0)


def _copy(source: IO[bytes], sink: IO[bytes]) -> None:
    with sink:
        while data := source.read(READ_BYTES):
            while data:
                data = data[sink.write(data) :]


class Child:
    def __init__(self, argv: list[str]) -> None:
        self.exit_code: int | None = None
        self.interrupted = False
        self.gone = False
        self._kernel = ctypes.WinDLL("kernel32")
        self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
        self._job = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = KILL_ON_JOB_CLOSE
        self._kernel.SetInformationJobObject(
            self._job, JOB_EXTENDED_LIMITS, limits, ctypes.sizeof(limits)
        )
        process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        self._process = process
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, process.pid)
        self._kernel.AssignProcessToJobObject(self._job, ctypes.c_void_p(handle))
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin and stdout and stderr
        self.stdin = _through_socket(lambda far: _copy(far, stdin))
        self.stdout = _through_socket(lambda far: _copy(stdout, far))
        self.stderr = _through_socket(lambda far: _copy(stderr, far))
        self.wake = _through_socket(self._signal_exit)

    def _signal_exit(self, far: IO[bytes]) -> None:
        self._process.wait()
        far.write(b"x")
        far.read(1)  # holds the socket open until the keeper closes its end

    def reap(self) -> None:
        self.exit_code = self._process.poll()

    def end_all(self, *, force: bool) -> None:
        self._kernel.TerminateJobObject(self._job, 1)
        self.exit_code = self._process.wait()
        self.gone = True
