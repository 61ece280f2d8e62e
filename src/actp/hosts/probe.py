"""Asks a host what it is, which Python it has, and which actp."""

import re
from typing import NamedTuple

from actp.errors import ActpError
from actp.hosts.layout import BUILD_FILE
from actp.hosts.shell import Shell

OLDEST_GLIBC = (2, 17)
_PROCESSORS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_NETWORK_DISKS = "nfs*|cifs|smb*|lustre|gpfs|afs|ceph|beegfs|fhgfs|glusterfs|panfs"

# The libraries must have wheels for a Python, so one that is newer than these is passed over.
_PYTHON_CHECK = """\
import os, sys, sysconfig, asyncio, ctypes, sqlite3, ssl, venv, zlib
assert (3, 11) <= sys.version_info[:2] <= (3, 14) and sys.implementation.name == "cpython"
assert sys.maxsize > 2**32 and not sysconfig.get_config_var("Py_GIL_DISABLED")
print("python_version=%d.%d" % sys.version_info[:2])
print("python=" + os.path.realpath(sys.executable))
print("processor=" + os.uname().machine)
"""

_SYSTEM = """\
echo "system=$(uname -s)"
echo "processor=$(uname -m)"
echo "glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null)"
echo "musl=$(ls /lib/ld-musl-* 2>/dev/null | head -n 1)"
echo "macos=$(sw_vers -productVersion 2>/dev/null)"
case $(uname -s) in Linux|Darwin) ;; *) exit 0;; esac
"""

_FOLDER = f"""\
other="Name a folder on another disk of that machine with --folder."
disk=$ACTP_HOME
while [ ! -d "$disk" ]; do disk=$(dirname "$disk"); done
[ -f "$ACTP_HOME/actp.yaml" ] || case $(stat -f -c %T "$disk" 2>/dev/null) in {_NETWORK_DISKS})
    fail "$ACTP_HOME is on a network disk, where sessions cannot be stored safely. $other";;
esac
umask 077
trial=$ACTP_HOME/programs/trial-$$
mkdir -p "$ACTP_HOME/programs" && echo '#!/bin/sh' > "$trial" ||
    {{ rm -f "$trial"; fail "Cannot write in $ACTP_HOME. $other"; }}
chmod +x "$trial"; "$trial" 2>/dev/null; code=$?; rm -f "$trial"
[ $code = 0 ] || fail "No program may run from $ACTP_HOME. $other"
cd "$ACTP_HOME/programs" && echo "programs=$(pwd -P)"
"""

_PROGRAMS = f"""\
echo "build=$(cat current/{BUILD_FILE} 2>/dev/null)"
current/bin/python -I -c 'import actp' 2>/dev/null && echo "current=$(cd current && pwd -P)"
for name in current/bin/python python3 python3.14 python3.13 python3.12 python3.11 \\
        /usr/local/bin/python3 /opt/homebrew/bin/python3; do
    # On macOS this one is too old, or else opens a window that offers to install it.
    [ "$(uname -s) $(command -v $name)" = "Darwin /usr/bin/python3" ] && continue
    $name -I -c '{_PYTHON_CHECK}' 2>/dev/null && break
done
exit 0
"""


class Host(NamedTuple):
    system: str  # "linux", "musl" (a Linux with no glibc) or "macos"
    release: tuple[int, ...]  # of glibc, or of macOS
    processor: str  # "x86_64" or "aarch64"
    programs: str  # the folder for our uploads
    python: str  # the path of one that will do, or ""
    python_version: str
    build: str  # of the actp in use, or ""
    current: str  # that actp's folder, or "" if it does not run

    @property
    def summary(self) -> str:
        system = "macOS" if self.system == "macos" else "Linux"
        python = f"Python {self.python_version}" if self.python else "no Python 3.11 or newer"
        return f"{system} on {self.processor}, with {python}"


def probe(shell: Shell) -> Host:
    """Raises ActpError, also for a host that actp cannot run on."""
    output = shell.run(_SYSTEM + _FOLDER + _PROGRAMS)
    facts = dict(line.split("=", 1) for line in output.splitlines() if "=" in line)
    if facts["system"] not in ("Linux", "Darwin") or facts["processor"] not in _PROCESSORS:
        raise ActpError(
            f"{shell.host} is {facts['system']} on {facts['processor']}. `actp up` sets up Linux "
            "and macOS, on x86-64 and 64-bit Arm. Elsewhere, install actp by hand and run "
            "`actp init`."
        )
    system = "macos" if facts["system"] == "Darwin" else "linux"
    if system == "linux" and facts["musl"] and not facts["glibc"]:
        system = "musl"
    release = numbers(facts["macos"] or facts["glibc"])[:2]
    if system == "linux" and release < OLDEST_GLIBC:
        found = facts["glibc"] or "a C library that is neither glibc nor musl"
        raise ActpError(f"{shell.host} has {found}, and actp needs glibc 2.17 or newer.")
    return Host(
        system=system,
        release=release,
        processor=_PROCESSORS[facts["processor"]],
        programs=facts["programs"],
        python=facts.get("python", ""),
        python_version=facts.get("python_version", ""),
        build=facts["build"],
        current=facts.get("current", ""),
    )


def numbers(text: str) -> tuple[int, ...]:
    """The first version in `text`, such as (2, 36) in "glibc 2.36"."""
    found = re.search(r"\d+(\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()
