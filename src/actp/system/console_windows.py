"""Makes Windows' standard streams take what they take elsewhere: any text, and colours."""

import ctypes
import io
import msvcrt
import sys

assert sys.platform == "win32"

VIRTUAL_TERMINAL_PROCESSING = 4


def prepare_output() -> None:
    kernel = ctypes.WinDLL("kernel32")
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        stream.reconfigure(encoding="utf-8", errors=stream.errors)  # a pipe gets a code page
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        mode = ctypes.c_uint32()
        if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
            kernel.SetConsoleMode(handle, mode.value | VIRTUAL_TERMINAL_PROCESSING)
