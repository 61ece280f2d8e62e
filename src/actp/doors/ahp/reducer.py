"""Applies chat actions to a chat's state, which is also its snapshot.

It must agree with AHP's own reducer on every action. The tests compare it with VS Code's.
"""

from actp.doors.ahp import protocol
from actp.wire.jsontext import Json

PENDING = "pending-confirmation"
FINISHED = ("completed", "cancelled")
_ENDINGS = {
    "chat/turnComplete": "complete",
    "chat/turnCancelled": "cancelled",
    "chat/error": "error",
}
_NAMES = ("toolCallId", "toolName", "displayName", "invocationMessage")


class ChatState:
    def __init__(self, resource: str, modified_at: str) -> None:
        self.summary: Json = {
            "resource": resource,
            "title": "",  # no action could change it; the session has the title
            "status": protocol.IDLE,
            "modifiedAt": modified_at,
        }
        self.turns: list[Json] = []
        self.active: Json | None = None
        self.draft: Json | None = None
        self.calls: dict[str, Json] = {}  # the active turn's
        self._texts: dict[str, Json] = {}
        self._pending: set[str] = set()

    def snapshot(self) -> Json:
        optional = {"activeTurn": self.active, "draft": self.draft}
        present = {key: item for key, item in optional.items() if item is not None}
        return self.summary | {"turns": self.turns} | present

    def apply(self, action: Json) -> None:
        kind = action["type"]
        turn = self.active
        if kind == "chat/draftChanged":
            self.draft = action.get("draft")
        elif kind == "chat/turnStarted":
            self.active = {"id": action["turnId"], "responseParts": []}
            self.active |= _pick(action, "startedAt", "message")
            self.summary |= {"status": protocol.WORKING, "modifiedAt": action["startedAt"]}
        elif turn is None:
            return
        elif kind in ("chat/delta", "chat/reasoning"):
            self._texts[action["partId"]]["content"] += action["content"]
        elif kind == "chat/responsePart":
            part = dict(action["part"])
            turn["responseParts"].append(part)
            self._texts[part.get("id", "")] = part
        elif kind == "chat/toolCallStart":
            call = _pick(action, *_NAMES) | {"status": "streaming"}
            self.calls[action["toolCallId"]] = call
            turn["responseParts"].append({"kind": "toolCall", "toolCall": call})
        elif kind in _ENDINGS:
            self._end(turn, action)
        else:
            self._change_call(action["toolCallId"], action)

    def _change_call(self, id: str, action: Json) -> None:
        call = self.calls[id]
        _replace(call, _changed(call, action))
        if call["status"] == PENDING:
            self._pending.add(id)
        else:
            self._pending.discard(id)
        self.summary["status"] = protocol.NEEDS_INPUT if self._pending else protocol.WORKING

    def _end(self, turn: Json, action: Json) -> None:
        for call in self.calls.values():
            if call["status"] not in FINISHED:
                kept = {"invocationMessage": ""} | _pick(call, *_NAMES, "toolInput")
                _replace(call, kept | {"status": "cancelled", "reason": "skipped"})
        failed = "part" in action
        if failed:
            turn["responseParts"].append(action["part"])
        self.turns.append(
            turn | {"duration": action["duration"], "state": _ENDINGS[action["type"]]}
        )
        self.summary["status"] = protocol.FAILED if failed else protocol.IDLE
        self.summary["modifiedAt"] = protocol.later(turn["startedAt"], action["duration"])
        self.active = None
        self.calls = {}
        self._texts = {}
        self._pending = set()


def _changed(call: Json, action: Json) -> Json:
    """A tool call's next state. Each status keeps only some fields of the one before."""
    kept = _pick(call, *_NAMES, "toolInput")
    match action["type"]:
        case "chat/toolCallReady":
            fields = ("invocationMessage", "toolInput", "confirmed", "options", "confirmationTitle")
            status = "running" if "confirmed" in action else PENDING
            return kept | _pick(action, *fields) | {"status": status}
        case "chat/toolCallConfirmed":
            chosen = [o for o in call["options"] if o["id"] == action.get("selectedOptionId")]
            if chosen:
                kept["selectedOption"] = chosen[0]
            status = "running" if action["approved"] else "cancelled"
            return kept | _pick(action, "confirmed", "reason") | {"status": status}
        case "chat/toolCallComplete":
            kept |= {"confirmed": "not-needed"} | _pick(call, "confirmed", "selectedOption")
            return {**kept, **action["result"], "status": "completed"}
    return call | _pick(action, "invocationMessage", "content")


def _pick(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if name in source}


def _replace(target: Json, content: Json) -> None:
    target.clear()
    target.update(content)
