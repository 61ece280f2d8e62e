"""One authentication to a host, which every actp on this machine shares.

It is a master connection of the system's ssh. If the user has one open, that serves. Otherwise we
open ours, whose socket is in actp's home. Each command then runs on it with no login of its own.

Windows' ssh cannot share a connection. There each command logs in by itself, and so cannot ask.

A refused login is written down, and no process that was already running tries again: a loop of
failures can lock the account. A new command is the user's own act, and so it may.
"""

import os
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from typing import IO

from actp.config.home import in_home
from actp.config.ssh_url import SshAddress
from actp.errors import ActpError, LoginNeeded
from actp.system import sockets
from actp.system.commands import program

KEEP_IDLE_SECONDS = 3600  # after its last command, our master connection stays for this long
CONNECT_SECONDS = 15
UNATTENDED_LOGIN_SECONDS = 60.0  # for all of a login that can ask nothing
ATTENDED_LOGIN_SECONDS = 300.0  # others wait for it, so a question must not stay open for ever
ALIVE_SECONDS = 5  # between ssh's pings; it gives the connection up after ALIVE_COUNT of them
ALIVE_COUNT = 4
POLL_SECONDS = 0.2
LONGEST_SOCKET_PATH_BYTES = 86  # a Unix socket's path has 103, and ssh adds 17 while it binds
SHOWN_LINES = 4

# The user's settings for a shell on that host would break a command, or hand things to it.
_OVERRIDES = (
    "-Tax",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    f"-oConnectTimeout={CONNECT_SECONDS}",
    f"-oServerAliveInterval={ALIVE_SECONDS}",
    f"-oServerAliveCountMax={ALIVE_COUNT}",
)
_UNANSWERED = "its question was not answered"
_REFUSALS = (
    _UNANSWERED,
    "Permission denied (",
    "Too many authentication failures",
    "Host key verification failed",
    "Authentication failed",
)
_NO_SSH = "there is no `ssh` on the PATH. Install OpenSSH's client."
_PROCESS_STARTED_AT = time.time()


class Login:
    """With `insist`, it tries whatever was refused before."""

    def __init__(self, address: SshAddress, *, insist: bool = False) -> None:
        self.address = address
        self._insist = insist
        self._destination = [
            *(["-l", address.user] if address.user else []),
            *(["-p", str(address.port)] if address.port else []),
            "--",
            address.host,
        ]
        name = " ".join(self._destination).encode()
        self._socket = os.path.join(_folder(), f"{zlib.crc32(name):08x}{zlib.adler32(name):08x}")
        self._refusal = f"{self._socket}.refused"

    def command(self, remote: str, *flags: str, terminal: bool = False) -> list[str]:
        """The arguments that run `remote` on the host, after a login if there is none yet.

        With `terminal`, ssh may ask there. Raises LoginNeeded if the host refuses, else ActpError.
        """
        options = [*flags, "-oBatchMode=yes", "-oControlMaster=no"]
        if sys.platform == "win32":
            if words := self._standing_refusal():
                raise self._login_needed(words)
            options.append("-oControlPath=none")
        elif self._is_open() or self._log_in(terminal):
            options.append(self._control_path)
        if self._standing_refusal():
            # When a master is full or has just ended, ssh would log in again by itself.
            options.append("-oProxyCommand=false")
        return [_ssh(), *_OVERRIDES, *options, *self._destination, remote]

    def close(self) -> None:
        """Ends our master connection, once the commands that use it have ended."""
        if sys.platform != "win32":
            self._ask_ssh("-Ostop", self._control_path)

    def setting(self, name: str) -> str:
        """What the user's ssh configuration says for this host. `name` is in lower case."""
        lines = self._ask_ssh("-G").stdout.decode(errors="replace").splitlines()
        return next((line.partition(" ")[2] for line in lines if line.startswith(f"{name} ")), "")

    def failure(self, stderr: bytes) -> ActpError:
        """The error for an ssh that has failed with these words. A refusal is written down."""
        words = last_words(stderr) or "it ended with no message"
        if not any(refusal in words for refusal in _REFUSALS):
            return ActpError(f"ssh cannot reach {self.address.host}: {words}")
        with suppress(OSError):
            os.makedirs(os.path.dirname(self._refusal), 0o700, exist_ok=True)
            with open(self._refusal, "w", encoding="utf-8") as file:
                file.write(f"{time.time()} {words}")
        return self._login_needed(words)

    @property
    def _control_path(self) -> str:
        escaped = self._socket.replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
        return f'-oControlPath="{escaped}"'

    def _is_open(self) -> bool:
        try:
            os.close(sockets.connect(self._socket))
        except OSError:
            return False
        return True

    def _log_in(self, terminal: bool) -> bool:
        """False if the user's own master connection serves."""
        if sys.platform == "win32" or self._ask_ssh("-Ocheck").returncode == 0:
            return False
        import fcntl

        os.makedirs(os.path.dirname(self._socket), 0o700, exist_ok=True)
        with open(f"{self._socket}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # those who wait here share the outcome
            if self._is_open():
                return True
            if not self._insist and (words := self._standing_refusal()):
                raise self._login_needed(words)
            with suppress(FileNotFoundError):
                os.unlink(self._socket)  # left by a master that was killed
            self._start_master(terminal)
            with suppress(FileNotFoundError):
                os.unlink(self._refusal)
        return True

    def _start_master(self, terminal: bool) -> None:
        import tempfile

        options = ["-fN", "-oControlMaster=yes", f"-oControlPersist={KEEP_IDLE_SECONDS}"]
        may_ask = terminal or _has_askpass()
        if not may_ask:
            options.append("-oBatchMode=yes")
        elif not terminal:
            options.append("-oNumberOfPasswordPrompts=1")  # Cancel sends an empty password
        argv = [_ssh(), *_OVERRIDES, *options, self._control_path, *self._destination]
        # A file, since the master and its jump hosts would hold a pipe open.
        with tempfile.TemporaryFile() as stderr:
            ssh = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=not terminal,  # a terminal that we have may be an editor's
            )
            try:
                _await_login(ssh, stderr, echo=terminal, may_ask=may_ask)
            finally:
                ssh.terminate()
            if ssh.wait():
                stderr.seek(0)
                raise self.failure(stderr.read())

    def _standing_refusal(self) -> str:
        """ssh's words, if the host has refused a login since this process started."""
        with suppress(OSError, ValueError), open(self._refusal, encoding="utf-8") as file:
            at, _, words = file.read().partition(" ")
            return words if float(at) >= _PROCESS_STARTED_AT else ""
        return ""

    def _login_needed(self, words: str) -> LoginNeeded:
        failed = f"ssh could not log in to {self.address.host}: {words.rstrip('.')}."
        if sys.platform == "win32":
            return LoginNeeded(
                f"{failed} On Windows it must get in without asking. Run `ssh {self.address.host}` "
                "once to accept the host's key, and give your own key to `ssh-add`."
            )
        return LoginNeeded(
            f"{failed} It is not tried again until you run `actp up {self.shown}` in a terminal, "
            "where ssh can ask you."
        )

    @property
    def shown(self) -> str:
        """The host, as `actp up` takes it."""
        address = self.address
        if address.port or address.folder:
            return address.url
        return f"{address.user}@{address.host}" if address.user else address.host

    def _ask_ssh(self, *options: str) -> "subprocess.CompletedProcess[bytes]":
        """Runs an ssh that connects to no host."""
        argv = [_ssh(), *options, *self._destination]
        try:
            return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        except FileNotFoundError:
            raise ActpError(_NO_SSH) from None


