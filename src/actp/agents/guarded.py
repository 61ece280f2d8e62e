"""The parts of a workspace that stay read-only in a sandbox, since they later run outside it."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from actp.config.catalog import PROJECT_SETTINGS
from actp.system.bubblewrap import inside

PROJECT_DEPTH = 2  # how many folders below a workspace projects are looked for
PLACEHOLDER_MODE = 0o1755  # the sticky bit tells an empty folder of ours from the user's
_NO_PLACEHOLDER = {"opencode.json", "opencode.jsonc"}  # OpenCode exits if one is a folder
_OPENCODE_IGNORES = ".opencode/.gitignore"  # and if this is missing and it cannot write it
_GIT_SETTINGS = ("config", "config.worktree", "commondir", "hooks")


def hold_places(workspace: str, names: Iterable[str]) -> None:
    """Only what exists can be made read-only. An empty folder is invisible to Git."""
    for path in _places(workspace, names):
        with suppress(OSError):  # it exists, or the agent could not make it either
            os.mkdir(path, PLACEHOLDER_MODE)
    for path in _exact(workspace, [_OPENCODE_IGNORES]):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(OSError), open(os.open(path, flags, PLACEHOLDER_MODE), "w") as file:
            file.write(".gitignore\n")


def free_places(workspace: str) -> None:
    """Call it once no sandbox has this workspace: removing a folder unmounts it in them."""
    files, folders = _exact(workspace, [_OPENCODE_IGNORES]), _places(workspace, PROJECT_SETTINGS)
    for path in [*files, *reversed(folders)]:
        with suppress(OSError):
            if os.lstat(path).st_mode & stat.S_ISVTX:
                (os.unlink if path in files else os.rmdir)(path)


def _places(workspace: str, names: Iterable[str]) -> list[str]:
    """Parents first."""
    paths = _exact(workspace, set(names) - _NO_PLACEHOLDER)
    return sorted([*paths, *above(workspace, paths)])


def _exact(workspace: str, names: Iterable[str]) -> list[str]:
    """The paths of those that are not reached through a link."""
    paths = (os.path.join(workspace, name) for name in names)
    return [path for path in paths if os.path.realpath(path) == path]


def find(workspace: str, programs: Iterable[str]) -> list[str]:
    """The real paths in it to make read-only: Git's and agents' settings, and `programs`."""
    read_only = list(programs)
    for project, names in _projects(workspace, PROJECT_DEPTH):
        read_only += [f"{project}/{n}" for n in PROJECT_SETTINGS if n.partition("/")[0] in names]
        if ".git" not in names:
            continue
        if os.path.isdir(git := f"{project}/.git"):
            read_only += _git_settings(git)
            read_only += _hook_folders(project)
        else:
            read_only.append(git)  # a file that says where the repository is
    real = map(os.path.realpath, read_only)  # an agent may have left links to anywhere
    return [p for p in real if p != workspace and inside(p, workspace) and os.path.exists(p)]


def above(workspace: str, paths: list[str]) -> list[str]:
    """The folders that hold `paths`. Renaming one would make room for a writable copy."""
    parents = {str(parent) for path in paths for parent in Path(path).parents}
    return [parent for parent in parents if parent != workspace and inside(parent, workspace)]


def _projects(folder: str, depth: int) -> Iterator[tuple[str, set[str]]]:
    with suppress(OSError):
        entries = list(os.scandir(folder))
        yield folder, {entry.name for entry in entries}
        for entry in entries if depth else ():
            skipped = entry.name.startswith(".") or entry.name == "node_modules"
            if not skipped and entry.is_dir(follow_symlinks=False):
                yield from _projects(entry.path, depth - 1)


def _git_settings(git: str) -> Iterator[str]:
    if os.path.realpath(git) != git:
        return
    with suppress(OSError):
        os.mkdir(f"{git}/hooks")
    yield from (f"{git}/{name}" for name in _GIT_SETTINGS)
    for pattern in ("modules/*/HEAD", "modules/*/*/HEAD", "worktrees/*/HEAD"):
        for head in glob.glob(pattern, root_dir=git):
            if os.path.basename(other := os.path.dirname(head)) != "logs":
                yield from _git_settings(f"{git}/{other}")


def _hook_folders(project: str) -> Iterator[str]:
    """Where `core.hooksPath` has moved the hooks, as husky does."""
    path = f"{project}/.git/config"
    if not os.path.isfile(path):
        return
    with suppress(OSError), open(path, errors="replace") as config:
        for line in config:
            key, _, value = line.partition("=")
            if key.strip().lower() == "hookspath" and "\0" not in value:
                # husky's own hooks, in `_`, run the scripts beside that folder.
                yield os.path.join(project, value.strip().strip('"').removesuffix("/_"))
