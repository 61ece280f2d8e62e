"""Client tokens: the ones in the settings, and the ones that actp keeps in the tokens file."""

import base64
import hashlib
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from actp.config import editing, values
from actp.config.names import unused_name
from actp.config.reading import Document, read_text
from actp.config.saving import append_entry, remove_entries, write_edited
from actp.config.schema import EVERY, ServerSettings, Token, TokensFile
from actp.config.settings import unknown_references
from actp.config.writing import locked
from actp.errors import ActpError

__all__ = [
    "Token",
    "check_token",
    "create_child",
    "create_token",
    "generate_token",
    "hash_token",
    "load_tokens",
    "revoke_token",
    "rotate_token",
]

TOKEN_PATTERN = re.compile(r"actp_[a-z2-7]{52}")
TOKEN_BYTES = 32
USER_SUFFIX_BYTES = 3
LONGEST_NAME_CHARS = 128
LONGEST_DEVICE_CHARS = 40
CHILD_KEYS = ("name", "hash", "parent", "parent_hash", "notify")


def generate_token() -> str:
    return "actp_" + base64.b32encode(secrets.token_bytes(TOKEN_BYTES)).decode().rstrip("=").lower()


def hash_token(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def load_tokens(server: ServerSettings, text: str | None = None) -> dict[str, Token]:
    """Every token by name, expired ones too. A name of a removed agent or folder grants nothing.

    A child comes with its parent's settings, and is left out if its parent is gone.
    `text` is the tokens file's, if the caller has read it.
    """
    stored = _stored(server, text)
    tokens = {}
    for name, token in stored.items():
        parent = stored.get(token.parent)
        if not token.parent:
            tokens[name] = token
        elif parent and parent.hash == token.parent_hash and not parent.parent:
            tokens[name] = replace(parent, **_own_fields(token))
    return tokens


def _own_fields(child: Token) -> dict[str, Any]:
    return {key: getattr(child, key) for key in CHILD_KEYS}


def _stored(server: ServerSettings, text: str | None = None) -> dict[str, Token]:
    document = Document(server.tokens_file, text)
    tokens = server.tokens + document.read(TokensFile).tokens
    document.require_unique(tokens, "name", "a token, here or in the settings,")
    for token in tokens:
        if token.parent and token != Token(**_own_fields(token)):
            problem = f"token {token.name!r} takes its settings from its parent; set them there"
            document.fail(token, "", problem)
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
    git_author: str = "",
    budget: int = 0,
    own_copy: bool = False,
    forbid: Sequence[str] = (),
    owns_sessions: Callable[[str], bool] = lambda user: False,
) -> tuple[str, Token]:
    """Store a new token's hash. Returns the token's text, which is kept nowhere, and its entry.

    With no `user`, the name is the user, unless a user of that name `owns_sessions` already.
    """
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
        budget=budget,
        own_copy=own_copy,
        git_author=git_author,
        forbid=list(forbid),
    )
    _check_new(server, token)
    if not user and owns_sessions(name):
        user = token.user = new_user(name)
    entry = {
        "name": name,
        "hash": token.hash,
        "agents": token.agents,
        "workspaces": token.workspaces,
        "default_workspace": default_workspace or None,
        "user": user or None,
        "expires": token.expires and values.format_time(token.expires),
        "sandbox": sandbox,
        "budget": budget or None,
        "own_copy": own_copy or None,
        "git_author": git_author or None,
        "forbid": token.forbid or None,
    }
    entry = {key: value for key, value in entry.items() if value is not None}
    with locked(server.tokens_file):
        if name in _stored(server):
            raise ActpError(f"there is already a token {name!r}. Revoke it, or pick another name.")
        append_entry(server.tokens_file, entry, "tokens")
    return text, token


def new_user(name: str) -> str:
    """A user that no earlier token called `name` had."""
    suffix = "-" + secrets.token_hex(USER_SUFFIX_BYTES)
    return name[: LONGEST_NAME_CHARS - len(suffix)] + suffix


