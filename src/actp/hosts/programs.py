"""On the host: which tools it lacks, linking those that were uploaded, and removing old uploads."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from actp.errors import ActpError
from actp.hosts.layout import in_programs
from actp.hosts.probe import numbers
from actp.hosts.server import link

TIMEOUT_SECONDS = 20
ABANDONED_SECONDS = 3600  # until then, an upload that was never linked may be another laptop's
USED_FILE = ".used"


class _Need(NamedTuple):
    oldest: tuple[int, ...]
    commands: tuple[str, ...]


_NEEDS = {"node": _Need((22,), ("node", "npm", "npx")), "git": _Need((2, 34), ("git",))}


def missing_tools(search_path: str) -> list[str]:
    """Those that are not on the agents' PATH, or too old. A private one gives way to the host's."""
    private = in_programs("bin")
    folders = search_path.split(os.pathsep)
    hosts_own = os.pathsep.join(each for each in folders if Path(each) != Path(private).resolve())
    missing = []
    for name, need in _NEEDS.items():
        if _satisfies(need, hosts_own):
            for command in need.commands:
                Path(private, command).unlink(missing_ok=True)
        elif not _satisfies(need, private):
            missing.append(name)
    return missing


def link_tools(uploaded: Mapping[str, str]) -> list[str]:
    """Puts actp and these tools on the server's PATH. Returns a warning for any that fails."""
    os.makedirs(in_programs("bin"), 0o700, exist_ok=True)
    link("../current/bin/actp", in_programs("bin", "actp"))
    warnings = []
    for name, folder in uploaded.items():
        if not _satisfies(_NEEDS[name], os.path.join(folder, "bin")):
            shutil.rmtree(folder)
            warnings.append(f"The private {name} does not run there. Install one on the host.")
            continue
        for command in _NEEDS[name].commands:
            link(os.path.join(folder, "bin", command), in_programs("bin", command))
    return warnings


def remove_unused() -> None:
    """Deletes the uploads that no link leads to and that no process was started from."""
    programs = Path(in_programs()).resolve()
    links = [programs / "current/bin", programs / "current/bin/python", *programs.glob("bin/*")]
    linked = " ".join(str(each.resolve()) for each in links)
    running = " ".join(
        " ".join([process.info["exe"] or "", *(process.info["cmdline"] or [])])
        for process in psutil.process_iter(["exe", "cmdline"])
    )
    for folder in programs.iterdir():
        if not re.fullmatch(r"(actp|python|node|git)-[0-9a-f]+", folder.name):
            continue
        if f"/{folder.name}/" in linked:
            (folder / USED_FILE).touch()
        elif f"/{folder.name}/" not in running and _is_finished_with(folder):
            shutil.rmtree(folder, ignore_errors=True)


def remove_all() -> None:
    """Raises ActpError."""
    try:
        shutil.rmtree(in_programs())
    except OSError as error:
        raise ActpError(f"cannot remove {error.filename}: {error.strerror}") from None


def _is_finished_with(folder: Path) -> bool:
    return (folder / USED_FILE).exists() or time.time() - folder.stat().st_ctime > ABANDONED_SECONDS


def _satisfies(need: _Need, search_path: str) -> bool:
    found = [shutil.which(command, path=search_path) for command in need.commands]
    if not all(found):
        return False
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            [str(found[0]), "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
        return numbers(done.stdout.decode(errors="replace")) >= need.oldest
    return False
