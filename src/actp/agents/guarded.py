"""The parts of a workspace that stay read-only in a sandbox, since they later run outside it."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from actp.agents.listing import list_folder
from actp.config.catalog import PROJECT_SETTINGS
from actp.system.bubblewrap import in_use
from actp.system.links import exactly, inside, read_exactly

PROJECT_DEPTH = 2  # how many folders below a workspace projects are looked for
MAX_PINS = 2000  # one a project; bubblewrap takes only so many arguments
INDEX_BYTES = 32 << 20
PLACEHOLDER_MODE = 0o1755  # the sticky bit tells an empty folder of ours from the user's
_NO_PLACEHOLDER = {"opencode.json", "opencode.jsonc"}  # OpenCode exits if one is a folder
_OPENCODE_IGNORES = ".opencode/.gitignore"  # and if this is missing and it cannot write it
_IGNORES_ITSELF = b".gitignore\n"
# In an index of the default format: a submodule's mode, then 34 bytes, then its path.
_GITLINK = re.compile(rb"\x00\x00\xe0\x00(?=.{34}([^\x00]{1,4096}))", re.DOTALL)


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


@dataclass
class Found:
    """Real paths in a workspace."""

    repositories: list[str] = field(default_factory=list)  # their Git directories
    read_only: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # Git would use these, if they were made


def find(workspace: str, programs: Iterable[str]) -> Found:
    """Finds the repositories, what their settings name, agents' settings and `programs`."""
    found = Found()
    read_only = list(programs)
    named: list[str] = []
    trees = []
    for project, names in _projects(workspace):
        read_only += [f"{project}/{each}" for each in PROJECT_SETTINGS if _top(each) in names]
        if ".git" in names:
            trees.append(project)
    for tree in _with_submodules(workspace, trees):
        git = f"{tree}/.git"
        if not os.path.islink(git) and os.path.isfile(f"{git}/HEAD"):
            found.repositories.append(git)
            named += _named_by_git(tree)
        elif os.path.isfile(git):  # it says where the repository is
            read_only.append(git)
        elif os.access(tree, os.R_OK) and not os.listdir(tree):  # a submodule, not checked out
            read_only.append(tree)

    def within(paths: list[str]) -> list[str]:
        real = map(os.path.realpath, paths)  # an agent may have left links to anywhere
        held = (path for path in real if path != workspace and inside(path, workspace))
        return [path for path in held if ".git" not in path.split(os.sep)[:-1]]

    found.read_only = list(filter(os.path.exists, within(read_only + named)))
    found.absent = [path for path in within(named) if not os.path.exists(path)]
    return found


def _top(name: str) -> str:
    return name.partition("/")[0]


def ancestors(workspace: str, paths: list[str]) -> list[str]:
    """The folders that hold `paths`. Renaming one would make room for a writable copy."""
    parents = {str(parent) for path in paths for parent in Path(path).parents}
    return [parent for parent in parents if parent != workspace and inside(parent, workspace)]


def _projects(workspace: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each folder down to PROJECT_DEPTH that has notable names, with those."""
    pending = [(workspace, PROJECT_DEPTH)]
    while pending:
        folder, depth = pending.pop()
        try:
            _, names, folders = list_folder(folder)
        except OSError:
            continue
        if names:
            yield folder, names
        if depth == 0:
            continue
        for path in folders:
            name = path.rpartition(os.sep)[2]
            if not name.startswith(".") and name != "node_modules":
                pending.append((path, depth - 1))


def _with_submodules(workspace: str, trees: list[str]) -> Iterator[str]:
    """Those working trees, and each folder that `git status` in one of them would enter."""
    pending = list(trees)
    seen = set(trees)
    while pending:
        yield (tree := pending.pop())
        pointer = os.fsdecode(read_exactly(f"{tree}/.git") or b".git").removeprefix("gitdir: ")
        index = os.path.normpath(os.path.join(tree, pointer.strip().replace("\0", ""), "index"))
        for name in _GITLINK.findall(read_exactly(index, INDEX_BYTES) or b""):
            path = os.path.join(tree, os.fsdecode(name))
            is_folder = os.path.isdir(path) and os.path.realpath(path) == path
            if is_folder and inside(path, workspace) and path not in seen:
                seen.add(path)
                pending.append(path)


def _named_by_git(project: str) -> Iterator[str]:
    """Where a repository's hooks and included settings really are."""
    git = f"{project}/.git"
    yield from (f"{git}/config", f"{git}/hooks")  # either may be a link
    with suppress(OSError), os.scandir(f"{git}/hooks") as hooks:
        yield from [hook.path for hook in hooks if hook.is_symlink()]
    config = os.fsdecode(read_exactly(f"{git}/config") or b"")
    for line in config.replace("\0", "").split("\n"):
        key, _, value = line.partition("=")
        path = os.path.expanduser(value.strip().strip('"'))
        if key.strip().lower() == "hookspath":
            # husky's own hooks, in `_`, run the scripts beside that folder.
            yield os.path.join(project, path.removesuffix("/_"))
        elif key.strip().lower() == "path":
            yield os.path.join(git, path)
