"""This very actp and its libraries, as a virtual environment for a host.

actp is copied from where it runs, so any kind of install will do. uv fetches the libraries, from
the index that its own settings name.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import actp
from actp.errors import ActpError
from actp.hosts.layout import BUILD_FILE
from actp.hosts.probe import Host
from actp.hosts.staging import make_link
from actp.net.ssh_login import last_words

SOURCE = Path(actp.__file__).parent
EXTRA = "notify"  # a host has no pip to add it with
LAPTOP_ONLY = ("uv", "py-rattler")
MANYLINUX_RELEASES = ((2, 34), (2, 28), (2, 17))  # of glibc, newest first
DIGEST_CHARACTERS = 16


def build_id() -> str:
    """The version, and a digest that tells apart two builds with one version. Raises ActpError."""
    if getattr(sys, "frozen", False):
        raise ActpError("this app cannot copy itself to a host. Install actp with pipx or uv.")
    digest = hashlib.sha256()
    for path in _source_files():
        digest.update(path.relative_to(SOURCE).as_posix().encode() + b"\0" + path.read_bytes())
    return f"{actp.__version__} {digest.hexdigest()[:DIGEST_CHARACTERS]}"


def make(folder: Path, host: Host, destination: str) -> None:
    """Fills `folder`, which is to become `destination` on the host. Raises ActpError."""
    packages = folder / "lib" / f"python{host.python_version}" / "site-packages"
    packages.mkdir(parents=True)
    _fetch_libraries(packages, host)
    shutil.rmtree(packages / "bin", ignore_errors=True)  # scripts for this machine's Python
    for path in _source_files():
        copy = packages / "actp" / path.relative_to(SOURCE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    make_link(folder / "lib64", "lib")
    (folder / "bin").mkdir()
    write_environment(folder, host.python, destination)


def write_environment(folder: Path, python: str, destination: str) -> None:
    """The files that make `folder` an environment of the host's `python`, with its own `actp`."""
    make_link(folder / "bin/python", python)
    (folder / "pyvenv.cfg").write_bytes(f"home = {os.path.dirname(python)}\n".encode())
    (folder / BUILD_FILE).write_text(build_id(), "utf-8")
    programs = os.path.dirname(destination)
    (folder / "bin/actp").write_text(
        "#!/bin/sh\n"
        f': "${{ACTP_HOME:=$(dirname {shlex.quote(programs)})}}"\n'
        f'export ACTP_HOME PATH={shlex.quote(f"{programs}/bin")}:"$PATH"\n'
        f'exec {shlex.quote(f"{destination}/bin/python")} -I -m actp "$@"\n',
        "utf-8",
        newline="\n",
    )
    (folder / "bin/actp").chmod(0o700)


def _source_files() -> Iterator[Path]:
    for path in sorted(SOURCE.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            yield path


def _requirements() -> list[str]:
    project = SOURCE.parents[1] / "pyproject.toml"
    if SOURCE.parent.name == "src" and project.exists():  # an editable install's record may be old
        table = tomllib.loads(project.read_text("utf-8"))["project"]
        wanted = table["dependencies"] + table["optional-dependencies"][EXTRA]
    else:
        declared = metadata.requires("actp") or []
        wanted = [re.sub(rf"; extra == ['\"]{EXTRA}['\"]$", "", each) for each in declared]
        wanted = [each for each in wanted if "extra ==" not in each]
    return [each for each in wanted if re.split(r"[^\w-]", each)[0] not in LAPTOP_ONLY]


def _platform(host: Host) -> str:
    """As uv names it."""
    if host.system == "macos":
        return f"{host.processor}-apple-darwin"
    if host.system == "musl":
        return f"{host.processor}-unknown-linux-musl"
    major, minor = next(each for each in MANYLINUX_RELEASES if each <= host.release)
    return f"{host.processor}-manylinux_{major}_{minor}"


def _fetch_libraries(packages: Path, host: Host) -> None:
    try:
        from uv import find_uv_bin
    except ImportError:
        raise ActpError("an actp that `actp up` installed cannot set up further hosts") from None
    argv = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--only-binary=:all:"]
    argv += ["--target", str(packages), "--python", sys.executable]
    argv += ["--python-platform", _platform(host), "--python-version", host.python_version]
    env = dict(os.environ)
    if host.system == "macos":
        env["MACOSX_DEPLOYMENT_TARGET"] = f"{host.release[0]}.0"
    failures = []
    for flags in ([], ["--offline"]):  # with no network, uv's cache may do
        done = subprocess.run(
            [*argv, *flags, *_requirements()],
            cwd=packages,  # where no project's settings apply
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode == 0:
            return
        failures.append(last_words(done.stderr))
    raise ActpError(
        f"cannot get actp's libraries for {_platform(host)}. uv said: {failures[0]}\n"
        "This machine must reach a Python package index. For one of your own, set UV_DEFAULT_INDEX."
    )
