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


def hold_places(workspace: str, names: Iterable[str]) -> None:
    """Only what exists can be made read-only. An empty folder is invisible to Git."""
    for path in _places(workspace, names):
        # If this fails, it exists, or the agent could not make it either.
        with suppress(OSError), _at(path) as name:
            os.mkdir(name, PLACEHOLDER_MODE)
    with suppress(OSError), _at(os.path.join(workspace, _OPENCODE_IGNORES)) as name:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, PLACEHOLDER_MODE), "wb") as file:
            file.write(_IGNORES_ITSELF)


def free_places(workspace: str) -> None:
    """Remove the placeholders. One that the user has since written in is theirs.

    Removing a folder unmounts it in every sandbox, so while one runs there, this does nothing.
    """
    with suppress(OSError):
        if in_use(workspace):
            return
    ignores = os.path.join(workspace, _OPENCODE_IGNORES)
    for path in [ignores, *reversed(_places(workspace, PROJECT_SETTINGS))]:
        with suppress(OSError), exactly(path) as found, _at(path) as name:
            if (mode := os.stat(found).st_mode) & stat.S_ISVTX:
                os.chmod(found, stat.S_IMODE(mode) & ~stat.S_ISVTX)
                if path != ignores:
                    os.rmdir(name)
                elif read_exactly(path) == _IGNORES_ITSELF:
                    os.unlink(name)


@contextmanager
def _at(path: str) -> Iterator[str]:
    """A name with which to make or remove `path`, and nothing that a link leads to."""
    with exactly(os.path.dirname(path)) as folder:
        yield os.path.join(folder, os.path.basename(path))


def _places(workspace: str, names: Iterable[str]) -> list[str]:
    """Parents first."""
    paths = [os.path.join(workspace, name) for name in set(names) - _NO_PLACEHOLDER]
    return sorted([*paths, *above(workspace, paths)])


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
    with suppress(OSError), _at(f"{git}/hooks") as hooks:
        os.mkdir(hooks)
    yield from (f"{git}/{name}" for name in _GIT_SETTINGS)
    for pattern in ("modules/*/HEAD", "modules/*/*/HEAD", "worktrees/*/HEAD"):
        for head in glob.glob(pattern, root_dir=git):
            if os.path.basename(other := os.path.dirname(head)) != "logs":
                yield from _git_settings(f"{git}/{other}")


def _hook_folders(project: str) -> list[str]:
    """Where `core.hooksPath` has moved the hooks, as husky does. Its last value counts."""
    lines = os.fsdecode(read_exactly(f"{project}/.git/config") or b"").replace("\0", "").split("\n")
    entries = (line.partition("=") for line in lines)
    values = [value for key, _, value in entries if key.strip().lower() == "hookspath"]
    # husky's own hooks, in `_`, run the scripts beside that folder.
    return [os.path.join(project, v.strip().strip('"').removesuffix("/_")) for v in values[-1:]]
