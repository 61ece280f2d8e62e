"""List, add, edit and remove saved remotes, and the tokens that actp keeps for them."""

import contextlib
import os
import re
from urllib.parse import urlsplit

import msgspec

from actp.config import editing
from actp.config.home import absolute, in_home
from actp.config.reading import Document, read_text
from actp.config.saved_remote import LONGEST_TOKEN_CHARS, SavedRemote, check_variable_name
from actp.config.saving import append_entry, remove_entries, write_edited
from actp.config.schema import RemotesFile, Settings
from actp.config.settings import check_remotes, parse_url
from actp.config.writing import locked, write_private
from actp.errors import ActpError
from actp.wire.addresses import is_loopback


def load_remotes(settings: Settings) -> dict[str, SavedRemote]:
    """The settings' remotes and the remotes file's, by name."""
    document = Document(settings.remotes_file)
    remotes = settings.remotes + document.read(RemotesFile).remotes
    check_remotes(document, remotes)
    return {remote.name: remote for remote in remotes}


def add_remote(settings: Settings, wanted: SavedRemote, token: str | None = None) -> SavedRemote:
    """Save a remote. A given `token` goes to the keychain, else to a private file."""
    remote = _checked(wanted, token)
    with locked(settings.remotes_file):
        if remote.name in load_remotes(settings):
            raise ActpError(
                f"there is already a remote {remote.name}. To replace it, first run "
                f"`actp remote remove {remote.name}`."
            )
        if token is not None:
            _store_token(remote, token)
        try:
            append_entry(settings.remotes_file, msgspec.to_builtins(remote), "remotes")
        except ActpError:
            if token is not None:
                _delete_token(remote)
            raise
    return remote


def edit_remote(settings: Settings, wanted: SavedRemote, token: str | None = None) -> None:
    """Give a saved remote the URL and `insecure` of `wanted`. With no `token` it keeps its own."""
    wanted = _checked(wanted, token)
    with locked(settings.remotes_file):
        index, old = _stored(settings, wanted.name, "change")
        if token is None:
            wanted = msgspec.structs.replace(old, url=wanted.url, insecure=wanted.insecure)
        else:
            wanted.defaults = old.defaults
            _store_token(wanted, token)
        text = read_text(settings.remotes_file)
        for key, value in msgspec.structs.asdict(wanted).items():
            if value != getattr(old, key):
                new_value = None if value == "" else value  # None removes the key
                text = editing.assigned(text, ["remotes", index, key], new_value)
        write_edited(settings.remotes_file, text)
        if old.token_source != wanted.token_source:
            # The token may have moved because the keychain fails.
            with contextlib.suppress(ActpError):
                _delete_token(old)


def save_defaults(settings: Settings, name: str, agent: str, flags: list[str]) -> None:
    """Replace a remote's default flags for one agent, or for EVERY_AGENT."""
    with locked(settings.remotes_file):
        index, remote = _stored(settings, name, "change")
        defaults = {
            key: words for key, words in (remote.defaults | {agent: flags}).items() if words
        }
        if defaults != remote.defaults:
            text = read_text(settings.remotes_file)
            keys: editing.Keys = ["remotes", index, "defaults"]
            if remote.defaults:  # a section cannot be replaced in one edit
                text = editing.assigned(text, keys, None)
            if defaults:
                text = editing.assigned(text, keys, defaults)
            write_edited(settings.remotes_file, text)


def _stored(settings: Settings, name: str, verb: str) -> tuple[int, SavedRemote]:
    for index, remote in enumerate(Document(settings.remotes_file).read(RemotesFile).remotes):
        if remote.name == name:
            return index, remote
    if any(remote.name == name for remote in settings.remotes):
        raise ActpError(f"remote {name} is in {settings.path}; {verb} its entry there")
    raise ActpError(f"there is no remote {name!r}; `actp remote list` shows the names")


def remove_remote(settings: Settings, name: str) -> None:
    """Forget a remote, and its token if actp stored that."""
    with locked(settings.remotes_file):
        index, remote = _stored(settings, name, "delete")
        remove_entries(settings.remotes_file, [index], "remotes")
        try:
            _delete_token(remote)
        except ActpError:
            raise ActpError(
                f"remote {name} is removed, but the OS keychain could not be used. "
                f"Delete the entry actp / remote:{name} there."
            ) from None


def check_name(name: str) -> None:
    """Raises ActpError."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_-]{0,63}", name):
        raise ActpError("a remote's name is up to 64 letters, digits, - and _, like workstation")


def _checked(remote: SavedRemote, token: str | None) -> SavedRemote:
    check_name(remote.name)
    try:
        url = parse_url(remote.url)
    except ValueError as error:
        raise ActpError(str(error)) from None
    parts = urlsplit(url)
    if not parts.path.isascii():
        raise ActpError("the URL's path must be ASCII; write other characters as %XX")
    if parts.scheme == "http" and not is_loopback(parts.hostname or "") and not remote.insecure:
        raise ActpError(
            f"{url} would carry your token in clear text. Use https://, or add --insecure if the "
            "network is private (a VPN, for example)."
        )
    sources = [token is not None, bool(remote.token_env), bool(remote.token_file)]
    if sources.count(True) > 1:
        raise ActpError("give only one of --token-stdin, --token-env and --token-file")
    if remote.token_env:
        check_variable_name("--token-env", remote.token_env)
    if token is not None and not re.fullmatch(rf"[!-~]{{1,{LONGEST_TOKEN_CHARS - 1}}}", token):
        raise ActpError("that is not a token. Give the one line that `actp token create` printed.")
    token_file = remote.token_file and absolute(remote.token_file)
    return msgspec.structs.replace(remote, url=url, token_file=token_file)


def _own_token_file(remote: SavedRemote) -> str:
    return in_home("remotes", f"{remote.name}.token")


def _store_token(remote: SavedRemote, token: str) -> None:
    from actp.config import keychain

    remote.token_keychain = keychain.store(remote.name, token)
    if not remote.token_keychain:
        remote.token_file = _own_token_file(remote)
        write_private(remote.token_file, token + "\n")


def _delete_token(remote: SavedRemote) -> None:
    if remote.token_file == _own_token_file(remote):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(remote.token_file)
    if remote.token_keychain:
        from actp.config import keychain

        keychain.delete(remote.name)