def create_child(server: ServerSettings, parent: Token, device: str) -> tuple[str, str]:
    """Store a token for one of `parent`'s devices. Returns its text, and its name."""
    text = generate_token()
    words = re.findall(r"\w+", device[:LONGEST_DEVICE_CHARS].lower()) or ["phone"]
    with locked(server.tokens_file):
        name = unused_name("-".join([parent.name, *words]), _stored(server))
        entry = {"name": name, "hash": hash_token(text)}
        entry |= {"parent": parent.name, "parent_hash": parent.hash}
        append_entry(server.tokens_file, entry, "tokens")
    return text, name


def revoke_token(server: ServerSettings, name: str) -> None:
    """Remove a token and its children. Raises ActpError if a server might still accept it."""
    with locked(server.tokens_file):
        tokens = Document(server.tokens_file).read(TokensFile).tokens
        if any(token.name == name for token in tokens):
            family = [
                index for index, token in enumerate(tokens) if name in (token.name, token.parent)
            ]
            remove_entries(server.tokens_file, family, "tokens")
            _check_revoked(server, name)
        elif any(token.name == name for token in server.tokens):
            raise ActpError(f"token {name!r} is in the settings file; delete its entry there")
        else:
            raise ActpError(f"there is no token {name!r}; `actp token list` shows the names")


def rotate_token(
    server: ServerSettings, name: str, *, expires: float | None, keep_devices: bool
) -> tuple[str, list[str]]:
    """Give a token a new secret, in one write. Returns its text, and the devices it had."""
    text = generate_token()
    with locked(server.tokens_file):
        if any(token.name == name for token in server.tokens):
            raise ActpError(
                f"token {name!r} is in the settings file; put a hash from `actp token generate` "
                "in its entry there"
            )
        _stored(server)  # a server would keep the old secret if the file had a mistake
        edited = read_text(server.tokens_file)
        tokens = Document(server.tokens_file, edited).read(TokensFile).tokens
        index = next((at for at, token in enumerate(tokens) if token.name == name), None)
        if index is None:
            raise ActpError(f"there is no token {name!r}; `actp token list` shows the names")
        if tokens[index].parent:
            raise ActpError(f"token {name!r} is a paired device's; revoke it, and pair again")
        edited = editing.assigned(edited, ["tokens", index, "hash"], hash_token(text))
        if expires:
            edited = editing.assigned(
                edited, ["tokens", index, "expires"], values.format_time(expires)
            )
        elif tokens[index].expired(time.time()):
            raise ActpError(f"token {name!r} has expired; give it a new life with --expires")
        devices = [
            at
            for at, token in enumerate(tokens)
            if token.parent == name and token.parent_hash == tokens[index].hash
        ]
        if keep_devices:
            for at in devices:
                edited = editing.assigned(edited, ["tokens", at, "parent_hash"], hash_token(text))
        elif devices:
            edited = editing.removed(edited, ["tokens"], *devices)
        write_edited(server.tokens_file, edited)
    return text, [tokens[at].name for at in devices]


def _check_revoked(server: ServerSettings, name: str) -> None:
    try:
        remaining = _stored(server)
    except ActpError as error:
        raise ActpError(
            f"token {name!r} is removed from the file, but a running server accepts it until "
            f"this is corrected: {error}"
        ) from None
    if name in remaining:
        raise ActpError(f"token {name!r} is in the settings file too; delete its entry there")


def check_token(token: Token) -> None:
    """The checks on a new token that need no server's settings. Raises ActpError."""
    for label in (token.name, token.user):
        try:
            values.parse_label(label)
        except ValueError as error:
            raise ActpError(str(error)) from None
        if not (label.strip() and label.isprintable() and len(label) <= LONGEST_NAME_CHARS):
            raise ActpError(
                f"a name or user must be 1 to {LONGEST_NAME_CHARS} printable characters"
            )
    if not token.agents or not token.workspaces:
        raise ActpError('a token needs at least one agent and one workspace, or "*" for all')


def _check_new(server: ServerSettings, token: Token) -> None:
    check_token(token)
    for _, problem in unknown_references(server, token):
        raise ActpError(problem)
    default = token.default_workspace
    if default and default not in [workspace.name for workspace in token.granted(server)]:
        raise ActpError(f"the default workspace {default!r} must be one of the token's workspaces")
