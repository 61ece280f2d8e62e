"""What the last server of a settings file ran with, and why the last start failed.

With this, commands find the server and its tokens while the settings file has a mistake.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from actp.config.harnesses import CATALOG_VARIABLE
from actp.config.home import in_home, settings_path
from actp.config.reading import read_text
from actp.config.schema import ServerSettings, Settings
from actp.config.settings import load_settings
from actp.config.tokens import revoke_token
from actp.config.writing import write_private
from actp.errors import ActpError


class LastRun(msgspec.Struct):
    state_dir: str
    tokens_file: str
    python: str
    catalog: str  # the server's AGENT_CONFIG_PATH


def _file(path: str, suffix: str) -> Path:
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    return Path(in_home("cache", f"server-{digest[:16]}{suffix}"))


def record(path: str, server: ServerSettings) -> None:
    catalog = os.environ.get(CATALOG_VARIABLE, "")
    run = LastRun(
        state_dir=server.state_dir,
        tokens_file=server.tokens_file,
        python=sys.executable,
        catalog=catalog and os.path.abspath(catalog),
    )
    with suppress(ActpError, UnicodeError):  # a read-only home must not stop the server
        write_private(str(_file(path, ".json")), msgspec.json.encode(run))


def load(path: str) -> LastRun | None:
    try:
        return msgspec.json.decode(_file(path, ".json").read_bytes(), type=LastRun)
    except (OSError, msgspec.DecodeError):
        return None


def record_failure(path: str, reason: str) -> None:
    with suppress(ActpError):
        write_private(str(_file(path, ".error")), reason.encode(errors="replace"))


def forget_failure(path: str) -> None:
    with suppress(OSError):
        _file(path, ".error").unlink()


def failure(path: str) -> str:
    """Why a server did not start, since `forget_failure`; or ""."""
    return read_text(str(_file(path, ".error")))


def load_despite_mistakes(config: str | None) -> tuple[Settings, str]:
    """The settings and "", or else only the server's paths and what is wrong with the file.

    Raises ActpError if the file has a mistake and the paths are not known.
    """
    path = settings_path(config)
    run = load(path)
    try:
        settings = load_settings(config)
        if run:
            settings.require_server()  # the file may be empty, or missing
    except ActpError as error:
        if run:
            server = ServerSettings(state_dir=run.state_dir, tokens_file=run.tokens_file)
        elif _uses_default_paths(path):
            server = ServerSettings()
        else:
            raise
        return Settings(path=path, server=server), str(error)
    return settings, ""


def revoke_despite_mistakes(config: str | None, name: str) -> None:
    """Revoke a token in the file that the server reads. Raises ActpError."""
    settings, mistake = load_despite_mistakes(config)
    try:
        revoke_token(settings.require_server(), name)
    except ActpError as error:
        if mistake:
            raise ActpError(f"{error}. The settings could not be read: {mistake}") from None
        raise


def _uses_default_paths(path: str) -> bool:
    text = read_text(path)
    return bool(text) and "state_dir" not in text and "tokens_file" not in text
