"""Runs a script of `sh` on a host, whatever its login shell is and whatever that prints.

The command that ssh sends means the same to sh, bash, zsh, fish and tcsh. It is `READER`, which
reads the script from the first line of stdin, or for a short script `as_command`. The script
begins by printing a random marker on stdout and stderr; all before that is skipped.
"""

import os
import shlex

from actp.config.ssh_url import SshAddress
from actp.errors import ActpError

READER = """exec sh -c 'read -r script; eval "$(printf %b "$script")"'"""
SSH_FAILED = 255  # ssh's exit code for its own failures
MAX_NOISE_BYTES = 1 << 20


class Script:
    """`text` finds actp's home on the host in $ACTP_HOME, and can end with `fail WORDS`."""

    def __init__(self, address: SshAddress, text: str) -> None:
        marker = f"actp-{os.urandom(8).hex()}"
        self._marker = f"{marker}\n".encode()
        self.text = _preamble(address) + text
        self.marked = f"echo {marker}; echo {marker} >&2\n{self.text}"
        self.line = self.marked.replace("\\", "\\\\").replace("\n", "\\n").encode() + b"\n"

    def after_marker(self, output: bytes) -> bytes | None:
        """None if the marker has not come yet. Raises ActpError if it cannot be expected."""
        _, marker, rest = output.partition(self._marker)
        if not marker and len(output) > MAX_NOISE_BYTES:
            raise ActpError("the login shell on the host prints without end, and runs no command")
        return rest if marker else None


def as_command(text: str) -> str:
    """A command for ssh that holds the script, and leaves all of stdin to it."""
    escaped = "".join(f"\\0{byte:03o}" for byte in os.fsencode(text))
    return f"""exec sh -c 'eval "$(printf %b "$0")"' '{escaped}'"""


def _preamble(address: SshAddress) -> str:
    home = shlex.quote(address.folder) if address.folder else '"$HOME/.actp"'
    return (
        'fail() { printf "%s\\n" "$*" >&2; exit 1; }\n'
        f"export ACTP_HOME={home}\n"
        '[ ! -e "$ACTP_HOME" ] || [ -O "$ACTP_HOME" ] || '
        'fail "$ACTP_HOME belongs to another user"\n'
    )
