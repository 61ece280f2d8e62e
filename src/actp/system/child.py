"""An agent's process, as its keeper holds it. Standard library only, and as little as will do.

`stdin`, `stdout`, `stderr` and `wake` do not block and can be given to select(). `wake` becomes
readable when a process exits or a signal arrives.
"""

from __future__ import annotations

import io
import os
import sys

PIPE_BYTES = 256 << 10  # lets an agent write on while its keeper lets a batch gather
PR_SET_CHILD_SUBREAPER = 36
F_SETPIPE_SZ = 1031

if sys.platform == "win32":
    from actp.system.child_windows import Child as Child
else:
    import _signal as signal  # type: ignore[import-not-found]  # `signal` without its enums

    def _pipe(mode: str) -> tuple[io.FileIO, int]:
        """Our end, and the descriptor of the other."""
        read, write = os.pipe()
        ours = read if mode == "r" else write
        theirs = write if mode == "r" else read
        os.set_blocking(ours, False)
        return io.FileIO(ours, mode), theirs

    def _parents() -> dict[int, int]:
        """The parent of every living process."""
        if sys.platform != "linux":
            with os.popen("exec /bin/ps -axo pid=,ppid=,stat=,comm=") as listing:
                rows = [row.split() for row in listing]
            return {
                int(pid): int(parent)
                for pid, parent, state, *command in rows
                if "Z" not in state and command != ["/bin/ps"]
            }
        parents = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    fields_after_name = file.read().rpartition(b")")[2].split()
                parents[int(name)] = int(fields_after_name[1])
            except (OSError, IndexError):
                continue
        return parents

    def _session_members(pids: list[int]) -> list[int]:
        """The others in our session. Where orphans do not stay our descendants, this finds them."""
        members = []
        for pid in pids:
            try:
                if pid and pid != os.getpid() and os.getsid(pid) == os.getpid():
                    members.append(pid)
            except OSError:
                continue
        return members

    class Child:
        """Raises OSError if `argv` cannot be started."""

        def __init__(self, argv: list[str]) -> None:
            self.exit_code: int | None = None
            self.interrupted = False  # the keeper itself was told to end
            self._childless = False
            self.wake, waker = _pipe("r")
            os.set_blocking(waker, False)
            signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, lambda *_: setattr(self, "interrupted", True))
            self.stdin, child_stdin = _pipe("w")
            self.stdout, child_stdout = _pipe("r")
            self.stderr, child_stderr = _pipe("r")
            child_ends = (child_stdin, child_stdout, child_stderr)
            if sys.platform == "linux":
                import ctypes

                libc = ctypes.CDLL(None)
                libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
                for pipe in (self.stdin, self.stdout):
                    libc.fcntl(pipe.fileno(), F_SETPIPE_SZ, PIPE_BYTES)
            self._pid = os.posix_spawn(
                argv[0],
                argv,
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, end, stream) for stream, end in enumerate(child_ends)
                ],
                setpgroup=0,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
            for end in child_ends:
                os.close(end)

        def reap(self) -> None:
            """Collect the processes that have exited; the agent's own sets `exit_code`."""
            try:
                while True:
                    pid, status = os.waitpid(-1, os.WNOHANG)
                    if not pid:
                        return
                    if pid == self._pid and self.exit_code is None:
                        self.exit_code = os.waitstatus_to_exitcode(status)
            except ChildProcessError:
                self._childless = True

        @property
        def gone(self) -> bool:
            """Whether the agent and all its descendants have exited, as of the last `reap`."""
            if sys.platform == "linux" or not self._childless:
                return self._childless
            return not _session_members(list(_parents()))

        def end_all(self, *, force: bool) -> None:
            """Send every descendant TERM, or with `force` KILL."""
            children: dict[int, list[int]] = {}
            parents = _parents()
            if sys.platform != "linux":
                parents |= dict.fromkeys(_session_members(list(parents)), os.getpid())
            for pid, parent in parents.items():
                children.setdefault(parent, []).append(pid)
            descendants = children.pop(os.getpid(), [])
            for pid in descendants:
                descendants += children.pop(pid, [])
                try:  # noqa: SIM105 - contextlib is too heavy for a keeper
                    os.kill(pid, signal.SIGKILL if force else signal.SIGTERM)
                except OSError:
                    pass
