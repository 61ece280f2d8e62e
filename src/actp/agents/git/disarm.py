"""Finds the repositories that a sandbox can write, and sets aside what Git could run in them.

The same goes for agents' project settings. Only what is known to be harmless stays. Nothing is
deleted, and Git is not run.
"""

import hashlib
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from actp.agents import homes
from actp.agents.git.layout import holds_command
from actp.agents.guarded import NOTES
from actp.agents.listing import Listing, list_folder
from actp.system.links import READ_BYTES, exactly, inside, links_to, read_exactly

SET_ASIDE = ".set-aside-"
LOCK_TRIES = 10
LOCK_SECONDS = 0.005
NOT_YET_MADE = 0  # in place of the inode of a `.git` that only a placeholder holds

_SECTION = re.compile(r'\[([a-z]+)( "[^"\\\0]*")?\]', re.IGNORECASE)
_SETTING = re.compile(r"([a-z]+)[ \t]*=[ \t]*([^\\\0\r]*)", re.IGNORECASE)
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    r"|eol|precomposeunicode|sparsecheckout|sparsecheckoutcone)=.*"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)=.*"
    r"|(user\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)|submodule\.active)=.*"
    r"|(advice\.\w+|gc\.auto|core\.longpaths|remote\.mirror|lfs\.repositoryformatversion)=.*"
    r"|(commit|tag)\.gpgsign=false"
    r"|branch\.(merge|rebase)=.*|branch\.remote=(\w[\w-]*|\.)"
    r"|remote\.(fetch|tagopt|promisor|partialclonefilter)=.*"
    r"|(remote|submodule)\.url=((https?|ssh|git)://\w|\w[\w.-]*@\w[\w.-]*:[\w/~])\S*"
)
# Files by which Git finds commands. Settings are judged line by line, and pointers by their end.
_SETTINGS = ("config", "config.worktree")
_COMMANDS = re.compile(r"hooks/[^./]+|rebase-merge/[^/]+|(remotes|branches)/[^/]+")
_COMMAND_FOLDERS = ("hooks", "rebase-merge", "remotes", "branches")
_LOCAL_URL = re.compile(r"url[ \t]*=[ \t]*(file://)?[./][^\\\0\r]*")


@dataclass(frozen=True)
class Hazard:
    path: str
    content: str  # a digest of the file, or of one of its settings
    setting: str = ""  # the name of that one
    runs_unasked: bool = True  # by `git status` or the like; no honest tool keeps making these
    may_wait: bool = False  # for the turn's end: it runs nothing, and Git may be at work on it
    is_for_agents: bool = False

    def __str__(self) -> str:
        return f"{self.content} {self.path}"


class Place(NamedTuple):
    """A folder that could hold a hazard."""

    folder: str
    git: str  # the Git directory that it is or lies in, or ""
    listing: Listing

    def content_matters(self) -> bool:
        """Whether a hazard could arise here without a new name."""
        is_top = self.folder == self.git or bool(self.listing.names)
        return is_top or os.path.basename(self.folder).lower() in _COMMAND_FOLDERS


