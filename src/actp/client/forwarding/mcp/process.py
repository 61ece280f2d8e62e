"""An MCP server that is a command, and speaks on its stdin and stdout."""

import os
import subprocess
import threading
from contextlib import suppress

import psutil

from actp.client.forwarding.mcp.definition import Definition, Listener
from actp.errors import ActpError
from actp.system import processes
from actp.system.commands import which
from actp.wire import lines
from actp.wire.lines import READ_BYTES, LineSplitter

EXIT_SECONDS = 1.0  # after its stdin is closed, and again after TERM
SHOWN_STDERR_BYTES = 500


class Process:
    """Raises ActpError if it cannot be started."""

    def __init__(self, definition: Definition, listener: Listener) -> None:
        env = {name: item for name, item in os.environ.items() if name != "ACTP_TOKEN"}
        env |= definition.env
        command = os.path.expanduser(definition.command)
        if not os.path.dirname(command):  # on Windows this also finds `npx.cmd`
            command = which(command, path=env.get("PATH")) or command
        try:
            self._process = subprocess.Popen(
                [command, *definition.args],
                cwd=definition.folder,
                env=env,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                **processes.detached(),  # Ctrl-C in `attach` cancels a turn, and must not end it
            )
        except (OSError, ValueError) as error:
            raise ActpError(str(error)) from None
        self._listener = listener
        self._last_stderr = b""
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()
        threading.Thread(target=self._read_stdout, daemon=True).start()

    def send(self, line: bytes) -> None:
        assert self._process.stdin
        rest = memoryview(line + b"\n")
        with suppress(OSError, ValueError):  # it has ended, which its reader reports
            while rest:
                rest = rest[self._process.stdin.write(rest) :]

    def close(self) -> None:
        """Also ends its descendants, since `npx` and the like pass no signal on."""
        assert self._process.stdin
        family = []
        if self._process.poll() is None:
            with suppress(psutil.Error):
                family = [psutil.Process(self._process.pid)]
                family += family[0].children(recursive=True)
        self._process.stdin.close()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            _, family = psutil.wait_procs(family, timeout=EXIT_SECONDS)
            for member in family:
                with suppress(psutil.Error):
                    end(member)

    def _read_stdout(self) -> None:
        assert self._process.stdout
        splitter = LineSplitter()
        with self._process.stdout as output:
            while chunk := output.read(READ_BYTES):
                for line in lines.split(splitter.feed(chunk)):
                    self._listener.on_line(line.strip())
        try:
            reason = f"exited with code {self._process.wait(EXIT_SECONDS)}"
        except subprocess.TimeoutExpired:
            reason = "closed its output"
        self._stderr_reader.join(EXIT_SECONDS)
        self._listener.on_end(reason, self._last_stderr.decode(errors="replace").strip())

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as output:
            while chunk := output.read(READ_BYTES):
                self._last_stderr = (self._last_stderr + chunk)[-SHOWN_STDERR_BYTES:]
