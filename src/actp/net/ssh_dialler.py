"""Dials by ssh: a command on the host joins its stdio to the server's private socket."""

import socket
import subprocess
import sys
import threading
from typing import Any

from actp.config.ssh_url import SshAddress
from actp.errors import ActpError
from actp.net.ssh_login import Login, at_terminal, last_words
from actp.net.ssh_script import SSH_FAILED, Script, as_command
from actp.net.tcp import Deadline

EXIT_SECONDS = 2.0  # for ssh to end, once its output has
KEPT_STDERR_BYTES = 16 << 10
NOT_INSTALLED = 3  # an exit code of `_JOIN`

# Laptops and hosts upgrade apart, so every release must answer to this.
_JOIN = f"""\
python=$ACTP_HOME/programs/current/bin/python
[ -x "$python" ] || {{ echo "$ACTP_HOME on $(uname -n)" >&2; exit {NOT_INSTALLED}; }}
exec "$python" -I -c 'from actp.hosts.join import main; main()'
"""


class SshDialler:
    """Only its first dial may ask for a password in the terminal, which is then in other use."""

    def __init__(self, address: SshAddress) -> None:
        self._login = Login(address)
        self.may_ask = True

    def dial(self, deadline: Deadline) -> socket.socket:
        terminal = self.may_ask and at_terminal()
        self.may_ask = False
        # As the command, it starts a round trip sooner than if it came on stdin.
        script = Script(self._login.address, _JOIN)
        argv = self._login.command(as_command(script.marked), terminal=terminal)
        deadline.restart()  # a person may have taken their time
        return _Connection(self._login, script, argv)


class _Connection(socket.socket):
    """Our end of ssh's stdio. It can be written at once, which saves a round trip.

    Reading skips the login shell's output, and raises ActpError if ssh ends before any answer.
    """

    def __init__(self, login: Login, script: Script, argv: list[str]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self._login = login
        self._script = script
        self._start: bytes | None = b""  # what has been read; None once it is all passed on
        self._has_answer = False
        self._stderr = b""
        self._ssh = _start_on(theirs, argv)
        self._watcher = threading.Thread(target=self._watch, daemon=True, name="actp-ssh")
        self._watcher.start()

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        if self._start is None:
            return super().recv(size, flags)
        if not self._has_answer:
            self._start = self._read_answer(size)
            self._has_answer = True
        data = self._start[:size]
        self._start = self._start[size:] or None
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        data = self.recv(nbytes or len(buffer), flags)
        buffer[: len(data)] = data
        return len(data)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        try:
            super().sendall(data, flags)
        except ConnectionError:
            if self._has_answer:
                raise
            raise self._failure() from None

    def _read_answer(self, size: int) -> bytes:
        """The first bytes from the server, and at most `size`: a poll would not see the rest."""
        while not (answer := self._script.after_marker(self._start or b"")):
            try:
                data = super().recv(size)
            except ConnectionError:
                data = b""
            if not data:
                raise self._failure()
            self._start = (self._start or b"") + data
        return answer

    def _watch(self) -> None:
        assert self._ssh.stderr
        with self._ssh.stderr as stderr:
            for line in stderr:
                self._stderr = (self._stderr + line)[-KEPT_STDERR_BYTES:]
        self._ssh.wait()

    def _failure(self) -> ActpError:
        self._watcher.join(EXIT_SECONDS)
        code = self._ssh.poll()
        own_words = self._script.after_marker(self._stderr)
        if own_words is None and code == SSH_FAILED:
            return self._login.failure(self._stderr)
        host = self._login.address.host
        words = last_words(self._stderr if own_words is None else own_words)
        if code == NOT_INSTALLED:
            return ActpError(
                f"actp is not installed in {words}. Run `actp up {self._login.shown}`. If {host} "
                "leads to several machines, use the name of one."
            )
        return ActpError(f"{host}: {words or 'ssh hung up'}")


def _start_on(end: socket.socket, argv: list[str]) -> "subprocess.Popen[bytes]":
    """Takes over `end` as ssh's stdin and stdout. Ctrl-C in a terminal does not reach ssh."""
    pipe = subprocess.PIPE
    if sys.platform == "win32":
        from actp.system import pipes_windows

        flags = subprocess.CREATE_NO_WINDOW
        ssh = subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, creationflags=flags
        )
        pipes_windows.join(ssh, end)
        return ssh
    with end:
        stdio = end.fileno()
        return subprocess.Popen(
            argv, stdin=stdio, stdout=stdio, stderr=pipe, start_new_session=True
        )
