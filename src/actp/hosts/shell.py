"""Runs scripts on a host, and uploads folders to it, all on the one shared ssh connection."""

import shlex
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

from zlib_ng import gzip_ng

from actp.config.ssh_url import SshAddress
from actp.errors import ActpError
from actp.hosts import staging
from actp.net.ssh_login import Login, last_words
from actp.net.ssh_script import READER, SSH_FAILED, Script, as_command
from actp.wire.lines import READ_BYTES

COMPRESSION = 2  # of 9; more would take longer than a fast network saves

Feed = Callable[[IO[bytes]], None]  # writes the rest of a script's stdin

_UNPACK = """\
mkdir -p "$1" && gzip -dc | tar -xf - -C "$1" && [ -f "$1/{last}" ] || {{
    rm -rf "$1"
    fail "Nothing was changed. If the disk is full, free some space, or name another with --folder."
}}
"""
_CLOSED_PIPE = OSError if sys.platform == "win32" else BrokenPipeError  # there, EINVAL
_LAST_FILE = ".whole"  # some tars take an archive that is cut short for a whole one
_ACTP = """\
actp=$ACTP_HOME/programs/current/bin/actp
[ -x "$actp" ] || fail "actp is not installed in $ACTP_HOME." 'Run `actp up` first.'
"""


class Shell:
    """With `terminal`, ssh may ask for a password there. All methods raise ActpError."""

    def __init__(self, address: SshAddress, *, terminal: bool) -> None:
        self.host = address.host
        self.login = Login(address, insist=True)
        self._terminal = terminal

    def run(self, text: str, feed: Feed = lambda stdin: None) -> str:
        """Returns what the script prints."""
        script = Script(self.login.address, text)
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            code = self._run(script, feed, stdout, stderr)
            output = script.after_marker(_read(stdout))
            if code or output is None:
                raise self._failure(script, code, _read(stderr))
        return output.decode(errors="replace")

    def upload(self, source: Path, folder: str) -> None:
        """Copies `source` to the new `folder`, which is whole or absent afterwards."""

        def for_host(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            return _anonymous(staging.restore(source, entry))

        def feed(stdin: IO[bytes]) -> None:
            packed = gzip_ng.open(stdin, "wb", COMPRESSION)  # type: ignore[no-untyped-call]
            with packed, tarfile.open(fileobj=packed, mode="w|") as archive:
                for entry in source.iterdir():
                    archive.add(entry, entry.name, filter=for_host)
                archive.addfile(_anonymous(tarfile.TarInfo(_LAST_FILE)))

        script = f"umask 077; set -- {shlex.quote(folder)}\n" + _UNPACK.format(last=_LAST_FILE)
        self.run(script, feed)

    def run_actp(self, args: Sequence[str]) -> int:
        """Runs a command of the host's actp, passes its output on, and returns its exit code."""
        script = Script(self.login.address, f'{_ACTP}exec "$actp" {shlex.join(args)}')
        if sys.stdin.isatty() and sys.stdout.isatty():  # for a login, or a QR code
            code = subprocess.call(
                self.login.command(as_command(script.text), "-qt", terminal=True)
            )
            if code == SSH_FAILED:
                raise ActpError(f"the connection to {self.host} broke, or it gave us no terminal")
            return code
        argv = self.login.command(as_command(script.marked), terminal=self._terminal)
        ssh = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)
        assert ssh.stdout and ssh.stderr
        with ssh, ThreadPoolExecutor() as pool:
            stderr_start = pool.submit(_pass_on, script, ssh.stderr, sys.stderr.buffer)
            try:
                _pass_on(script, ssh.stdout, sys.stdout.buffer)
                code = ssh.wait()
            finally:
                ssh.terminate()
        if code == SSH_FAILED or script.after_marker(stderr_start.result()) is None:
            raise self._failure(script, code, stderr_start.result())
        return code

    def _run(self, script: Script, feed: Feed, stdout: IO[bytes], stderr: IO[bytes]) -> int:
        argv = self.login.command(READER, terminal=self._terminal)
        ssh = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)
        assert ssh.stdin
        try:
            with suppress(_CLOSED_PIPE), ssh.stdin:  # its stderr says why it stopped reading
                ssh.stdin.write(script.line)
                feed(ssh.stdin)
            return ssh.wait()
        finally:
            ssh.terminate()
            ssh.wait()

    def _failure(self, script: Script, code: int, stderr: bytes) -> ActpError:
        own_words = script.after_marker(stderr)
        if own_words is None and code == SSH_FAILED:
            return self.login.failure(stderr)
        if own_words is None:
            return ActpError(
                f"{self.host} does not run `sh` for us, so it is not a Linux or macOS host with a "
                f"shell for this account. It said: {last_words(stderr) or 'nothing'}"
            )
        if code == SSH_FAILED:
            return ActpError(f"the connection to {self.host} broke. Run the command again.")
        return ActpError(f"{self.host}: {last_words(own_words) or f'exit code {code}'}")


def _pass_on(script: Script, source: IO[bytes], sink: IO[bytes]) -> bytes:
    """Copies what follows the marker, as it comes. Returns what was read to find the marker."""
    start = b""
    while (data := script.after_marker(start)) is None:
        if not (more := source.read(READ_BYTES)):
            return start
        start += more
    for piece in chain([data], iter(lambda: source.read(READ_BYTES), b"")):
        sink.write(piece)
        sink.flush()
    return start


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Clears the entry's owner, or root's tar would give it to whoever has our uid on the host."""
    entry.mode &= 0o755
    entry.mtime = int(entry.mtime)  # a fraction would take a header of its own
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry
