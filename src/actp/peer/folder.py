"""Where a node keeps its files, and how commands find one that runs."""

import hashlib
import re
from pathlib import Path

from actp.config.home import in_home
from actp.errors import ActpError

URL_FILE = "url"


def folder_of(name: str) -> Path:
    """Any name gives a folder of its own, also where the file system ignores case."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return Path(in_home("peers", f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}-{digest}"))


def find_url(name: str | None) -> str:
    """The API of the node with this name, or of the only one that runs. Raises ActpError."""
    import filelock

    running = []
    for folder in [folder_of(name)] if name else sorted(Path(in_home("peers")).glob("*")):
        if (folder / URL_FILE).exists():
            try:
                with filelock.FileLock(folder / "lock", timeout=0, mode=0o600):
                    continue  # it was killed, and its port may now be another's
            except filelock.Timeout:
                running.append(folder)
    if len(running) > 1:
        names = ", ".join(folder.name.rpartition("-")[0] for folder in running)
        raise ActpError(f"several nodes run here ({names}); choose one with --name")
    if not running:
        raise ActpError(
            f"no node{f' named {name}' if name else ''} runs here. Start one with "
            f"`actp peer --name {name or 'NAME'}`, or give another's API with --url."
        )
    return (running[0] / URL_FILE).read_text()
