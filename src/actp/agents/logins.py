"""The login files in a sandbox's home: its user's own, or with `share_login` the owner's.

Beside the home, out of the agent's reach, a mark for each file says that it is no copy of ours.
Without that mark, a file may be one that an earlier version or an earlier setting copied in.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from actp.agents import homes
from actp.agents.owner_keys import SETTINGS_BYTES, SHORTEST_SECRET_CHARACTERS, Owner
from actp.config.catalog import preset_of
from actp.config.schema import Agent
from actp.system.links import read_exactly
from actp.wire.jsontext import dig, text

MARKS_SUFFIX = ".logins"  # of the folder beside a home; no agent's id has a dot

_SECRET_FIELD = re.compile(r"token$|tokens$|key$|secret|^access$|^refresh$|^account_id$", re.I)
_CODEX_SNAPSHOTS = ".codex/shell_snapshots"  # each holds all of a run's variables


class LoginCommand(Agent, kw_only=True):
    """An agent's own login, as a command. In a sandbox it gets nothing of the owner's account."""


def command_of(agent: Agent) -> LoginCommand:
    # On the server, nobody would see a browser.
    env = agent.env | {"BROWSER": "true", "NO_BROWSER": "1"}
    args = [*agent.args, *preset_of(agent).piped_login_args]
    return replace(LoginCommand(**asdict(agent)), args=args, env=env, share_login=False)


def keep_as_own(user: str, agent: Agent) -> None:
    """After a login in a user's sandbox, so that the owner's never replaces it. Raises OSError."""
    marks = Path(homes.user_folder(user), agent.id + MARKS_SUFFIX)
    for name in map(os.path.basename, preset_of(agent).login_files):
        (marks / name).touch()
        (marks / f"{name}.shared").unlink(missing_ok=True)


def settle(home: str, agent: Agent, owner: Owner) -> bool:
    """Copies the owner's login in, or takes our copies out. Raises OSError.

    Returns whether the sandbox's user has a login of their own.
    """
    marks = Path(home + MARKS_SUFFIX)
    if not marks.is_dir():
        _remove_snapshots(home)
        marks.mkdir(0o700, exist_ok=True)
    keys = {secret for secret in owner.secrets if len(secret) >= SHORTEST_SECRET_CHARACTERS}
    own_login = False
    for name in preset_of(agent).login_files:
        mark = marks / os.path.basename(name)
        owners = owner.read(name)
        present = read_exactly(os.path.join(home, name))
        if agent.share_login and owners and not _holds(owners, keys):
            if present is None or not mark.exists():
                mark.unlink(missing_ok=True)
                _copy(home, name, owners, homes.owners_path(owner.preset, name, owner.env))
                (marks / f"{mark.name}.shared").touch()
                continue
        else:
            owner.secrets.update(_secrets_in(dig(owners)))
        if not mark.exists():
            shared = marks / f"{mark.name}.shared"
            if present and (shared.exists() or _is_copy(home, name, present, owner, keys)):
                _set_aside(home, name, marks)
                present = None
            mark.touch()
            shared.unlink(missing_ok=True)
        own_login |= _is_login(name, present)
    return own_login


def _is_login(name: str, content: bytes | None) -> bool:
    """Claude Code keeps its MCP servers' tokens in the same file."""
    section = ["claudeAiOauth"] if name.startswith(".claude") else []
    return bool(content) and any(_secrets_in(dig(content, *section)))


def _holds(content: bytes, known: set[str]) -> bool:
    return any(secret.encode(errors="replace") in content for secret in known)


def _secrets_in(document: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(document, dict):
        for name, item in document.items():
            yield from _secrets_in(item, bool(_SECRET_FIELD.search(name)))
    elif secret and isinstance(document, str) and len(document) >= SHORTEST_SECRET_CHARACTERS:
        yield document


def _is_copy(home: str, name: str, present: bytes, owner: Owner, keys: set[str]) -> bool:
    """Whether the file came from the owner. Either side may have refreshed its login since."""
    owners = owner.read(name)
    if present == owners or _holds(present, {*keys, *_secrets_in(dig(owners))}):
        return True
    if not owners:
        return False
    account = text(owners, "tokens", "account_id")
    if account and text(present, "tokens", "account_id") not in ("", account):
        return False
    # Claude Code names the account in another file.
    ours = read_exactly(os.path.join(home, ".claude.json"), SETTINGS_BYTES)
    theirs = next((c for path, c in owner.files.items() if path.endswith(".claude.json")), None)
    accounts = [text(content, "oauthAccount", "accountUuid") for content in (ours, theirs)]
    if all(accounts):
        return accounts[0] == accounts[1]
    # Earlier versions replaced an older file at each start, so a user's own could not be older.
    source = homes.owners_path(owner.preset, name, owner.env)
    return os.lstat(os.path.join(home, name)).st_mtime_ns <= os.stat(source).st_mtime_ns


def _set_aside(home: str, name: str, marks: Path) -> None:
    """It is moved, not deleted: a refresh may have made it the only login that still works."""
    with homes.parent(home, name) as (folder, leaf), suppress(FileNotFoundError):
        os.rename(leaf, marks / f"{leaf}.removed", src_dir_fd=folder)


def _remove_snapshots(home: str) -> None:
    if os.path.lexists(os.path.join(home, _CODEX_SNAPSHOTS)):
        with homes.parent(home, _CODEX_SNAPSHOTS) as (folder, leaf):
            shutil.rmtree(leaf, ignore_errors=True, dir_fd=folder)


def _copy(home: str, name: str, login: bytes, source: str) -> None:
    """Copies the owner's login into a sandbox's home, unless the copy there is newer.

    A link would not do, since agents replace the file. It is never copied back, since the agent
    could forge it.
    """
    with homes.parent(home, name) as (folder, leaf):
        with suppress(OSError):  # the slash makes it move only a folder, which is in the way
            os.rename(
                f"{leaf}/", f"{leaf}.{secrets.token_hex(4)}", src_dir_fd=folder, dst_dir_fd=folder
            )
        with suppress(FileNotFoundError):
            if os.lstat(leaf, dir_fd=folder).st_mtime_ns > os.stat(source).st_mtime_ns:
                return  # the agent has refreshed it, or it is our copy of this very login
    homes.put_file(home, name, login)
