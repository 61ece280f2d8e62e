"""What a turn is made of."""

import base64
import re
from typing import Any, Literal

from msgspec import Struct

from actp.acp.diffs import Diff, read_diff
from actp.acp.shapes import Json, mapping, number, objects, string

Role = Literal["agent", "thought", "user"]

FINAL_STATUSES = ("completed", "failed", "cancelled")  # of a tool call
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Text(Struct, tag="text"):
    """One message. The role is "user" for words that were put into a turn while it ran."""

    role: Role
    message_id: str = ""
    chunks: list[str] = []

    @property
    def text(self) -> str:
        # JavaScript agents can cut a chunk between the two halves of a character.
        return "".join(self.chunks).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Attachment(Struct, tag="attachment"):
    """A content block that is not text: an image, a sound, a resource or a link to one."""

    role: Role
    block: Json


class Terminal(Struct):
    """A command that an ACP v2 agent runs, and its output so far."""

    id: str
    command: str = ""
    chunks: list[bytes] = []
    exited: bool = False
    exit_code: float | None = None

    @property
    def text(self) -> str:
        """The output, without colours and cursor movements."""
        output = b"".join(self.chunks).decode(errors="replace")
        return without_escapes(output).replace("\r\n", "\n")

    def append(self, encoded: object) -> None:
        try:
            self.chunks.append(base64.b64decode(string(encoded)))
        except ValueError:
            return

    def patch(self, update: Json) -> None:
        """Apply a `terminal_update`. An absent field is kept, and a null one is cleared."""
        if "command" in update:
            self.command = string(update["command"])
        if "output" in update:
            self.chunks = []
            self.append(mapping(update["output"]).get("data"))
        if "exitStatus" in update:
            self.exited = isinstance(update["exitStatus"], dict)
            self.exit_code = number(mapping(update["exitStatus"]).get("exitCode"))


class ToolCall(Struct, tag="tool"):
    id: str
    title: str = ""
    name: str = ""
    kind: str = "other"
    status: str = "pending"
    content: list[Json] = []
    locations: list[Json] = []
    raw_input: Any = None
    raw_output: Any = None
    terminals: list[Terminal] = []
    output_chunks: list[str] = []  # of a command, where Codex streams them in `_meta`

    def patch(self, update: Json) -> None:
        """Take the fields that an update, or a permission request's `toolCall`, sets."""
        for name in ("title", "name", "kind", "status"):
            if isinstance(update.get(name), str):
                setattr(self, name, update[name])
        for name in ("content", "locations"):
            if isinstance(update.get(name), list):
                setattr(self, name, objects(update[name]))
        if update.get("rawInput") is not None:
            self.raw_input = update["rawInput"]
        if update.get("rawOutput") is not None:
            self.raw_output = update["rawOutput"]
        streamed = mapping(mapping(update.get("_meta")).get("terminal_output_delta"))
        if chunk := string(streamed.get("data")):
            self.output_chunks.append(chunk)

    @property
    def heading(self) -> str:
        """The best short description that the agent has given."""
        return self.title or self.name or self.kind

    @property
    def diffs(self) -> list[Diff]:
        return [read_diff(item) for item in self.content if item.get("type") == "diff"]

    @property
    def paths(self) -> list[str]:
        """The files that it says it touches."""
        found = (string(location.get("path")) for location in self.locations)
        return list(dict.fromkeys(filter(None, found)))

    @property
    def attachments(self) -> list[Json]:
        """Its content blocks that are not text, such as images."""
        blocks = (mapping(item.get("content")) for item in self.content)
        return [block for block in blocks if string(block.get("type")) not in ("", "text")]

    @property
    def proposed_plan(self) -> str:
        """The Markdown of a plan that the agent wants approved. Empty for any other call."""
        if self.kind != "switch_mode":
            return ""
        return string(mapping(self.raw_input).get("plan")) or self.text

    @property
    def streamed_output(self) -> str:
        return without_escapes("".join(self.output_chunks))

    @property
    def text(self) -> str:
        """Its text content and its terminals' output. With neither, its raw output."""
        texts = [string(mapping(item.get("content")).get("text")) for item in self.content]
        texts += [terminal.text for terminal in self.terminals]
        return "\n".join(filter(None, texts)) or string(self.raw_output)


class PlanEntry(Struct):
    content: str
    status: str

    @property
    def checkbox(self) -> str:
        """Its status, for plain text."""
        return {"completed": "[x]", "in_progress": "[>]"}.get(self.status, "[ ]")


class Plan(Struct, tag="plan"):
    """A list of steps, or a document. A plan that the agent removed is empty."""

    id: str
    entries: list[PlanEntry] = []
    markdown: str = ""


class Notice(Struct, tag="notice"):
    """With the severity "answer", a form's message and what it was answered with."""

    severity: str
    title: str
    description: str = ""


class Subagent(Struct, tag="subagent"):
    """Where a subagent started. Its own turns are in `Conversation.subagents[session_id]`."""

    session_id: str
    title: str = ""


Part = Text | Attachment | ToolCall | Plan | Notice | Subagent


class Turn(Struct):
    """A prompt and what came of it. What arrives between turns gets a turn with no prompt.

    `state` is "unknown" in a history without marks, which does not say when a turn is over.
    `label` is the turn's identity, if the client that sent the prompt gave it one.
    """

    index: int
    state: Literal["running", "ended", "unknown"] = "unknown"
    prompt: list[Json] = []
    parts: list[Part] = []
    client: str = ""
    label: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    stop_reason: str = ""
    error: str = ""
    error_code: int | None = None

    @property
    def prompt_text(self) -> str:
        return "".join(string(block.get("text")) for block in self.prompt)

    @property
    def answer(self) -> str:
        messages = (part for part in self.parts if isinstance(part, Text))
        return "".join(message.text for message in messages if message.role == "agent")


def without_escapes(output: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", output)


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def without_embedded_context(block: Json) -> Json:
    """A text resource as plain text, for an agent that takes no resources."""
    resource = mapping(block.get("resource"))
    if block.get("type") != "resource" or "text" not in resource:
        return block
    return text_block(f"\n\n{string(resource.get('uri'))}\n\n{string(resource['text'])}")


def label(block: Json) -> str:
    """A few words for a content block that cannot be shown."""
    name = block.get("uri") or mapping(block.get("resource")).get("uri") or block.get("mimeType")
    return f"{block['type']} {string(name)}"
