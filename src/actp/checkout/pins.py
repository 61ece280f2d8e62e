"""What a folder's rules kept back before a server changed them.

Pins belong to the folder and not to a store. A server can always pass for a new one, and so
have a new store made.
"""

import json
from pathlib import Path

import msgspec

from actp.checkout.store import replace_file, to_json
from actp.errors import ActpError


class Pins(msgspec.Struct):
    ignored: set[str] = set()  # files and folders
    filtered: set[str] = set()

    @classmethod
    def load(cls, path: Path) -> "Pins":
        try:
            return msgspec.convert(json.loads(path.read_bytes()), cls)
        except FileNotFoundError:
            return cls()
        except ValueError as error:
            raise ActpError(
                f"{path} is damaged: {error}. Check the folder's .gitignore files, and remove it."
            ) from None

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(path, to_json(self))
