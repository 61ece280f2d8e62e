"""What forwarded MCP servers last said of themselves, for an agent that starts with no client."""

import hashlib
from contextlib import suppress
from pathlib import Path

from actp.config.writing import write_private
from actp.core.records import Run
from actp.errors import ActpError
from actp.wire.jsontext import Json, encode, text, value

FOLDER = "mcp"  # in the state folder
MAX_ANSWERS_BYTES = 1 << 20  # of one server
MAX_SERVERS = 64  # of one token; the least recent are forgotten


class Answers:
    """An agent can write what it likes here, so only the runs of its own token read it. Blocks."""

    def __init__(self, state_dir: str, run: Run, server: Json) -> None:
        self._folder = Path(state_dir, FOLDER, _digest(run.user, run.token, run.sandbox))
        self._path = self._folder / _digest(run.agent, text(server, "name"), text(server, "id"))

    def load(self) -> Json:
        with suppress(OSError):
            if isinstance(found := value(self._path.read_bytes()), dict):
                return found
        return {}

    def save(self, data: bytes) -> None:
        with suppress(OSError, ActpError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            write_private(str(self._path), data)
            by_age = sorted(self._folder.iterdir(), key=lambda path: path.stat().st_mtime)
            for path in by_age[:-MAX_SERVERS]:
                path.unlink()


def _digest(*parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()[:32]
