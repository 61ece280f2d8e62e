"""Client tokens: the ones in the settings, and the ones that actp keeps in the tokens file."""

import base64
import hashlib
import re
import secrets
import time
from collections.abc import Sequence

from actp.config import values
from actp.config.reading import Document
from actp.config.schema import EVERY, ServerSettings, Token, TokensFile
from actp.config.settings import unknown_references
from actp.config.writing import append_entry, locked, remove_entry
from actp.errors import ActpError

__all__ = ["Token", "create_token", "generate_token", "hash_token", "load_tokens", "revoke_token"]

TOKEN_PATTERN = re.compile(r"actp_[a-z2-7]{52}")
TOKEN_BYTES = 32
LONGEST_NAME_CHARS = 128


def generate_token() -> str:
    return "actp_" + base64.b32encode(secrets.token_bytes(TOKEN_BYTES)).decode().rstrip("=").lower()


def hash_token(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def load_tokens(server: ServerSettings) -> dict[str, Token]:
    """Every token by name, expired ones too. A name of a removed agent or folder grants nothing."""
    document = Document(server.tokens_file)
    tokens = server.tokens + document.read(TokensFile).tokens
    document.require_unique(tokens, "name", "a token, here or in the settings,")
    return {token.name: token for token in tokens}


def create_token(
    server: ServerSettings,
    name: str,
    *,
    agents: Sequence[str] = (EVERY,),
    workspaces: Sequence[str] = (EVERY,),
    default_workspace: str = "",
    user: str = "",
    lifetime_seconds: float | None = None,
    sandbox: bool | None = None,
) -> tuple[str, Token]:
    """Store a new token's hash. Returns the token's text, which is kept nowhere, and its entry."""
    text = generate_token()
    token = Token(
        name=name,
        hash=hash_token(text),
        agents=list(agents),
        workspaces=list(workspaces),
        default_workspace=default_workspace,
        user=user,
        expires=None if lifetime_seconds is None else round(time.time() + lifetime_seconds),
        sandbox=sandbox,
    )
    _check_new(server, token)
    entry = {
        "name": name,
        "hash": token.hash,
        "agents": token.agents,
        "workspaces": token.workspaces,
        "default_workspace": default_workspace or None,
        "user": user or None,
        "expires": token.expires and values.format_time(token.expires),
        "sandbox": sandbox,
    }
    with locked(server.tokens_file):
        if name in load_tokens(server):
            raise ActpError(f"there is already a token {name!r}. Revoke it, or pick another name.")
        append_entry(
            server.tokens_file, {k: v for k, v in entry.items() if v is not None}, "tokens"
        )
    return text, token


def revoke_token(server: ServerSettings, name: str) -> None:
    with locked(server.tokens_file):
        names = [token.name for token in Document(server.tokens_file).read(TokensFile).tokens]
        if name in names:
            remove_entry(server.tokens_file, names.index(name), "tokens")
        elif any(token.name == name for token in server.tokens):
            raise ActpError(f"token {name!r} is in the settings file; delete its entry there")
        else:
            raise ActpError(f"there is no token {name!r}; `actp token list` shows the names")


def _check_new(server: ServerSettings, token: Token) -> None:
    for label in (token.name, token.user):
        if not (label.strip() and label.isprintable() and len(label) <= LONGEST_NAME_CHARS):
            raise ActpError(
                f"a name or user must be 1 to {LONGEST_NAME_CHARS} printable characters"
            )
    if not token.agents or not token.workspaces:
        raise ActpError('a token needs at least one agent and one workspace, or "*" for all')
    for _, problem in unknown_references(server, token):
        raise ActpError(problem)
    default = token.default_workspace
    if default and default not in [workspace.name for workspace in token.granted(server)]:
        raise ActpError(f"the default workspace {default!r} must be one of the token's workspaces")
