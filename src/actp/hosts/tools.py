"""Python, Node and Git for a host that lacks them. They are conda-forge's, fetched by rattler."""

import asyncio
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from actp.errors import ActpError
from actp.hosts.probe import Host

CHANNEL = "conda-forge"
PYTHON_VERSION = "3.12"
_UNUSED_FOLDERS = ("conda-meta", "man", "share/doc", "share/info", "share/man", "share/locale")
_UNUSED_PACKAGES = ("perl", "tk")  # for Git's and Python's optional parts


class Tool(NamedTuple):
    title: str
    spec: str
    purpose: str


TOOLS = {
    "python": Tool("Python", f"python {PYTHON_VERSION}.*", "actp needs it"),
    "node": Tool("Node", "nodejs 22.*", "Claude Code and Codex need it"),
    "git": Tool("Git", "git", "--here needs it"),
}
_PLATFORMS = {
    ("linux", "x86_64"): "linux-64",
    ("linux", "aarch64"): "linux-aarch64",
    ("macos", "x86_64"): "osx-64",
    ("macos", "aarch64"): "osx-arm64",
}


def make(name: str, folder: Path, host: Host, destination: str) -> None:
    """Fills `folder`, which is to become `destination` on the host. Raises ActpError."""
    tool = TOOLS[name]
    if sys.platform == "win32":  # which cannot hold its links, modes and names
        raise ActpError(f"a private {tool.title} cannot be sent from Windows")
    if host.system == "musl":
        raise ActpError(f"there is no private {tool.title} for a Linux with musl")
    try:
        asyncio.run(_install(tool.spec, folder, host, destination))
    except Exception as error:  # rattler's errors have no common class
        reason = " ".join(str(error).split())
        raise ActpError(f"cannot get {tool.title} from {CHANNEL}: {reason}") from None
    for unused in _UNUSED_FOLDERS:
        shutil.rmtree(folder / unused, ignore_errors=True)


async def _install(spec: str, folder: Path, host: Host, destination: str) -> None:
    import rattler

    release = ".".join(map(str, host.release))
    system = {"__osx": release} if host.system == "macos" else {"__glibc": release, "__linux": "4"}
    virtual_packages = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (system | {"__unix": "0"}).items()
    ]
    platform = rattler.Subdir(_PLATFORMS[host.system, host.processor])
    config = rattler.Config.load_from_default_locations("actp")  # the user's mirrors and proxies
    records = await rattler.solve(
        [CHANNEL],
        [spec],
        gateway=rattler.Gateway.from_config(config),
        platforms=[platform, "noarch"],
        virtual_packages=virtual_packages,
    )
    await rattler.install(
        [record for record in records if record.name.normalized not in _UNUSED_PACKAGES],
        folder,
        platform=platform,
        alternative_target_prefix=destination,
        execute_link_scripts=False,
        show_progress=False,
        config=config,
    )
