"""`Child` for Windows, where select() takes only sockets and a job object holds a process tree."""

import _winapi
import ctypes
import io
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from actp.system import pipes_windows

assert sys.platform == "win32"

JOB_EXTENDED_LIMITS = 9
KILL_ON_JOB_CLOSE = 0x2000
CREATE_SUSPENDED = 4


class Child:
    """Raises OSError if `argv` cannot be started."""

    def __init__(self, argv: list[str]) -> None:
        self.exit_code: int | None = None
        self.interrupted = False
        self.gone = False
        self._kernel = ctypes.WinDLL("kernel32")
        self._job = self._make_job()
        self._process = self._start_in_job(argv)
        our_stdin, stdin = socket.socketpair()
        self._stdout, stdout = socket.socketpair()
        self._stderr, stderr = socket.socketpair()
        woken, self._waker = socket.socketpair()
        self.stdin = _as_file(our_stdin)
        self.stdout = _as_file(self._stdout)
        self.stderr = _as_file(self._stderr)
        self.wake = _as_file(woken)
        threading.Thread(target=self._feed, args=(stdin,), daemon=True).start()
        pipes_windows.drain(self._process.stdout, stdout)
        pipes_windows.drain(self._process.stderr, stderr)
        threading.Thread(target=self._signal_exit, daemon=True).start()

    def _make_job(self) -> ctypes.c_void_p:
        self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = KILL_ON_JOB_CLOSE
        self._kernel.SetInformationJobObject(
            job, JOB_EXTENDED_LIMITS, limits, ctypes.sizeof(limits)
        )
        return job

    def _start_in_job(self, argv: list[str]) -> "subprocess.Popen[bytes]":
        # Suspended, since a launcher would start the real program before it is in the job.
        process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            creationflags=subprocess.CREATE_NO_WINDOW | CREATE_SUSPENDED,
        )
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, process.pid)
        self._kernel.AssignProcessToJobObject(self._job, ctypes.c_void_p(handle))
        ctypes.WinDLL("ntdll").NtResumeProcess(ctypes.c_void_p(handle))
        return process

    def _feed(self, source: socket.socket) -> None:
        with source:  # once the agent reads no more, the keeper's writes must fail
            pipes_windows.feed(source, self._process.stdin).join()

    def _signal_exit(self) -> None:
        self._process.wait()
        with suppress(OSError):
            self._waker.send(b"x")

    def reap(self) -> None:
        self.exit_code = self._process.poll()

    def end_all(self, *, force: bool) -> None:
        self._kernel.TerminateJobObject(self._job, 1)
        self.exit_code = self._process.wait()
        self.gone = True
        # The last output may still be in a thread's hands, so reading now waits for the end.
        for end in (self._stdout, self._stderr):
            with suppress(OSError):  # it has been read to its end
                end.setblocking(True)


def _as_file(end: socket.socket) -> io.RawIOBase:
    end.setblocking(False)
    with end:  # the socket stays open until its file is closed
        return end.makefile("rwb", 0)
