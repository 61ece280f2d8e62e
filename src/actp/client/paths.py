"""What --cwd and --map do to the folders in a client's requests."""

from collections.abc import Sequence

from actp.errors import ActpError
from actp.wire import acp
from actp.wire.folders import swap_prefix
from actp.wire.jsontext import value
from actp.wire.rpc import Message


class Paths:
    """Raises ActpError for a malformed map."""

    def __init__(self, cwd: str | None = None, maps: Sequence[str] = ()) -> None:
        self._cwd = cwd
        self._maps: dict[str, str] = {}
        for entry in maps:
            source, _, target = entry.partition("=")
            if not (source and target):
                raise ActpError(f"--map {entry}: write it like --map /local/app=actp://app")
            self._maps[source] = target

    def _folder(self, path: object) -> object:
        return (isinstance(path, str) and swap_prefix(path, self._maps)) or path

    def to_server(self, message: Message) -> bool:
        """Translate the parameters in place. True if they may have changed."""
        if message.method not in acp.SETUP_METHODS or not (self._cwd or self._maps):
            return False
        params = message.params
        cwd = value(params.get("cwd"))
        if cwd is not None or (self._cwd and message.method != "session/list"):
            params["cwd"] = self._cwd or self._folder(cwd)
        if isinstance(extras := value(params.get("additionalDirectories")), list):
            params["additionalDirectories"] = list(map(self._folder, extras))
        return bool(params)
