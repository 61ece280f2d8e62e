"""The parts of a workspace that stay read-only in a sandbox, since they later run outside it."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actp.config.catalog import PROJECT_SETTINGS
from actp.system.bubblewrap import in_use
from actp.system.links import exactly, inside, read_exactly

PROJECT_DEPTH = 2  # how many folders below a workspace projects are looked for
MAX_MOUNTS = 2000  # four a repository; bubblewrap's time grows with their square
PLACEHOLDER_MODE = 0o1755  # the sticky bit tells an empty folder of ours from the user's
_NO_PLACEHOLDER = {"opencode.json", "opencode.jsonc"}  # OpenCode exits if one is a folder
_OPENCODE_IGNORES = ".opencode/.gitignore"  # and if this is missing and it cannot write it
_IGNORES_ITSELF = b".gitignore\n"
_GIT_SETTINGS = ("config", "config.worktree", "commondir", "hooks")


def create_placeholders(workspace: str, names: Iterable[str]) -> None:
    """Creates an empty folder for each missing name, so that it can be mounted read-only.

    Git does not list empty folders.
    """
    for path in _placeholder_paths(workspace, names):
        # If this fails, it exists, or the agent could not make it either.
        with suppress(OSError), _no_follow(path) as name:
            os.mkdir(name, PLACEHOLDER_MODE)
    with suppress(OSError), _no_follow(os.path.join(workspace, _OPENCODE_IGNORES)) as name:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, PLACEHOLDER_MODE), "wb") as file:
            file.write(_IGNORES_ITSELF)


def remove_placeholders(workspace: str) -> None:
    """Remove the placeholders. One that the user has since written in is theirs.

    Removing a folder unmounts it in every sandbox, so while one runs there, this does nothing.
    """
    with suppress(OSError):
        if in_use(workspace):
            return
    ignores = os.path.join(workspace, _OPENCODE_IGNORES)
    for path in [ignores, *reversed(_placeholder_paths(workspace, PROJECT_SETTINGS))]:
        with suppress(OSError), exactly(path) as found, _no_follow(path) as name:
            mode = os.stat(found).st_mode
            if not mode & stat.S_ISVTX:
                continue
            os.chmod(found, stat.S_IMODE(mode) & ~stat.S_ISVTX)
            if path != ignores:
                os.rmdir(name)
            elif read_exactly(path) == _IGNORES_ITSELF:
                os.unlink(name)


@contextmanager
def _no_follow(path: str) -> Iterator[str]:
    """Yields an alias for creating or removing `path`. Raises OSError if a parent is a link."""
    with exactly(os.path.dirname(path)) as folder:
        yield os.path.join(folder, os.path.basename(path))


def _placeholder_paths(workspace: str, names: Iterable[str]) -> list[str]:
    """The placeholders for `names` and the folders that hold them, parents first."""
    paths = [os.path.join(workspace, name) for name in set(names) - _NO_PLACEHOLDER]
    return sorted([*paths, *ancestors(workspace, paths)])


def find(workspace: str, programs: Iterable[str]) -> list[str]:
    """The real paths in it to make read-only: Git's and agents' settings, and `programs`."""
    read_only = list(programs)
    for project, names in _projects(workspace, PROJECT_DEPTH):
        for setting in PROJECT_SETTINGS:
            if setting.partition("/")[0] in names:
                read_only.append(f"{project}/{setting}")
        if ".git" not in names:
            continue
        git = f"{project}/.git"
        if os.path.isdir(git):
            read_only += _git_settings(git)
            read_only += _hook_folders(project)
        else:
            read_only.append(git)  # a file that says where the repository is
    real = map(os.path.realpath, read_only)  # an agent may have left links to anywhere
    return [p for p in real if p != workspace and inside(p, workspace) and os.path.exists(p)]


def ancestors(workspace: str, paths: list[str]) -> list[str]:
    """The folders that hold `paths`. Renaming one would make room for a writable copy."""
    parents = {str(parent) for path in paths for parent in Path(path).parents}
    return [parent for parent in parents if parent != workspace and inside(parent, workspace)]


def _projects(folder: str, depth: int) -> Iterator[tuple[str, set[str]]]:
    """Yields each folder down to `depth`, with the names in it."""
    with suppress(OSError):
        entries = list(os.scandir(folder))
        yield folder, {entry.name for entry in entries}
        if depth == 0:
            return
        for entry in entries:
            skipped = entry.name.startswith(".") or entry.name == "node_modules"
            if not skipped and entry.is_dir(follow_symlinks=False):
                yield from _projects(entry.path, depth - 1)


def _git_settings(git: str) -> Iterator[str]:
    if os.path.realpath(git) != git:
        return
    with suppress(OSError), _no_follow(f"{git}/hooks") as hooks:
        os.mkdir(hooks)
    yield from (f"{git}/{name}" for name in _GIT_SETTINGS)
    for pattern in ("modules/*/HEAD", "modules/*/*/HEAD", "worktrees/*/HEAD"):
        for head in glob.glob(pattern, root_dir=git):
            nested = os.path.dirname(head)
            if os.path.basename(nested) != "logs":
                yield from _git_settings(f"{git}/{nested}")


def _hook_folders(project: str) -> list[str]:
    """Where `core.hooksPath` has moved the hooks, as husky does. Its last value counts."""
    config = os.fsdecode(read_exactly(f"{project}/.git/config") or b"")
    lines = config.replace("\0", "").split("\n")
    entries = (line.partition("=") for line in lines)
    values = [value for key, _, value in entries if key.strip().lower() == "hookspath"]
    if not values:
        return []
    folder = values[-1].strip().strip('"')
    # husky's own hooks, in `_`, run the scripts beside that folder.
    return [os.path.join(project, folder.removesuffix("/_"))]
