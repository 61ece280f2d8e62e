"""Install the catalog's agents into actp's own folder, with the user's npm and its settings.

A runtime's folder is named for its pinned packages. It is built in a staging folder and renamed,
so it is whole or absent. Every function takes a preset's name, blocks, and raises ActpError.
`env` is `launch.base_environment`.
"""

import glob
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from actp.config.catalog import PRESETS, Preset
from actp.config.home import in_home
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.system import processes
from actp.system.commands import which

INSTALL_TIMEOUT_SECONDS = 1200
POLL_SECONDS = 0.1
PROGRESS_SECONDS = 5
REASON_CHARACTERS = 600

Progress = Callable[[str], None]  # receives a message for the user


class Runtime(NamedTuple):
    name: str
    state: str  # "on PATH", "installed" (by actp), "installable" or "missing"
    program: str  # "" unless it is on PATH or installed


def runtimes(env: dict[str, str]) -> list[Runtime]:
    """The whole catalog, and where each agent is on this machine."""
    return [_runtime(name, env) for name in PRESETS]


def presets_here(env: dict[str, str]) -> list[str]:
    """One preset for each agent that this machine has, even if its adapter is yet to install."""
    found: dict[str, str] = {}
    for name, _, program in runtimes(env):
        preset = PRESETS[name]
        if program or (preset.cli and which(preset.cli, path=env.get("PATH", ""))):
            found.setdefault(preset.command, name)
    return list(found.values())


def _runtime(name: str, env: dict[str, str]) -> Runtime:
    if program := which(PRESETS[name].command, path=env.get("PATH", "")):
        return Runtime(name, "on PATH", program)
    if program := installed(name):
        return Runtime(name, "installed", program)
    return Runtime(name, "installable" if PRESETS[name].packages else "missing", "")


def installed(name: str) -> str:
    """The program that `install` made, or ""."""
    preset = _preset(name)
    return _program_in(_folder(preset), preset) if preset.packages else ""


def check(name: str, env: dict[str, str]) -> str:
    """Raises ActpError, with the fix, if `install` cannot even begin. Returns npm's path."""
    preset = _preset(name)
    if not preset.packages:
        raise ActpError(
            f"{preset.name} has no package that actp can install. Get it from "
            f"{preset.source or 'its maker'}, and put `{preset.command}` on the server's PATH."
        )
    node = which("node", path=env.get("PATH", ""))
    npm = which("npm", path=env.get("PATH", ""))
    if not (node and npm):
        raise ActpError(
            f"installing {preset.name} needs Node.js, and `{'npm' if node else 'node'}` is not on "
            "the server's PATH. Install Node 22 or newer from https://nodejs.org, with npm, and "
            "run `actp restart` if the server is running."
        )
    return npm


def install(
    name: str,
    env: dict[str, str],
    progress: Progress = lambda words: None,
    cancelled: Callable[[], bool] = lambda: False,
) -> str:
    """Returns the agent's program. Does nothing if it is installed; waits for another install."""
    if program := installed(name):
        return program
    preset = _preset(name)
    npm = check(name, env)
    with _locked(preset, progress, cancelled):
        if not installed(name):
            progress(f"installing {preset.name} ({' '.join(preset.packages)})")
            staging = _make_staging_folder(preset)
            _run_npm(preset, npm, staging, env, progress, cancelled)
            if not _program_in(staging, preset):
                raise ActpError(f"npm installed {preset.name}, but no program {preset.command}")
            shutil.rmtree(_folder(preset), ignore_errors=True)  # one that has lost its program
            os.rename(staging, _folder(preset))
            progress(f"installed {preset.name}")
    return installed(name)


def remove(name: str) -> bool:
    """Delete every version that actp installed. False if there was none."""
    preset = _preset(name)
    if not preset.packages:
        return False
    with _locked(preset, lambda words: None, lambda: False):
        versions = glob.glob(glob.escape(_stem(preset)) + "@*")
        for folder in versions:
            os.rename(folder, os.path.join(_make_staging_folder(preset), "old"))
    return bool(versions)


