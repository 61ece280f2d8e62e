"""The client's folders in messages, and the server's names for them. No I/O."""

import re
from collections.abc import Mapping
from pathlib import PurePath

from actp.wire.folders import swap_in_text
from actp.wire.jsontext import Members, elements, members, objects, text
from actp.wire.rpc import Message
from actp.wire.translation import Translation


class Naming:
    """Never changes, so that threads can share it. `maps` lead from ours to the server's."""

    def __init__(self, maps: Mapping[str, str] = {}) -> None:
        self._maps = maps
        self._translation = Translation(maps=maps)
        self.to_client = self._translation.to_client

    def with_folder(self, cwd: str, root: PurePath, remote_cwd: str, remote: str) -> "Naming":
        """An editor may reach `root` through a link, and knows its files only by that spelling."""
        spelled = PurePath(cwd)
        below_root = tuple(re.split(r"[/\\]", remote_cwd[len(remote) :])[1:])
        maps = dict(self._maps)
        if below_root and spelled.parts[-len(below_root) :] == below_root:
            spelled_root = spelled.parents[len(below_root) - 1]
            if spelled_root.name:  # a map from / would take in every path
                maps[str(spelled_root)] = remote
        return Naming({**maps, str(spelled): remote_cwd, str(root): remote})

    def prompt(self, message: Message) -> bytes:
        """Rewrites the client's paths in a prompt's links and text, which the agent lacks."""
        params = message.params
        blocks = elements(params.get("prompt"))
        changed = False
        for index, block in enumerate(blocks):
            words = text(block, "text") if text(block, "type") == "text" else ""
            if (renamed := swap_in_text(words, self._maps)) != words:
                blocks[index] = (members(block) or {}) | {"text": renamed}
                changed = True
        if changed:
            params["prompt"] = blocks
        changed |= self._translation.to_server(message)
        return message.changed(params=params) if changed else message.line


def listed(result: Members, named: Mapping[str, str]) -> Members:
    """Keeps only sessions in folders that were `named` here. An editor opens a session in the
    folder that the list gives, so the server could otherwise choose what is sent to it."""
    kept = []
    for entry in objects(result.get("sessions")):
        extras = entry.get("additionalDirectories") or []
        folders = [entry.get("cwd"), *(extras if isinstance(extras, list) else [None])]
        if all(isinstance(folder, str) and folder in named for folder in folders):
            entry["cwd"] = named[entry["cwd"]]
            if extras:
                entry["additionalDirectories"] = [named[folder] for folder in extras]
            kept.append(entry)
    return result | {"sessions": kept}
