"""What is piped into `-p`."""

import codecs
import errno
import os
import select
import sys
import threading

from actp.client.text import warn
from actp.errors import ActpError
from actp.wire.lines import READ_BYTES

MAX_INPUT_BYTES = 16 << 20
# Programs that start us often leave stdin open and never write to it.
FIRST_BYTE_SECONDS = 3.0
_HOW_TO_WAIT = "To wait for a slow command, save its output first and pass it with `< FILE`"


class PipedInput:
    """Reads stdin in a thread, because Windows cannot wait for a pipe with a timeout."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._error: OSError | None = None
        self._finished = threading.Event()
        self._abandoned = False

    def read_to_end(self) -> str:
        """Waits for as long as it takes. Raises ActpError."""
        self._start()
        return self._text()

    def read_if_any(self) -> str:
        """Gives up on a stream that stays silent, and says so. Raises ActpError."""
        if sys.stdin.isatty():
            return ""
        self._start()
        if self._finished.wait(FIRST_BYTE_SECONDS):
            return self._text()
        if self._data:
            warn("waiting for the end of stdin")
            return self._text()
        self._abandoned = True
        warn(
            f"nothing came on stdin in {FIRST_BYTE_SECONDS:.0f} s, so the prompt goes without it. "
            f"{_HOW_TO_WAIT}; to skip this wait, add `< {os.devnull}`."
        )
        return ""

    def check_nothing_missed(self) -> None:
        """Raises ActpError if input has come since `read_if_any` gave up."""
        if self._abandoned and self._data.strip():
            raise ActpError(
                f"input came on stdin too late, so the agent did not get it. {_HOW_TO_WAIT}."
            )

    def _start(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            while len(self._data) <= MAX_INPUT_BYTES and (chunk := _read_chunk()):
                self._data += chunk
        except OSError as error:
            if error.errno != errno.EBADF:  # `nohup` leaves stdin open for writing only
                self._error = error
        finally:
            self._finished.set()

    def _text(self) -> str:
        # Short waits, since Windows delivers Ctrl-C only between them.
        while not self._finished.wait(1):
            pass
        if self._error:
            raise ActpError(f"cannot read stdin: {self._error.strerror}. Nothing was sent.")
        if len(self._data) > MAX_INPUT_BYTES:
            raise ActpError(
                f"stdin has more than {MAX_INPUT_BYTES >> 20} MiB, so nothing was sent. "
                "Pipe in less, or put it in a file that the agent can read."
            )
        return _decode(bytes(self._data))


def _read_chunk() -> bytes:
    while True:
        try:
            return os.read(sys.stdin.fileno(), READ_BYTES)
        except BlockingIOError:
            select.select([sys.stdin], [], [])


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        warn(r"stdin has bytes that are not UTF-8; each is sent as an escape such as \xe9")
        return data.decode("utf-8-sig", "backslashreplace")