@dataclass
class Area:
    folders: list[str]  # the real paths that the sandbox can write
    covered: list[tuple[str, int]]  # Git directories there that it cannot, with their inodes
    untrusted: list[str]  # all that any sandbox may write
    settings: list[str] = field(default_factory=list)  # the names of agents' project settings
    read_only: list[str] = field(default_factory=list)
    owners_own: list[str] = field(default_factory=list)  # of those, what no running sandbox made

    def places(self, before_listing: Callable[[str], None] | None = None) -> Iterator[Place]:
        covered = dict(self.covered)
        pending = [(folder, "") for folder in self.folders]
        while pending:
            folder, git = pending.pop()
            try:
                if folder in covered and covered[folder] in (NOT_YET_MADE, os.lstat(folder).st_ino):
                    continue
                if before_listing:
                    before_listing(folder)
                listing = _list(folder)
            except OSError:
                continue
            if listing.names or folder.endswith("/.git"):
                git = folder if _is_git_directory(folder, listing.names) else git
            for each in listing.folders:
                pending.append((each, git))
            if git or listing.names:
                yield Place(folder, git, listing)

    def hazards(self, places: Iterable[Place]) -> Iterator[Hazard]:
        read_only = set(self.read_only)
        for folder, git, (_, names, folders) in places:
            with suppress(OSError):
                if git or (".git" in names and f"{folder}/.git" not in folders):
                    for path in _files_for_git(folder, git):
                        if path not in read_only:
                            yield from self._hazards_in(path, git)
                if names:
                    yield from self._hazards_for_agents(folder, names, read_only)

    def _hazards_for_agents(
        self, folder: str, names: Collection[str], read_only: Collection[str]
    ) -> Iterator[Hazard]:
        for name in self.settings:
            top = name.partition("/")[0]
            if top not in names or f"{folder}/{name}" in read_only or "/node_modules/" in folder:
                continue
            for path in _files_for_agents(f"{folder}/{top}", f"{folder}/{name}"):
                if os.path.islink(path):
                    content = f"link {os.readlink(path)}"
                elif self._repeats_the_owners(path, folder, name):
                    continue
                else:
                    content = f"{os.path.getsize(path)} {_read(path)}"
                yield Hazard(path, _digest(content), runs_unasked=False, is_for_agents=True)

    def _repeats_the_owners(self, path: str, project: str, name: str) -> bool:
        """Whether the owner's settings have the same file, as they do for a new worktree's."""
        rest = path.removeprefix(f"{project}/{name}")
        text = read_exactly(path) or b""
        originals = (each for each in self.owners_own if each.endswith(f"/{name}"))
        twins = (os.path.realpath(each) + rest for each in originals)
        return len(text) < READ_BYTES and text in map(read_exactly, twins)

    def _hazards_in(self, path: str, git: str) -> Iterator[Hazard]:
        name = path.removeprefix(f"{git}/").lower()
        if os.path.islink(path):  # Git would read, or write, wherever it leads
            with suppress(OSError):
                target = os.readlink(path)
                # With such a link, `git init` finds out whether the file system has links.
                is_trial = target == "testing" and bool(re.fullmatch(r"t\w{6}", name))
                yield Hazard(path, _digest(f"link {target}"), may_wait=is_trial)
        elif os.path.basename(name) == ".git":
            if not self._leads_to_checked(path, text := _read(path)):
                yield Hazard(path, _digest(text), may_wait=not text)
        elif name in _SETTINGS:
            for header, line in _unknown_settings(path, self.folders):
                yield _hazard_of_setting(path, header, line)
        elif name == "commondir":
            is_usual = os.path.basename(os.path.dirname(git)) == "worktrees"
            if (text := _read(path)) != "../..\n" or not is_usual:
                yield Hazard(path, _digest(text), may_wait=not text)
        elif _may_run(path):
            unasked = name.endswith("/post-index-change")
            is_empty = read_exactly(path, 1) == b""
            yield Hazard(path, _digest(_read(path)), runs_unasked=unasked, may_wait=is_empty)

    def _leads_to_checked(self, path: str, text: str) -> bool:
        """Whether a `.git` file names a folder that is checked too, or the owner's worktree."""
        if not (found := re.fullmatch(r"gitdir: ([^\0\r\n]+)\n?", text)):
            return False
        target = os.path.join(os.path.dirname(path), found[1])
        if any(links_to(target)):
            return False
        target = os.path.normpath(target)
        if any(inside(target, folder) for folder in self.folders):
            return os.path.basename(target) != ".git"  # its relative hooks would be the agent's
        trusted = not any(inside(target, folder) for folder in self.untrusted)
        return trusted and _read(f"{target}/gitdir").strip() == path

    def disarm(self, path: str, accepted: Collection[str]) -> None:
        """Sets a file aside. Of settings, the harmless and the `accepted` ones are put back."""
        name = os.path.basename(path)
        if name.lower() not in _SETTINGS or os.path.islink(path):
            set_aside(path)
            return
        with exactly(os.path.dirname(path)) as folder:
            _allow_owner(folder)
            _wait_for_git(f"{folder}/{name}")
            text = _read(path)
            kept = [
                (header, line)
                for header, line in _settings(text)
                if _is_harmless(path, header, line, self.folders)
                or str(_hazard_of_setting(path, header, line)) in accepted
            ]
            try:  # replaced in one step, since a Git that is at work may read it
                os.link(f"{folder}/{name}", _aside(folder, name), follow_symlinks=False)
                homes.put_file(folder, name, _format(kept), 0o644)
            except OSError:  # there are no hard links here, or the disk is full
                set_aside(path)
                homes.put_file(folder, name, _format(kept), 0o644)


def _wait_for_git(path: str) -> None:
    """Waits briefly for a `git config` under way, which would put the old settings back.

    It does not take the lock, since Git fails at once on one that is taken.
    """
    for _ in range(LOCK_TRIES):
        if not os.path.lexists(f"{path}.lock"):
            break
        time.sleep(LOCK_SECONDS)


def _hazard_of_setting(path: str, header: str, line: str) -> Hazard:
    section = _SECTION.fullmatch(header)
    setting = _SETTING.fullmatch(line)
    digest = _digest(header + line)
    if not section or not setting:
        return Hazard(path, digest)
    key = f"{section[1]}.{setting[1]}".lower()
    unasked = holds_command(key) or key.startswith("include")
    is_local_origin = key in ("remote.url", "submodule.url") and bool(_LOCAL_URL.fullmatch(line))
    return Hazard(path, digest, key, runs_unasked=unasked, may_wait=is_local_origin)


