"""The parts of a workspace that stay read-only in a sandbox, since they later run outside it."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from actp.agents.git import layout
from actp.agents.listing import list_folder
from actp.config.catalog import PROJECT_SETTINGS
from actp.system.links import inside, links_to
from actp.system.placeholders import Placeholders, is_ours

PROJECT_DEPTH = 2  # how many folders below a workspace projects are looked for
MAX_PINS = 2000  # one a project; bubblewrap takes only so many arguments
NOTES = (".md", ".mdc")  # among an agent's settings, these are for the model to read
_NO_PLACEHOLDER = {"opencode.json", "opencode.jsonc"}  # OpenCode exits if one is a folder
_OPENCODE_IGNORES = ".opencode/.gitignore"  # and if this is missing and it cannot write it
_IGNORES_ITSELF = ".gitignore\n"


@dataclass
class Found:
    """Real paths in one workspace."""

    workspace: str
    makes_placeholders: bool
    repositories: set[str] = field(default_factory=set)  # their Git directories
    read_only: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)  # on the way to those
    placeholders: Placeholders = field(default_factory=dict)

    def pinned(self) -> set[str]:
        """The folders that hold all those. Renaming one would make room for a writable copy."""
        paths = self.repositories | self.read_only | self.links
        return {parent for path in paths for parent in self._ancestors(path)}

    def protect(self, path: str) -> str:
        """Adds what exists of the way to `path`. Returns its real path if that is ours to guard."""
        real = os.path.realpath(path)  # an agent may have left links to anywhere
        if real != path:
            try:
                self.links.update(filter(self.guards, links_to(path)))
            except RecursionError:  # a loop, which leads nowhere
                return ""
        if not self.guards(real):
            return ""
        if os.path.exists(real):
            self.read_only.add(real)
        return real

    def hold(self, path: str, text: str | None = None) -> None:
        """Like `protect`, with a placeholder if it is missing: a folder, or a file with `text`."""
        if (real := self.protect(path)) and self._reserve(real, text):
            self.read_only.add(real)

    def cover(self, git: str) -> None:
        """Adds a Git directory, unless it is outside the workspace or lies in another."""
        if self.guards(git) and self.repositories.isdisjoint(self._ancestors(git)):
            self.read_only.discard(git)
            self.repositories.add(git)

    def hold_repository(self) -> None:
        """Keeps the top of a workspace that is no repository from becoming one of the agent's."""
        git = f"{self.workspace}/.git"
        if os.path.islink(git) or os.path.isfile(git):
            self.hold(git)
        elif self._reserve(git, None):
            self.repositories.add(git)
        # Past an empty `.git`, Git would take the folder itself for a bare repository.
        if os.path.isfile(f"{self.workspace}/HEAD"):
            self.hold(f"{self.workspace}/hooks")
            for name, text in (("commondir", ".\n"), ("config", ""), ("config.worktree", "")):
                self.hold(f"{self.workspace}/{name}", text)
        else:
            self.hold(f"{self.workspace}/commondir")  # no repository has a folder of that name

    def _reserve(self, real: str, text: str | None) -> bool:
        """Plans the placeholders that `real` needs. Returns whether it will then exist."""
        way = [real, *self._ancestors(real)]
        nearest = next(filter(os.path.lexists, way), self.workspace)
        if nearest != real:
            if not self.makes_placeholders:
                return False
            if not os.path.isdir(nearest):
                self.protect(nearest)
                return False
            if not _may_write(nearest):
                return False
        for path in way:
            if not os.path.lexists(path) or is_ours(path):
                self.placeholders[path] = text if path == real else None
        return True

    def guards(self, real: str) -> bool:
        """What lies in a `.git` is covered with the whole of that."""
        below = real.removeprefix(self.workspace)
        return bool(below) and inside(real, self.workspace) and "/.git/" not in below

    def _ancestors(self, path: str) -> Iterator[str]:
        while len(path := os.path.dirname(path)) > len(self.workspace):
            yield path


