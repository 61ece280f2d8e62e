"""One entry of `remotes`. The bridge imports this as it starts, so it stays light."""

import os
import re
from typing import Annotated

import msgspec

from actp.errors import ActpError

# A file or folder in a YAML file: `~` is expanded, and a relative path starts at that file.
LOCATION = "location"
Location = Annotated[str, LOCATION]

LONGEST_TOKEN_CHARS = 4096
EVERY_AGENT = "*"


class SavedRemote(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    url: str
    token_env: str = ""
    token_file: Location = ""
    token_keychain: bool = False
    insecure: bool = False
    defaults: dict[str, list[str]] = {}  # flags such as `--model=opus`, by agent or EVERY_AGENT

    def token(self) -> str | None:
        """None if the entry names no token. Raises ActpError if the named one cannot be had."""
        if self.token_env:
            token = os.environ.get(self.token_env, "").strip()
        elif self.token_file:
            token = read_token_file(self.token_file)
        elif self.token_keychain:
            from actp.config import keychain

            token = keychain.fetch(self.name)
        else:
            return None
        if not token:
            raise ActpError(
                f"remote {self.name} takes its token from {self.token_source}, which has none. "
                f"Put it there, or run `actp remote remove {self.name}` and add the remote again."
            )
        return token

    @property
    def token_source(self) -> str:
        if self.token_env:
            return f"${self.token_env}"
        return self.token_file or ("OS keychain" if self.token_keychain else "ACTP_TOKEN")


def check_variable_name(flag: str, name: str) -> None:
    """Raises ActpError. What is not a name may be the secret itself, so it is not repeated."""
    # Any variable that exists may hold a token. An offered name must also fit in a header.
    if flag == "--token-env" and name in os.environ:
        return
    if name.startswith("actp_") or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
        raise ActpError(f"{flag} takes a variable's name, such as MY_SECRET, not its value")


def read_token_file(path: str) -> str:
    """Raises ActpError."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read(LONGEST_TOKEN_CHARS).strip()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ActpError(f"cannot read the token file {path}: {reason}") from None
