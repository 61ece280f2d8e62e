"""The command line.

The command NAME is the click command `command` in the module `actp.cli.NAME`, which is imported
only when it runs. Modules that start with `_` are shared. The bridge starts without click.
"""

import gc
import sys

from actp.errors import ActpError

USAGE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130


def main() -> None:
    try:
        code = _dispatch(sys.argv[1:])
    except ActpError as error:
        from actp.client.text import plain

        print(f"actp: {plain(str(error))}", file=sys.stderr)
        code = 1
    except KeyboardInterrupt:
        code = INTERRUPTED_EXIT_CODE
    sys.exit(code)


def _dispatch(argv: list[str]) -> int:
    if argv and (argv[0] == "bridge" or ("@" in argv[0] and not argv[0].startswith("-"))):
        from actp.cli import bridge

        return bridge.main(argv[1:] if argv[0] == "bridge" else argv)
    gc.disable()  # until the command is imported, which makes many objects and no garbage
    from actp.cli import _group

    return _group.run(argv)
