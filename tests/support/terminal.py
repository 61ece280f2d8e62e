"""A person at a terminal: runs an actp command on a pty, types, and reads the screen."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

from .programs import ACTP
from .waiting import PATIENCE_SECONDS, wait_until

CTRL_C, CTRL_D = "\x03", "\x04"
# Makes the pty the controlling terminal, so that Ctrl-C is a signal, then becomes the command.
LOGIN = (
    "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    """`actp ARGS` on the clients' machine. `stdin=` or `stdout=` redirects that stream."""

    def __init__(self, server, *args, **streams):
        self._master, slave = os.openpty()
        self._shown = b""
        self._seen = 0
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", LOGIN, *ACTP, *args],
            env=server.client_env | {"ACTP_TOKEN": server.token},
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave) | streams,
        )
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def screen(self):
        return self._shown.decode(errors="replace")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        """Wait until `text` appears after what was last expected."""
        try:
            wait_until(lambda: text in self.screen[self._seen :])
        except AssertionError:
            raise AssertionError(f"{text!r} never appeared on:\n{self.screen}") from None
        self._seen = self.screen.index(text, self._seen) + len(text)

    def wait(self):
        code = self.process.wait(PATIENCE_SECONDS)
        self._reader.join(PATIENCE_SECONDS)
        assert "Traceback" not in self.screen, self.screen
        return code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        os.close(self._master)

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._master, 1 << 16):
                self._shown += data
