"""Prompts from the page: their content, and what became of each.

The page keeps a prompt in its own storage until it hears that the prompt's turn has begun. If it
hears that the prompt is lost, it puts the prompt back in the draft.
"""

import base64
from collections.abc import Collection, Iterable
from urllib.parse import quote

from actp.acp.client import Agent
from actp.acp.parts import text_block
from actp.acp.shapes import Json, objects, string
from actp.errors import ActpError

LABEL_CHARACTERS = 32
NOT_ARRIVED = "the connection dropped before your prompt arrived."
_IMAGE_SIGNATURES = {"image/png": b"\x89PNG\r\n\x1a\n", "image/jpeg": b"\xff\xd8\xff"}


class Fates:
    """Follows prompts by label. Older sockets can deliver no more, so what is told is certain."""

    def __init__(self, unsettled: Iterable[str], queued: Collection[str]) -> None:
        self._open = set(unsettled)
        self._in_doubt = self._open - set(queued)  # the history will have their turns, or not
        self._failures: dict[str, str] = {}  # the reason, or nothing for one that was taken back
        self._taken_back: set[str] = set()
        self._news: Json = {}

    def sent(self, label: str) -> None:
        self._open.add(label)

    def taken_back(self, label: str) -> None:
        self._open.add(label)
        self._taken_back.add(label)

    def began(self, label: str) -> None:
        self._settle(label, {"began": True})

    def answered(self, label: str, reason: str) -> None:
        """A turn's mark comes before its prompt's reply, so a prompt that is still open is lost."""
        if label in self._open:
            self._failures[label] = "" if label in self._taken_back else reason

    def take_news(self) -> Json:
        """Call it only once the history has been read."""
        for label in self._in_doubt | self._failures.keys():
            self._settle(label, {"began": False, "reason": self._failures.get(label, NOT_ARRIVED)})
        self._in_doubt.clear()
        self._failures.clear()
        news = self._news
        self._news = {}
        return news

    def _settle(self, label: str, fate: Json) -> None:
        if label in self._open:
            self._open.remove(label)
            self._news[label] = fate


def read_blocks(action: Json, agent: Json) -> list[Json]:
    """A prompt's content, for an agent as the API describes it. Raises ActpError."""
    words = string(action.get("text"))
    blocks = [text_block(words)] if words.strip() else []
    reported = Agent(agent)
    for file in objects(action.get("files")):
        if "text" in file:
            blocks.append(_text_file(file, embedded=reported.takes_embedded_context))
        elif reported.capabilities and not reported.takes_images:
            raise ActpError(f"{agent['name']} takes no images. Remove them, and send it again.")
        else:
            blocks.append(_image(file))
    if not blocks:
        raise ActpError("The prompt is empty.")
    return blocks


def _text_file(file: Json, *, embedded: bool) -> Json:
    name = string(file.get("name"))
    text = string(file["text"])
    if not embedded:
        return text_block(f"\n\nThe attached file {name}:\n\n{text}")
    uri = f"attachment:{quote(name, errors='replace')}"
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": text}}


def _image(file: Json) -> Json:
    """Its bytes decide its type: a model that rejects an image rejects every later turn too."""
    data = string(file.get("data"))
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        content = b""
    for kind, signature in _IMAGE_SIGNATURES.items():
        if content.startswith(signature):
            return {"type": "image", "mimeType": kind, "data": data}
    raise ActpError(f"{string(file.get('name'))} is not a PNG or JPEG image.")
