"""The terminal that a person types into."""

import contextlib
import os
import sys


def open_keyboard() -> int | None:
    """A descriptor to read answers from, or None if nobody would see a question on stderr.

    When stdin is a pipe (`git diff | actp ... -p -`) the terminal is opened by name, as ssh does.
    """
    if not os.isatty(2):
        return None
    if os.isatty(0):
        return 0
    try:
        return os.open("CONIN$" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
    except OSError:
        return None


def discard_typed(descriptor: int) -> None:
    """Forget what has been typed but not read, so that it cannot answer a question unseen."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        with contextlib.suppress(termios.error):
            termios.tcflush(descriptor, termios.TCIFLUSH)