def _may_write(folder: str) -> bool:
    """Also if an agent could change its mode."""
    if sys.platform != "linux" or os.statvfs(folder).f_flag & os.ST_RDONLY:
        return False
    return os.access(folder, os.W_OK) or os.stat(folder).st_uid == os.geteuid()


def find(
    workspace: str, programs: Iterable[str], settings: Collection[str], *, is_copy: bool = False
) -> Found:
    """Finds the repositories, what their settings name, agents' settings and `programs`.

    The names in `settings` are held at the top. A copy gets no placeholders, since no Git or agent
    outside a sandbox uses what is in it.
    """
    found = Found(workspace, makes_placeholders=not is_copy)
    for path in programs:
        found.protect(path)
    for name in set(settings) - _NO_PLACEHOLDER:
        found.hold(f"{workspace}/{name}")
    if ".opencode" in settings:
        found.hold(f"{workspace}/{_OPENCODE_IGNORES}", _IGNORES_ITSELF)
    trees = []
    for project, names in _projects(workspace):
        for name in PROJECT_SETTINGS:
            if name.partition("/")[0] in names:
                _protect_links_in(found, found.protect(f"{project}/{name}"))
        if ".git" in names:
            trees.append(project)
    if is_copy:
        if os.path.isdir(f"{workspace}/.git"):
            found.cover(f"{workspace}/.git")
        return found
    if not layout.Repository.at(workspace):
        found.hold_repository()
        trees += _enclosing_tree(workspace)
    _add_repositories(found, trees)
    return found


def usual_placeholders(workspace: str) -> Placeholders:
    """Those that a sandbox of any server may have left, whatever the repositories there."""
    names = {*PROJECT_SETTINGS, *map(os.path.dirname, PROJECT_SETTINGS), ".git", "commondir"}
    folders: Placeholders = {f"{workspace}/{name}": None for name in names if name}
    return folders | {f"{workspace}/{_OPENCODE_IGNORES}": _IGNORES_ITSELF}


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


def _enclosing_tree(folder: str) -> list[str]:
    while folder != os.sep:
        if layout.Repository.at(folder := os.path.dirname(folder)):
            return [folder]
    return []


def _add_repositories(found: Found, trees: list[str]) -> None:
    """Those of `trees`, and of each folder that `git status` in one of them would enter."""
    everywhere = layout.owners_settings() if trees else []
    pending = list(trees)
    seen = set(trees)
    while pending:
        repository = layout.Repository.at(pending.pop())
        if not repository:
            continue
        _add_repository(found, repository, everywhere)
        for path in filter(found.guards, repository.submodules()):
            if os.path.realpath(path) != path or not layout.Repository.at(path):
                found.hold(path)  # it is not checked out, and the agent must not do that
            elif path not in seen:
                seen.add(path)
                pending.append(path)


def _add_repository(
    found: Found, repository: layout.Repository, everywhere: list[layout.Setting]
) -> None:
    tree = repository.tree
    if repository.git != f"{tree}/.git":  # it is a link, or a file that says where to look
        found.protect(f"{tree}/.git")
        found.links.update(filter(found.guards, repository.links))
    found.cover(repository.common)
    found.cover(repository.git)
    settings = [*everywhere, *repository.settings]
    hooks = f"{repository.common}/hooks"
    for path, text in ((hooks, None), (f"{repository.common}/config", "")):
        if os.path.islink(path):
            found.hold(path, text)
    _protect_links_in(found, hooks)
    for folder in layout.hook_folders(tree, settings):
        found.hold(folder)
        _protect_links_in(found, folder)
    for file in layout.included(settings):
        found.hold(file, "")
    for file in layout.scripts(tree, settings):
        found.protect(file)


def _protect_links_in(found: Found, folder: str) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and not entry.name.endswith(NOTES):
                found.hold(entry.path)
