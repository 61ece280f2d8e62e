"""Rename a workspace, in the settings and in every token that names it."""

from collections.abc import Callable, Sequence

from actp.config import changes, editing
from actp.config.names import LONGEST_NAME_CHARS, is_plain_name
from actp.config.reading import Document, read_text
from actp.config.saving import write_edited
from actp.config.schema import ServerSettings, Token, TokensFile
from actp.config.settings import load_settings
from actp.config.writing import locked
from actp.errors import ActpError


def rename_workspace(path: str, old: str, new: str, sync_server: Callable[[], object]) -> None:
    """`sync_server` returns once a running server has read the files. Raises ActpError.

    The two files cannot change at once, so tokens hold both names in between. No token is ever
    without the folder, which would cancel its turns.
    """
    if new == old:
        return
    server = load_settings(path).require_server()
    _check(server, old, new)

    def in_settings(text: str, own: ServerSettings) -> str:
        names = [workspace.name for workspace in own.workspaces]
        keys: editing.Keys = ["server", "workspaces", changes.index_of(names, old), "name"]
        text = editing.assigned(text, keys, new)
        return _renamed(text, ["server", "tokens"], own.tokens, old, new)

    with locked(server.tokens_file):
        before = read_text(server.tokens_file)
        tokens = Document(server.tokens_file, before).read(TokensFile).tokens
        after = _renamed(before, ["tokens"], tokens, old, new)
        if after == before:
            changes.edit_server(path, in_settings)
            return
        write_edited(server.tokens_file, _with_both(before, tokens, old, new))
        try:
            sync_server()
            changes.edit_server(path, in_settings)
        except ActpError:
            write_edited(server.tokens_file, before)
            raise
        try:
            sync_server()
        finally:
            write_edited(server.tokens_file, after)


def _check(server: ServerSettings, old: str, new: str) -> None:
    if server.fleet:
        raise ActpError(f"the fleet's tokens may name {old}, so rename it there and here by hand")
    if not is_plain_name(new) or len(new) > LONGEST_NAME_CHARS:
        raise ActpError(
            f"a name has up to {LONGEST_NAME_CHARS} letters, digits, dots and dashes, and no space"
        )
    if new in changes.taken_workspace_names(server):
        raise ActpError(f"a folder or a token has the name {new} already. Choose another.")


def _with_both(text: str, tokens: Sequence[Token], old: str, new: str) -> str:
    for index, token in enumerate(tokens):
        if old in token.workspaces:
            text = editing.appended(text, ["tokens", index, "workspaces"], new)
    return text


def _renamed(text: str, keys: editing.Keys, tokens: Sequence[Token], old: str, new: str) -> str:
    for index, token in enumerate(tokens):
        names: dict[tuple[str | int, ...], str] = {("default_workspace",): token.default_workspace}
        names |= {("workspaces", at): name for at, name in enumerate(token.workspaces)}
        names |= {("map", folder): name for folder, name in token.map.items()}
        for place, name in names.items():
            if name == old:
                text = editing.assigned(text, [*keys, index, *place], new)
    return text