def _preset(name: str) -> Preset:
    if name not in PRESETS:
        raise ActpError(f"there is no runtime named {name}. There are: {', '.join(PRESETS)}.")
    return PRESETS[name]


def _stem(preset: Preset) -> str:
    return in_home("runtimes", preset.command)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _folder(preset: Preset) -> str:
    version = preset.packages[0].rpartition("@")[2]
    return f"{_stem(preset)}@{version}-{_digest(' '.join(preset.packages))}"


def _program_in(folder: str, preset: Preset) -> str:
    return which(preset.command, path=os.path.join(folder, "node_modules", ".bin")) or ""


def _make_staging_folder(preset: Preset) -> str:
    return tempfile.mkdtemp(prefix=f"{preset.command}.aside-", dir=in_home("runtimes"))


def _tag(preset: Preset) -> str:
    return f"install-{_digest(_stem(preset))}"


@contextmanager
def _locked(preset: Preset, progress: Progress, cancelled: Callable[[], bool]) -> Iterator[None]:
    """Holds the runtime's lock across processes, and removes staging folders before and after."""
    import filelock

    lock = filelock.FileLock(f"{_stem(preset)}.lock", mode=0o600)
    try:
        make_private_folder(in_home("runtimes"))
        for _ in _poll(f"waiting for another install of {preset.name}", progress, cancelled):
            with suppress(filelock.Timeout):
                lock.acquire(timeout=POLL_SECONDS)
                break
        try:
            _remove_staging_folders(preset)
            yield
        finally:
            _remove_staging_folders(preset)
            lock.release()
    except OSError as error:
        where = error.filename or in_home("runtimes")
        raise ActpError(f"cannot change {preset.name}: {where}: {error.strerror}") from None


def _remove_staging_folders(preset: Preset) -> None:
    if folders := glob.glob(glob.escape(_stem(preset)) + ".aside-*"):
        processes.end_run_processes(_tag(preset))  # npm outlives an actp that was killed
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _poll(doing: str, progress: Progress, cancelled: Callable[[], bool]) -> Iterator[None]:
    """Yields once for each poll, and reports progress. Raises ActpError on timeout or cancel."""
    started = time.monotonic()
    reported_at = started
    while not cancelled():
        yield
        now = time.monotonic()
        if now - started > INSTALL_TIMEOUT_SECONDS:
            raise ActpError(f"gave up {doing} after {INSTALL_TIMEOUT_SECONDS // 60} minutes")
        if now - reported_at >= PROGRESS_SECONDS:
            reported_at = now
            progress(f"still {doing} ({now - started:.0f} s)")
    raise ActpError(f"stopped {doing}")


def _run_npm(
    preset: Preset,
    npm: str,
    folder: str,
    env: dict[str, str],
    progress: Progress,
    cancelled: Callable[[], bool],
) -> None:
    # A package.json marks the folder as the project. --prefix would hide the global npmrc.
    wanted = dict(package.rsplit("@", 1) for package in preset.packages)
    with open(os.path.join(folder, "package.json"), "w", encoding="utf-8") as file:
        json.dump({"private": True, "dependencies": wanted}, file)
    flags = ["--no-audit", "--no-fund", "--no-update-notifier", "--no-color", "--loglevel=warn"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [npm, "install", *flags],
            cwd=folder,
            env=env | {processes.RUN_VARIABLE: _tag(preset)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            for _ in _poll(f"installing {preset.name}", progress, cancelled):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                    break
        finally:
            process.kill()
            process.wait()
        npm_output = _read(output)
    if process.returncode:
        reason = _reason(npm_output) or f"it exited with code {process.returncode}"
        raise ActpError(f"npm could not install {preset.name}: {reason}")
    if "EBADENGINE" in npm_output:
        progress(f"{preset.name} asks for another version of Node; if it fails, upgrade Node")


def _read(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace")


def _reason(npm_output: str) -> str:
    """npm's error lines, or else all that it printed, as one short line."""
    errors = re.findall(r"^npm (?:error|ERR! )(.*)", npm_output, re.MULTILINE)
    reason = " ".join(errors) if errors else npm_output
    return " ".join(reason.split())[:REASON_CHARACTERS]
