"""The command line.

The command NAME is the click command `command` in the module `actp.cli.NAME`, which is imported
only when it runs. Modules that start with `_` are shared. The bridge starts without click.
"""

import gc
import os
import sys

from actp.errors import ActpError
from actp.system.memory import reuse_large_blocks

USAGE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130
BRIDGE_GC_THRESHOLD = 50_000  # new objects; its imports make fewer, and no garbage


def main() -> None:
    if sys.platform == "win32":
        from actp.system.console_windows import prepare_output

        prepare_output()
    if sys.stdin is None:  # closed, which every command takes as empty
        sys.stdin = open(os.devnull)  # noqa: SIM115 - it lasts as long as the process
    try:
        code = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()  # here, since a failure at the exit could not be handled
    except BrokenPipeError:  # the reader has all that it wants, as with `| head`
        code = 1
    except (ActpError, OSError) as error:
        _report(error)
        code = 1
    except KeyboardInterrupt:
        code = INTERRUPTED_EXIT_CODE
    _discard_unwritable_output()
    gc.freeze()  # the exit then collects nothing, which saves several milliseconds
    sys.exit(code)


def _report(error: Exception) -> None:
    from contextlib import suppress

    from actp.client.text import plain

    with suppress(OSError):
        print(f"actp: {plain(str(error))}", file=sys.stderr)


def _discard_unwritable_output() -> None:
    """Python would try to write it again as it exits, and print a complaint."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(argv: list[str]) -> int:
    first = argv[0] if argv else ""
    is_address = "@" in first and not first.startswith("-")
    if is_address or first == "bridge":
        gc.set_threshold(BRIDGE_GC_THRESHOLD)
        reuse_large_blocks()
        from actp.cli import bridge

        return bridge.main(argv if is_address else argv[1:])
    gc.disable()  # until the command is imported, which makes many objects and no garbage
    from actp.cli import _group

    return _group.run(argv)