def _ssh() -> str:
    try:
        return program("ssh")
    except FileNotFoundError:
        raise ActpError(_NO_SSH) from None


def at_terminal() -> bool:
    """Whether a person runs this command. An editor gives its agent pipes."""
    return os.isatty(0) or os.isatty(2)


def last_words(output: bytes) -> str:
    """The end of what a program printed, as one line."""
    lines = filter(None, map(str.strip, output.decode(errors="replace").splitlines()))
    return " ".join(list(lines)[-SHOWN_LINES:])


def _has_askpass() -> bool:
    """Whether ssh would ask in a window."""
    wish = os.environ.get("SSH_ASKPASS_REQUIRE")
    has_screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    return (
        bool(os.environ.get("SSH_ASKPASS")) and wish != "never" and (has_screen or wish == "force")
    )


def _await_login(
    ssh: "subprocess.Popen[bytes]", stderr: IO[bytes], *, echo: bool, may_ask: bool
) -> None:
    """With `echo`, shows what ssh says while it waits, such as a second factor's address."""
    from actp.wire.lines import READ_BYTES

    deadline = time.monotonic() + (ATTENDED_LOGIN_SECONDS if may_ask else UNATTENDED_LOGIN_SECONDS)
    shown = 0
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            ssh.wait(POLL_SECONDS)
            return
        if echo and sys.platform != "win32":
            shown += os.write(2, os.pread(stderr.fileno(), READ_BYTES, shown))
    stderr.write(f"{_UNANSWERED if may_ask else 'the login timed out'}\n".encode())


def _folder() -> str:
    """For the sockets. Raises ActpError."""
    folder = in_home("ssh")
    path_bytes = len(os.fsencode(os.path.join(folder, "0" * 16)))
    if sys.platform == "win32" or path_bytes <= LONGEST_SOCKET_PATH_BYTES:
        return folder
    short = f"/tmp/actp-{os.getuid()}-{zlib.crc32(os.fsencode(folder)):08x}"
    with suppress(FileExistsError):
        os.mkdir(short, 0o700)
    status = os.lstat(short)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ActpError(f"{short} is not private. Remove it, or set ACTP_HOME to a shorter path.")
    return short
