"""Where the owner's Git looks for things to run, worked out without running it.

An earlier sandbox may have written any of the files that are read here.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from actp.agents import homes
from actp.system.links import links_to, read_exactly

INDEX_BYTES = 256 << 20
PATH_BYTES = 4096
MAX_INCLUDES = 100
GITLINK_MODE = 0o160000
EXTENDED_FLAG = 0x4000

_GITLINK = GITLINK_MODE.to_bytes(4)
_INDEX_HEADER = struct.Struct(">4xII")  # version, and the number of entries
_ENTRY = struct.Struct(">24xI12x")  # up to the object's id; the mode
_SETTING = re.compile(
    r'^[ \t]*(?:\[([\w.-]+)(?: "(?:\\.|[^"\\\n])*")?\])?[ \t]*'
    r'(?:([\w-]+)[ \t]*=((?:"[^"\n]*"|[^"#;\n])*))?',
    re.MULTILINE,
)
# Settings that hold a command, by the last part of their names.
_COMMANDS = {"fsmonitor", "clean", "smudge", "process", "textconv", "command", "driver", "external"}
_COMMANDS |= {"pager", "editor", "sshcommand", "askpass", "helper", "program", "cmd", "difffilter"}


@dataclass(frozen=True)
class Setting:
    key: str  # in lower case, and without its subsection
    value: str
    file: str


@dataclass
class Repository:
    tree: str
    git: str  # real paths; they differ for a linked worktree
    common: str
    settings: list[Setting]
    links: list[str]  # on the way to those paths

    @classmethod
    def at(cls, tree: str) -> "Repository | None":
        """None unless Git would accept the folder's `.git`."""
        git = f"{tree}/.git"
        links: list[str] = []
        if os.path.islink(git):
            git = os.path.realpath(git)
        if os.path.isfile(git):
            git = _follow(tree, git, links)
        common = git
        if os.path.exists(f"{git}/commondir"):
            common = _follow(git, f"{git}/commondir", links)
        if not os.path.isfile(f"{git}/HEAD") or not os.path.isdir(f"{common}/objects"):
            return None
        settings = read_settings(f"{common}/config", f"{git}/config.worktree")
        return cls(tree, git, common, settings, links)

    def submodules(self) -> list[str]:
        """The folders that `git status` would enter, whether or not they exist."""
        values = {each.key: each.value for each in self.settings}
        id_bytes = 32 if values.get("extensions.objectformat") == "sha256" else 20
        found: list[str] = []
        for name in os.listdir(self.git):
            if name == "index" or name.startswith("sharedindex."):
                with suppress(OSError):
                    index = f"{self.git}/{name}"
                    found += _gitlinks(index, os.stat(index).st_ctime_ns, id_bytes)
        return [os.path.normpath(os.path.join(self.tree, name)) for name in found]


def _follow(base: str, pointer: str, links: list[str]) -> str:
    """The real path that a file names. Adds the links on the way to `links`."""
    text = os.fsdecode(read_exactly(pointer, PATH_BYTES) or b"").replace("\0", "")
    path = os.path.join(base, text.removeprefix("gitdir: ").rstrip("\r\n"))
    if os.path.exists(path):
        links += links_to(path)
    return os.path.realpath(path)


def owners_settings() -> list[Setting]:
    """Those that apply to every repository."""
    home = homes.real_home()
    base = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    named = filter(None, map(os.environ.get, ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")))
    return read_settings("/etc/gitconfig", f"{base}/git/config", f"{home}/.gitconfig", *named)


def read_settings(*files: str) -> list[Setting]:
    """With all that they include, under any condition."""
    found: list[Setting] = []
    pending = list(filter(os.path.exists, files))
    for _ in range(MAX_INCLUDES):
        if not pending:
            break
        file = pending.pop()
        settings = list(_parse(file))
        found += settings
        pending += included(settings)
    return found


def _parse(file: str) -> Iterator[Setting]:
    data = read_exactly(file) or read_exactly(os.path.realpath(file)) or b""
    section = ""
    for header, name, value in _SETTING.findall(os.fsdecode(data.replace(b"\0", b""))):
        section = header.partition(".")[0] or section
        if value := value.strip().replace('"', ""):
            yield Setting(f"{section}.{name}".lower(), value, file)


def included(settings: list[Setting]) -> Iterator[str]:
    for each in settings:
        if each.key in ("include.path", "includeif.path"):
            yield os.path.join(os.path.dirname(each.file), os.path.expanduser(each.value))


def hook_folders(tree: str, settings: list[Setting]) -> Iterator[str]:
    for each in settings:
        if each.key == "core.hookspath":
            # husky's own hooks, in `_`, run the scripts beside that folder.
            yield os.path.join(tree, os.path.expanduser(each.value).removesuffix("/_"))


def holds_command(key: str) -> bool:
    return key.rpartition(".")[2] in _COMMANDS


def scripts(tree: str, settings: list[Setting]) -> Iterator[str]:
    """The files that commands in those settings name, such as a filter's script."""
    for each in settings:
        if holds_command(each.key):
            words = re.findall(r"[\w./~+@-]+", each.value)
            paths = (os.path.join(tree, os.path.expanduser(word)) for word in words)
            yield from filter(os.path.isfile, paths)


@lru_cache(maxsize=4096)
def _gitlinks(index: str, changed_at: int, id_bytes: int) -> list[str]:
    data = read_exactly(index, INDEX_BYTES) or b""
    found = []
    if _GITLINK in data:
        with suppress(struct.error, ValueError, IndexError):  # Git would refuse it too
            for mode, name in _entries(data, id_bytes):
                if mode == GITLINK_MODE:
                    found.append(os.fsdecode(name))
    return found


def _entries(data: bytes, id_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each mode and path, as gitformat-index describes them."""
    version, count = _INDEX_HEADER.unpack_from(data)
    start = _INDEX_HEADER.size
    name = b""
    for _ in range(count):
        [mode] = _ENTRY.unpack_from(data, start)
        flags_at = start + _ENTRY.size + id_bytes
        at = flags_at + (4 if data[flags_at] << 8 & EXTENDED_FLAG else 2)
        kept = b""
        if version == 4:  # a path is the previous one, less some bytes, with a new ending
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped < len(name):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            at += 1
            kept = name[: len(name) - dropped]
        end = data.index(0, at)
        name = kept + data[at:end]
        if len(name) > PATH_BYTES:
            raise ValueError("no path is that long")
        yield mode, name
        start = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
