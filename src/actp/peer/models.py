"""What the SDK returns and raises."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from actp.errors import Refused

Json = dict[str, Any]


class RelayError(Refused):
    """`status` and `code` are the API's; they are 0 and ERR_UNREACHABLE if no answer came."""


@dataclass(frozen=True)
class Part:
    """`content` is a string for "text" and any JSON for "data". A "file" has a `url`."""

    type: str = "text"
    content: Any = None
    url: str | None = None
    media_type: str | None = None
    filename: str | None = None

    @classmethod
    def from_dict(cls, part: Mapping[str, Any]) -> "Part":
        return cls(**{name: part[name] for name in cls.__dataclass_fields__ if name in part})

    def to_dict(self) -> Json:
        given = {name: item for name, item in vars(self).items() if item is not None}
        return given if self.type == "file" else {"content": None, **given}


@dataclass(frozen=True)
class Message:
    message_id: str
    peer_id: str
    role: str
    parts: list[Part]
    text: str  # its text parts, a line apart
    seq: int  # its place in the node's events
    ts: str
    direction: str = "inbound"
    task_id: str | None = None
    context_id: str | None = None
    correlation_id: str | None = None
    automatic: bool = False  # a coding agent's answer
    raw: Json = field(default_factory=dict, repr=False)

    @property
    def from_peer(self) -> str | None:
        return self.peer_id if self.direction == "inbound" else None

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> "Message":
        known = {name: entry[name] for name in cls.__dataclass_fields__ if name in entry}
        known["parts"] = [Part.from_dict(part) for part in entry["parts"]]
        return cls(**known)


@dataclass(frozen=True)
class Task:
    task_id: str
    status: str
    payload: Any
    artifacts: list[Any]
    created_at: str
    updated_at: str
    peer_id: str | None = None
    context_id: str | None = None
    output: Any = None
    error: str | None = None

    def is_terminal(self) -> bool:
        return self.status in ("completed", "failed", "canceled")

    @classmethod
    def from_dict(cls, task: Mapping[str, Any]) -> "Task":
        return cls(**{name: task[name] for name in cls.__dataclass_fields__ if name in task})
