"""Where a server keeps its copies. The core tells a copy and its owner by the path alone.

    copies/AREA/NAME           a copy's folder, in which agents work
    copies/AREA/.stores/NAME   its objects and state, which no sandboxed agent can write

Each user has two areas. What is in the sandboxed one is only ever used in a sandbox.
"""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from actp.config.home import in_home
from actp.config.names import short_name
from actp.config.writing import locked, write_private

STORES = ".stores"
_SANDBOXED = ".sandboxed"
_OWN = "_"  # begins the name of a user's own copy of a workspace, and no name from `name_for`
_OF_WORKSPACE = re.compile(r"(?:_.*-|job-.*_)([0-9a-f]{12})")  # an own copy, or a job's

is_name = re.compile(r"[a-z0-9_][a-z0-9_-]{0,79}").fullmatch
is_name_of_job = re.compile(r"job-[0-9a-f]{8}(_[0-9a-f]{12})?").fullmatch


def root() -> str:
    return os.path.realpath(in_home("copies"))


def name_for(title: str, identity: str) -> str:
    """A name that people recognise by `title`, and that differs for each `identity`."""
    return f"{short_name(title, 'folder')}-{digest(identity)}"


def digest(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:12]


def identity(path: Path) -> str:
    """The random text in that file, which the first call makes. Raises ActpError."""
    with suppress(FileNotFoundError):
        return path.read_text()
    with locked(str(path)):
        if not path.exists():
            write_private(str(path), secrets.token_hex(16))
        return path.read_text()


def area(root: str, user: str, *, sandboxed: bool) -> str:
    return os.path.join(root, name_for(user, user) + (_SANDBOXED if sandboxed else ""))


def own_copy(area: str, workspace: str) -> str:
    """Where the area's user has their own copy of the workspace with that real path."""
    return os.path.join(area, _OWN + name_for(os.path.basename(workspace), workspace))


def is_own_copy(folder: str) -> bool:
    return os.path.basename(folder).startswith(_OWN)


def is_of_client(folder: str) -> bool:
    """Whether it is the copy that `--here` keeps in step with a client's folder."""
    return bool(folder) and not (is_own_copy(folder) or is_name_of_job(os.path.basename(folder)))


def job_copy(area: str, job: str, workspace_digest: str) -> str:
    """`workspace_digest` is "" for a job that starts from a client's folder."""
    return os.path.join(area, f"job-{job}_{workspace_digest}".rstrip("_"))


def workspace_digest(folder: str) -> str:
    """The `digest` of the real path of the workspace that a copy comes from, or ""."""
    found = _OF_WORKSPACE.fullmatch(os.path.basename(folder))
    return found[1] if found else ""


def holding(root: str, path: str) -> str:
    """The folder of the copy that a real path lies in, or ""."""
    if not (root and path.startswith(root + os.sep)):
        return ""
    names = path[len(root) + 1 :].split(os.sep)[:2]
    is_copy = len(names) == 2 and not names[0].startswith(".") and is_name(names[1])
    return os.path.join(root, *names) if is_copy else ""


def is_sandboxed(folder: str) -> bool:
    return os.path.dirname(folder).endswith(_SANDBOXED)


def store_of(folder: str) -> str:
    parent, name = os.path.split(folder)
    return os.path.join(parent, STORES, name)


def objects_of(folder: str) -> str:
    """Git in the copy reads these."""
    return os.path.join(store_of(folder), "store", "objects")