def harmless_settings(path: str) -> bytes:
    """What is known to be harmless of a repository's settings, wherever they are put."""
    return _format(each for each in _settings(_read(path)) if _is_harmless(path, *each, ()))


def _format(settings: Iterable[tuple[str, str]]) -> bytes:
    return os.fsencode("".join(f"{header}\n\t{line}\n" for header, line in settings))


def set_aside(path: str) -> None:
    """Renames a file so that Git ignores it. Raises OSError."""
    with exactly(os.path.dirname(path)) as folder:
        _allow_owner(folder)
        name = os.path.basename(path)
        os.rename(f"{folder}/{name}", _aside(folder, name))


def _aside(folder: str, name: str) -> str:
    return f"{folder}/{name[:199]}{SET_ASIDE}{secrets.token_hex(4)}"


def _allow_owner(folder: str) -> None:
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(folder, mode | stat.S_IRWXU)


def _list(folder: str) -> Listing:
    try:
        return list_folder(folder)
    except PermissionError:  # Git can still pass through a folder that cannot be listed
        with exactly(folder) as found:
            _allow_owner(found)
        return list_folder(folder)


def _files_for_git(folder: str, git: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        is_read = git or entry.name.lower() == ".git"
        if is_read and SET_ASIDE not in entry.name and not entry.is_dir(follow_symlinks=False):
            yield entry.path


def _files_for_agents(top: str, settings: str) -> Iterator[str]:
    """The files and links at or under `settings`, but for notes, packages and worktrees."""
    pending = [top if os.path.islink(top) else settings]
    while pending:
        path = pending.pop()
        name = os.path.basename(path)
        if SET_ASIDE in name or not os.path.lexists(path):
            continue
        if os.path.islink(path) or not os.path.isdir(path):
            if not name.endswith(NOTES):
                yield path
        elif name not in ("node_modules", "worktrees"):
            _list(path)  # which makes it readable
            pending += [entry.path for entry in os.scandir(path)]


def _is_git_directory(folder: str, names: Collection[str]) -> bool:
    """Whether Git could take it for one, under any name, or for the common part of one."""
    if "objects" in names and "refs" in names:
        return "head" in names or "worktrees" in names
    if "head" in names and "commondir" in names and not os.path.isdir(f"{folder}/commondir"):
        return True
    return folder.endswith("/.git")


def _may_run(path: str) -> bool:
    """Judges by the folder two above it, since the one between could pose as a Git directory."""
    git = os.path.dirname(os.path.dirname(path))
    name = path.removeprefix(f"{git}/").lower()
    if not _COMMANDS.fullmatch(name) or not _is_git_directory(git, _list(git).names):
        return False
    text = _read(path)
    if not name.startswith("rebase-merge/"):
        return True
    if name.endswith("/git-rebase-todo"):
        steps = r"(?:(?:pick|reword|edit|squash|fixup|drop) .*\n|#.*\n|\n)*"
        return len(os.fsencode(text)) >= READ_BYTES or not re.fullmatch(steps, text)
    return name.endswith("/strategy") and text.strip() not in ("ort", "recursive")


def _settings(text: str) -> Iterator[tuple[str, str]]:
    """Each line that is no header or comment, after its header."""
    header = ""
    for line in text.split("\n"):
        line = line.strip(" \t")
        if _SECTION.fullmatch(line):
            header = line
        elif line and not line.startswith(("#", ";")):
            yield header, line


def _unknown_settings(path: str, folders: Collection[str]) -> Iterator[tuple[str, str]]:
    text = _read(path)
    if len(os.fsencode(text)) >= READ_BYTES:
        yield "", "more than was read"
    for header, line in _settings(text):
        if not _is_harmless(path, header, line, folders):
            yield header, line


def _is_harmless(path: str, header: str, line: str, folders: Collection[str]) -> bool:
    section = _SECTION.fullmatch(header)
    setting = _SETTING.fullmatch(line)
    if not section or not setting:
        return False
    key = f"{section[1]}.{setting[1]}".lower()
    if key in ("core.worktree", "remote.url") and re.fullmatch(r"(/|\.\./)[\w./-]+", setting[2]):
        target = os.path.join(os.path.dirname(path), setting[2])
        is_exact = key == "core.worktree" or os.path.isabs(setting[2])
        within = any(inside(os.path.normpath(target), folder) for folder in folders)
        return is_exact and within and not any(links_to(target))
    return bool(_HARMLESS.fullmatch(f"{key}={setting[2]}"))


def _read(path: str) -> str:
    return os.fsdecode(read_exactly(path) or b"")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
