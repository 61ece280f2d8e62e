"""`--model`, `--mode`, `--title` and `--file`, for every command that prompts a session."""

import os
from collections.abc import Collection, Sequence

from actp.acp.client import Agent, Call
from actp.acp.parts import text_block, without_embedded_context
from actp.acp.settings import Settings
from actp.acp.shapes import Json
from actp.client.follower import BlockingFollower
from actp.client.text import one_line
from actp.errors import ActpError
from actp.wire import acp, rpc

MAX_FILE_BYTES = 16 * 1024 * 1024  # for all the files of a prompt
_IMAGE_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


class SessionOptions:
    """Making one reads the files, so that a bad one raises ActpError before anything is started.

    `saved` names the options that came from a remote's defaults. They change only a new session.
    """

    def __init__(
        self,
        model: str | None = None,
        mode: str | None = None,
        title: str | None = None,
        files: Sequence[str] = (),
        saved: Collection[str] = (),
    ) -> None:
        self.model = model
        self.mode = mode
        self.title = None if title is None else _checked_title(title)
        self.files = _read_files(files)  # as ACP content blocks
        self._saved = saved

    def apply(self, client: BlockingFollower, *, is_new: bool = True) -> None:
        """Set up the session that `client` has opened. Raises ActpError.

        A wrong name changes nothing.
        """
        follower = client.follower
        self.check_files(follower.client.agent)
        # The model goes first, since it decides which modes there are.
        wanted = {"model": self.model, "mode": self.mode}
        requests = {
            f"--{kind} {name}": self._choose(follower.conversation.settings, kind, name)
            for kind, name in wanted.items()
            if name is not None and (is_new or kind not in self._saved)
        }
        for flag, (method, params) in requests.items():
            _require(_request(client, method, params), flag)
        if self.title:
            call = _request(client, acp.SET_TITLE, {"title": self.title})
            if call.error and call.error.code == rpc.METHOD_NOT_FOUND:
                raise ActpError("this server is too old for --title. Upgrade actp there.")
            _require(call, "--title")

    def blocks(self, text: str, agent: Agent) -> list[Json]:
        """A prompt of `text` and the files."""
        return [text_block(text), *(_as_taken_by(agent, block) for block in self.files)]

    def check_files(self, agent: Agent) -> None:
        """Raises ActpError if the agent cannot take one of the files."""
        if not agent.takes_images and any(block["type"] == "image" for block in self.files):
            raise ActpError("--file: this agent takes no images. Nothing was sent.")

    def _choose(self, settings: Settings, kind: str, wanted: str) -> tuple[str, Json]:
        try:
            return settings.choose(kind, wanted)
        except ActpError as error:
            if kind not in self._saved:
                raise
            raise ActpError(f"{error}\nThat is a saved flag; see `actp remote defaults`.") from None


def _request(client: BlockingFollower, method: str, params: Json) -> Call:
    follower = client.follower
    params = {"sessionId": follower.session_id, **params}
    return client.wait_for(follower.client.request(method, params))


def _require(call: Call, flag: str) -> None:
    if call.error:
        raise ActpError(f"{flag} was refused: {call.error}")


def _checked_title(title: str) -> str:
    title = one_line(title)
    if not 0 < len(title) <= acp.MAX_TITLE_CHARACTERS:
        raise ActpError(f"--title takes 1 to {acp.MAX_TITLE_CHARACTERS} characters.")
    return title


def _read_files(paths: Sequence[str]) -> list[Json]:
    blocks = []
    room = MAX_FILE_BYTES
    for path in paths:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(room + 1)
        except OSError as error:
            raise ActpError(f"--file: cannot read {path}: {error.strerror}.") from None
        room -= len(data)
        if room < 0:
            raise ActpError(f"--file: with {path}, the files are over {MAX_FILE_BYTES >> 20} MiB.")
        blocks.append(_block(path, data))
    return blocks


def _block(path: str, data: bytes) -> Json:
    from base64 import b64encode
    from urllib.parse import quote

    if media_type := _image_type(data):
        return {"type": "image", "mimeType": media_type, "data": b64encode(data).decode()}
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ActpError(f"--file: {path} is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image.")
    # Not a file: URI, which the agent would look for on its own machine.
    uri = "attachment:///" + quote(os.fsencode(os.path.basename(path)))
    return {"type": "resource", "resource": {"uri": uri, "text": text}}


def _image_type(data: bytes) -> str | None:
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _IMAGE_SIGNATURES.items() if data.startswith(start)), None)


def _as_taken_by(agent: Agent, block: Json) -> Json:
    return block if agent.takes_embedded_context else without_embedded_context(block)
