"""Folders that an agent keeps between runs in place of the user's own."""

import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actp.config.catalog import Preset, preset_of
from actp.config.home import in_home
from actp.config.names import short_name
from actp.config.schema import Agent
from actp.config.writing import make_private_folder
from actp.errors import ActpError
from actp.system.links import Untrusted, exactly, read_exactly, resolve
from actp.wire.jsontext import dig, encode, text


def real_home() -> str:
    return os.path.expanduser("~")


def _login_files(preset: Preset, env: dict[str, str]) -> dict[str, str]:
    """Maps each login file's usual name under a home folder to its real path."""
    return {name: owners_path(preset, name, env) for name in preset.login_files}


def owners_path(preset: Preset, name: str, env: dict[str, str]) -> str:
    """Where the owner keeps the file that is usually at `name` under a home folder."""
    if moved := env.get(preset.config_variable):
        return os.path.join(moved, os.path.relpath(name, preset.config_folder))
    return os.path.join(real_home(), name)


def has_login(agent: Agent, env: dict[str, str]) -> bool:
    """Whether a login of its own is on the disk. Only a preset says where to look."""
    return any(map(os.path.isfile, _login_files(preset_of(agent), env).values()))


def isolate(agent: Agent, env: dict[str, str]) -> dict[str, str]:
    """The variables that give an agent with `isolate_config` its own settings. Raises ActpError."""
    preset = preset_of(agent)
    wanted = preset.isolate_config if agent.isolate_config is None else agent.isolate_config
    if not wanted:
        return {}
    if not preset.config_variable:
        raise ActpError(
            f"agent {agent.id} has `isolate_config`, which works only with the presets of "
            "Claude Code and Codex. Remove it from the settings."
        )
    folder = in_home("agents", "config", agent.id)
    try:
        make_private_folder(folder)
        for name, source in _login_files(preset, env).items():
            # A link, so that a refreshed login reaches the user's own copy.
            put_link(folder, os.path.basename(name), source)
    except OSError as error:
        raise ActpError(
            f"cannot give agent {agent.id} its own settings in {folder}: "
            f"{error.strerror or error}. "
            "Repair that folder, or set `isolate_config: false`."
        ) from None
    variables = {preset.config_variable: folder}
    if preset.login_variable and preset.login_variable not in env:
        variables[preset.login_variable] = env.get(preset.config_variable, "")  # "" is the default
    return variables


def user_folder(user: str) -> str:
    """Holds that user's sandbox home for each agent."""
    digest = hashlib.sha256(user.encode(errors="replace")).hexdigest()[:16]
    return in_home("homes", f"{short_name(user, 'user')}-{digest}")


def sandbox_home(user: str, agent: Agent, env: dict[str, str], untrusted: Untrusted) -> str:
    """Make or refresh a user's lasting home for one agent. Raises OSError."""
    home = os.path.join(user_folder(user), agent.id)
    make_private_folder(home)
    home = os.path.realpath(home)
    preset = preset_of(agent)
    shown = [path for path in agent.sandbox_read if Path(real_home()) in Path(path).parents]
    links = {os.path.relpath(path, real_home()): path for path in filter(os.path.exists, shown)}
    _restore_access(home, [*preset.login_files, *links])
    _copy_first_mode(home, preset, env, untrusted)
    for name, path in links.items():
        with suppress(IsADirectoryError):  # the agent has made its own
            put_link(home, name, path)
    return home


def _restore_access(home: str, names: list[str]) -> None:
    """Resets the modes of the folders that hold `names`, since the agent may have changed them."""
    folders = {Path(home, above) for name in names for above in Path(name).parents}
    for folder in sorted({Path(home), *folders}):
        with suppress(OSError), exactly(str(folder)) as found:
            if os.path.isdir(found):
                os.chmod(found, 0o700)


def _copy_first_mode(home: str, preset: Preset, env: dict[str, str], untrusted: Untrusted) -> None:
    """Gives a sandbox the mode that the owner's settings choose, and nothing else of them.

    Without it, the agent would start in its own default, which acts unasked.
    """
    if not preset.mode_setting:
        return
    name, section, key = preset.mode_setting
    source = resolve(os.path.abspath(owners_path(preset, name, env)), untrusted)
    mode = text(read_exactly(source), section, key)
    if not mode:
        return
    settings = dig(read_exactly(os.path.join(home, name)))
    if not isinstance(settings, dict):
        settings = {}
    if not isinstance(settings.get(section), dict):
        settings[section] = {}
    if settings[section].get(key) != mode:
        settings[section][key] = mode
        with suppress(IsADirectoryError):  # the agent has put a folder there
            put_file(home, name, encode(settings))


def put_file(home: str, name: str, content: bytes, mode: int = 0o600) -> None:
    """Writes a file under `home` in one step, following no link. Raises OSError."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        parent(home, name) as (folder, leaf),
        _replacing(folder, leaf) as temporary,
        open(os.open(temporary, flags, mode, dir_fd=folder), "wb") as file,
    ):
        file.write(content)


def make_folder(home: str, name: str) -> None:
    """Creates a folder under `home`, following no link. Raises OSError."""
    with parent(home, name) as (folder, leaf), suppress(FileExistsError):
        os.mkdir(leaf, 0o700, dir_fd=folder)


def put_link(home: str, name: str, target: str) -> None:
    """Creates or replaces a link under `home`, following no link. Raises OSError."""
    if sys.platform == "win32":  # where only `login_variable` carries it
        return
    with parent(home, name) as (folder, leaf), _replacing(folder, leaf) as temporary:
        os.symlink(target, temporary, dir_fd=folder)


@contextmanager
def _replacing(folder: int, leaf: str) -> Iterator[str]:
    """Yields a temporary name to create. It is renamed to `leaf`, or removed on an error."""
    temporary = f".{secrets.token_hex(8)}"
    try:
        yield temporary
        os.replace(temporary, leaf, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


@contextmanager
def parent(home: str, name: str) -> Iterator[tuple[int, str]]:
    """The open folder that holds `name`, and its last part.

    An agent writes in `home`, so a link there is replaced and never followed.
    """
    if sys.platform == "win32":
        raise OSError("this system cannot do that safely")
    *parts, leaf = name.split(os.sep)
    flags = os.O_RDONLY | os.O_DIRECTORY
    opened = [os.open(home, flags)]
    try:
        for part in parts:
            with suppress(OSError):
                os.unlink(part, dir_fd=opened[-1])  # fails for a folder
            with suppress(FileExistsError):
                os.mkdir(part, 0o700, dir_fd=opened[-1])
            opened.append(os.open(part, flags | os.O_NOFOLLOW, dir_fd=opened[-1]))
        yield opened[-1], leaf
    finally:
        for descriptor in opened:
            os.close(descriptor)
