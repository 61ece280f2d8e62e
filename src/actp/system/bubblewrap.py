"""The command that runs a program in a sandbox. Only Linux has one."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import actp
from actp.errors import ActpError
from actp.system import routes, syscalls
from actp.system.links import inside, links_to
from actp.system.placeholders import Placeholders

HOME = "/actp/home"
OWNERS_GIT = "/actp/git"
RUN_SOCKETS = "/actp/run"
USER = "agent"
SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
STAND_IN_FOR_ROOT = 1000  # Codex's own sandbox fails for uid 0

_PINS = "/actp/pins"
_START = "import sys; sys.path.append(sys.argv.pop(1)); from actp.system.confine import *; main()"
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-uts", "--unshare-cgroup-try"),
    *("--new-session", "--die-with-parent", "--cap-drop", "ALL"),
)


@dataclass(frozen=True, order=True)
class Cover:
    """A mount over a path in a writable folder. Both are real paths."""

    path: str
    source: str
    mode: Literal["ro", "rw", "link"] = "ro"  # the last holds a link in its place


@dataclass
class View:
    """What a sandbox holds besides the system. Where paths nest, the deeper one counts."""

    home: str = ""  # mounted at HOME
    write: list[str] = field(default_factory=list)  # real paths
    read: list[str] = field(default_factory=list)  # paths that exist, and may be links
    hide: list[str] = field(default_factory=list)  # real paths, in case `read` covers them
    pin: list[str] = field(default_factory=list)  # folders in `write` that cannot be renamed
    covers: list[Cover] = field(default_factory=list)
    placeholders: Placeholders = field(default_factory=dict)  # made first, where they are missing
    stand_ins: dict[str, str] = field(default_factory=dict)  # the text that these files show
    owners_git: str = ""  # mounted at OWNERS_GIT, with the covers in it
    run_sockets: str = ""  # mounted at RUN_SOCKETS
    host_network: bool = False
    reachable: list[str] = field(default_factory=list)  # local networks that it may reach
    processes: int = 0  # 0 is no limit, here and below
    memory_bytes: int = 0
    tmp_bytes: int = 0


def command(view: View, argv: list[str], cwd: str) -> list[str]:
    """Raises ActpError if this machine lacks a program for it."""
    if sys.platform != "linux":
        raise ActpError("actp has a sandbox only on Linux")
    bwrap = _program("bwrap", "bubblewrap")
    plan = _plan(view)
    uid = str(os.geteuid() or STAND_IN_FOR_ROOT)
    gid = str(os.getegid() or STAND_IN_FOR_ROOT)
    generated_files = {
        "/etc/passwd": f"root:x:0:0::/:/bin/sh\n{USER}:x:{uid}:{gid}::{HOME}:/bin/sh\n",
        "/etc/group": f"root:x:0:\n{USER}:x:{gid}:\n",
        **view.stand_ins,
    }
    if not view.host_network:
        generated_files["/etc/resolv.conf"] = _resolver()
    options = [*_ISOLATION, "--uid", uid, "--gid", gid]
    if program := syscalls.program(os.uname().machine):
        options += ["--seccomp", program.hex()]
    options += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(view.tmp_bytes)] if view.tmp_bytes else []
    options += [*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm"]
    options += ["--bind-fd", view.home, HOME] if view.home else ["--dir", HOME]
    options += ["--ro-bind-fd", view.owners_git, OWNERS_GIT] if view.owners_git else []
    options += ["--ro-bind-fd", view.run_sockets, RUN_SOCKETS] if view.run_sockets else []
    options += _mounts(view)
    for path, text in generated_files.items():
        if os.path.lexists(path):
            options += ["--ro-bind-data", text, os.path.realpath(path)]
    for folder in view.write:
        options += _pins(folder, view.pin)
    for name, value in (("HOME", HOME), ("USER", USER), ("LOGNAME", USER), ("TMPDIR", "/tmp")):
        options += ["--setenv", name, value]
    packages = os.path.dirname(os.path.dirname(actp.__file__))
    launcher = [sys.executable, "-I", "-S", "-c", _START, packages, *plan, "--"]
    options += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", cwd]
    return [*launcher, bwrap, *options, "--", *argv]


def offline(opened: dict[str, int], writable: str) -> list[str]:
    """The start of a command that sees only the system and the `opened` folders."""
    options = [*_ISOLATION, "--unshare-net", "--unshare-ipc"]
    options += ["--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/tmp"]
    options.remove("--die-with-parent")  # Git would leave its locks behind
    for path in filter(os.path.exists, SYSTEM):
        options += ["--ro-bind", path, path]
    for place, descriptor in opened.items():
        options += ["--bind-fd" if place == writable else "--ro-bind-fd", str(descriptor), place]
    return [_program("bwrap", "bubblewrap"), *options, "--"]


def _plan(view: View) -> list[str]:
    """What `confine` does before bubblewrap starts."""
    words = [f"processes={view.processes}", f"memory={view.memory_bytes}"]
    words.append(f"segments={view.tmp_bytes}")
    if not view.host_network:
        words.append(f"slirp={_program('slirp4netns', 'slirp4netns')}")
        words += [f"reach={network}" for network in view.reachable]
    words += [f"lock={folder}" for folder in view.write]
    for path, text in view.placeholders.items():
        words += [f"folder={path}"] if text is None else [f"file={path}", f"text={text}"]
    for cover in sorted(set(view.covers)):  # so parents come first
        words += [f"source={cover.source}", f"mode={cover.mode}", f"on={cover.path}"]
    words += [f"visible={folder}" for folder in view.write]
    for path in set(map(os.path.realpath, view.read)):  # a socket that is named itself is granted
        words.append(f"visible={path}" if os.path.isdir(path) else f"granted={path}")
    if view.run_sockets:
        words.append(f"granted={view.run_sockets}")
    return words


def unenforced() -> list[str]:
    """How this machine's kernel falls short of enforcing a sandbox's limits by itself."""
    if sys.platform != "linux":
        return []
    from actp.system import limits

    gaps = [f"memory is checked every {limits.CHECK_SECONDS} s, so a burst can pass its limit"]
    if os.geteuid() == 0:
        gaps.append("so are processes, since the kernel does not limit root's")
    elif not limits.counts_each_namespace():
        gaps.append("so are processes, which only Linux 5.14 and later limit for each sandbox")
    if os.uname().machine not in syscalls.ARCHITECTURES:
        gaps.append("system calls are not filtered on this kind of processor")
    return [*gaps, "processor time and disk space are not limited"]


def _program(name: str, package: str) -> str:
    # The system's comes first: a folder on PATH may be one that agents can write to.
    if found := shutil.which(name, path="/usr/bin:/usr/local/bin") or shutil.which(name):
        return os.path.abspath(found)
    raise ActpError(f"{name} is not installed; the package is usually named {package}")


def _resolver() -> str:
    kept = []
    with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        kept = [line for line in file if line.startswith(("search", "domain", "options"))]
    return "".join([f"nameserver {routes.NAME_SERVER}\n", *kept])


def _mounts(view: View) -> list[str]:
    readable = [*filter(os.path.exists, SYSTEM), *view.read]
    hidden = [*view.hide, *_private("/etc")]
    kinds = dict.fromkeys(filter(os.path.exists, hidden), "hide")
    kinds |= dict.fromkeys(map(os.path.realpath, readable), "read")
    kinds |= dict.fromkeys(view.write, "write")
    mounted: dict[str, str] = {}
    options = []
    remounts = []

    def enclosing_kind(path: str) -> str:
        while path not in mounted and path != os.sep:
            path = os.path.dirname(path)
        return mounted.get(path, "hide")

    for path in sorted(kinds):  # so parents come first
        kind = kinds[path]
        if kind == enclosing_kind(path) and kind != "write":
            continue  # a writable folder always gets a mount, so that it cannot be renamed
        mounted[path] = kind
        if kind == "write":
            options += ["--bind-fd", path, path]
        elif kind == "read":
            options += ["--ro-bind-fd", path, path]
        elif os.path.isdir(path):
            options += ["--tmpfs", path]
            remounts += ["--remount-ro", path]
        else:
            options += ["--ro-bind", os.devnull, path]
    for link in sorted({link for path in readable for link in links_to(path)}):
        if enclosing_kind(link) == "hide":
            options += ["--symlink", os.readlink(link), link]
    return options + remounts


def _pins(folder: str, pinned: list[str]) -> list[str]:
    """Options that keep the `pinned` folders from being renamed.

    The kernel refuses to rename a mount point, even one in a second mount of the same folder. So
    `folder` is mounted again, each pin gets a tmpfs there, and that second mount is then hidden.
    The agent's own mount stays whole, so files can be moved within it. Each bind mount makes
    bubblewrap read the whole mount table, which is why these come last and are tmpfs mounts.
    """
    deepest_first = sorted({path for path in pinned if inside(path, folder)}, reverse=True)
    if not deepest_first:
        return []
    options = ["--ro-bind-fd", folder, _PINS]
    for path in deepest_first:
        options += ["--tmpfs", _PINS + path.removeprefix(folder)]
    return [*options, "--tmpfs", _PINS, "--remount-ro", _PINS]


def _private(folder: str) -> Iterator[str]:
    """The paths that we can read and other users cannot.

    They must be hidden: root can read /etc/shadow as its owner, even with no capabilities.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                continue
            if not entry.stat().st_mode & stat.S_IROTH:
                if os.access(entry.path, os.R_OK):
                    yield entry.path
            elif entry.is_dir():
                yield from _private(entry.path)
