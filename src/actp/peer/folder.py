"""Where a node keeps its files, and how commands find one that runs."""

import hashlib
import re
from pathlib import Path

from actp.config.home import in_home
from actp.errors import ActpError

URL_FILE = "url"


def folder_of(name: str) -> Path:
    """Returns a folder that no other name has, even where the file system ignores case."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:40]
    return Path(in_home("peers", f"{safe_name}-{digest}"))


def _is_running(folder: Path) -> bool:
    import filelock

    if not (folder / URL_FILE).exists():
        return False
    try:
        with filelock.FileLock(folder / "lock", timeout=0, mode=0o600):
            return False  # it was killed, and its port may now be another's
    except filelock.Timeout:
        return True


def find_url(name: str | None) -> str:
    """Returns the API URL of the named node, or of the only one that runs. Raises ActpError."""
    folders = [folder_of(name)] if name else sorted(Path(in_home("peers")).glob("*"))
    running = [folder for folder in folders if _is_running(folder)]
    if len(running) > 1:
        names = ", ".join(folder.name.rpartition("-")[0] for folder in running)
        raise ActpError(f"several nodes run here ({names}); choose one with --name")
    if not running:
        which = f"node named {name}" if name else "node"
        raise ActpError(
            f"no {which} runs here. Start one with "
            f"`actp peer --name {name or 'NAME'}`, or give another's API with --url."
        )
    return (running[0] / URL_FILE).read_text()
