"""Folds a session's notifications into turns. Every view of a session reads this.

Feed a `Conversation` decoded JSON-RPC notifications, from a transcript or live. Each one returns
the `Change`s that it made, so a view can stream; `turns` is the whole state at any moment.
Agents are not trusted to follow the schema: what cannot be understood changes nothing.
"""

import difflib
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from actp.wire.acp import TURN_MARK

Json = dict[str, Any]
Role = Literal["agent", "thought", "user"]

MAX_COMPARED_LINE_PAIRS = 25_000_000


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


class Diff(Struct):
    """A change to a file: both versions (`old` is None for a new file), or a ready `patch`."""

    path: str = ""
    old: str | None = None
    new: str = ""
    patch: str = ""

    @property
    def lines(self) -> list[str]:
        """As in a unified diff. In files too long to compare, all between the ends is replaced."""
        if self.patch:
            return self.patch.splitlines()
        old, new = (self.old or "").splitlines(), self.new.splitlines()
        if len(old) * len(new) <= MAX_COMPARED_LINE_PAIRS:
            return list(difflib.unified_diff(old, new, lineterm=""))[2:]
        head = _shared_start(old, new)
        tail = _shared_start(old[head:][::-1], new[head:][::-1])
        old, new = old[head : len(old) - tail], new[head : len(new) - tail]
        place = f"@@ -{head + 1},{len(old)} +{head + 1},{len(new)} @@"
        return [place, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]


def _shared_start(first: list[str], second: list[str]) -> int:
    different = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(different, min(len(first), len(second)))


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

    def patch(self, update: Json) -> None:
        """Take the fields that an update, or a permission request's `toolCall`, sets."""
        for name in ("title", "name", "kind", "status"):
            if isinstance(update.get(name), str):
                setattr(self, name, update[name])
        for name in ("content", "locations"):
            if isinstance(update.get(name), list):
                setattr(self, name, objects(update[name]))
        self.raw_input = update.get("rawInput", self.raw_input)
        self.raw_output = update.get("rawOutput", self.raw_output)

    @property
    def diffs(self) -> list[Diff]:
        return [
            Diff(
                path=string(item.get("path")),
                old=item["oldText"] if isinstance(item.get("oldText"), str) else None,
                new=string(item.get("newText")),
                patch=string(mapping(item.get("patch")).get("text")),
            )
            for item in self.content
            if item.get("type") == "diff"
        ]

    @property
    def text(self) -> str:
        """What the call has to say in words: its text content, else its raw output."""
        texts = (string(mapping(item.get("content")).get("text")) for item in self.content)
        return "\n".join(filter(None, texts)) or string(self.raw_output)


class PlanEntry(Struct):
    content: str
    status: str


class Plan(Struct, tag="plan"):
    """A list of steps, or a document. A plan that the agent removed is empty."""

    id: str
    entries: list[PlanEntry] = []
    markdown: str = ""


class Notice(Struct, tag="notice"):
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
    """

    index: int
    state: Literal["running", "ended", "unknown"] = "unknown"
    prompt: list[Json] = []
    parts: list[Part] = []
    client: str = ""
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
        return "".join(p.text for p in self.parts if isinstance(p, Text) and p.role == "agent")


class Change(Struct):
    """What one notification did. `turn` and `part` are the live objects, not copies.

    started, ended    `turn` began or finished
    prompt            a block was added to `turn.prompt`
    added, updated    `part`, which is `turn.parts[index]`, is new or has changed;
                      for a `Text`, `text` is what was appended
    title, mode       the conversation's field of that name is now `text`
    """

    kind: Literal["started", "ended", "prompt", "added", "updated", "title", "mode"]
    turn: Turn | None = None
    part: Part | None = None
    index: int = -1
    text: str = ""
    subagent: str | None = None  # the session id, when the change is in a subagent's turns


class _Place(Struct):
    turn: Turn
    index: int
    part: Any


class Conversation:
    """The turns of one session. With no `session_id`, the first one seen is taken."""

    def __init__(self, session_id: str | None = None) -> None:
        self.session_id = session_id
        self.turns: list[Turn] = []
        self.title = ""
        self.mode = ""
        self.subagents: dict[str, Conversation] = {}
        self._places: dict[tuple[object, str], _Place] = {}
        self._prompt_id = ""
        self._changes: list[Change] = []

    @property
    def running(self) -> bool:
        return bool(self.turns) and self.turns[-1].state == "running"

    def tool_call(self, tool_call_id: str) -> ToolCall | None:
        place = self._places.get((ToolCall, tool_call_id))
        return place.part if place else None

    def feed(self, message: object) -> list[Change]:
        """Apply one decoded notification. Never raises, whatever it holds."""
        if not isinstance(message, dict):
            return []
        method, params = message.get("method"), mapping(message.get("params"))
        session_id = params.get("sessionId")
        if method not in ("session/update", TURN_MARK) or not isinstance(session_id, str):
            return []
        if self.session_id is None:
            self.session_id = session_id
        if session_id != self.session_id:
            return self._feed_subagent(session_id, message)
        self._changes = []
        if method == TURN_MARK:
            self._mark(params)
        else:
            update = mapping(params.get("update"))
            if handler := _HANDLERS.get(string(update.get("sessionUpdate"))):
                handler(self, update)
        return self._changes

    def _feed_subagent(self, session_id: str, message: Json) -> list[Change]:
        if session_id not in self.subagents:
            self.subagents[session_id] = Conversation(session_id)
        changes = self.subagents[session_id].feed(message)
        for change in changes:
            change.subagent = session_id
        return changes

    def _mark(self, mark: Json) -> None:
        time = mark["time"] if isinstance(mark.get("time"), int | float) else None
        if mark.get("state") == "started":
            turn = self._start()
            turn.state, turn.started_at, turn.client = "running", time, string(mark.get("client"))
        elif mark.get("state") == "ended":
            self._end(self._current(), mark).ended_at = time

    def _state(self, update: Json) -> None:
        """ACP v2 tells the same story as marks do."""
        if not self.turns or self.turns[-1].state == "ended":
            if update.get("state") == "running":
                self._start().state = "running"
        elif update.get("state") == "running":
            self.turns[-1].state = "running"
        elif update.get("state") == "idle":
            self._end(self.turns[-1], update)

    def _start(self) -> Turn:
        if self.turns and self.turns[-1].state != "ended":
            self._end(self.turns[-1], {})
        turn = Turn(len(self.turns))
        self.turns.append(turn)
        self._changes.append(Change("started", turn))
        return turn

    def _end(self, turn: Turn, outcome: Json) -> Turn:
        error = mapping(outcome.get("error"))
        turn.state, turn.stop_reason = "ended", string(outcome.get("stopReason"))
        turn.error = string(error.get("message"))
        turn.error_code = error["code"] if isinstance(error.get("code"), int) else None
        self._changes.append(Change("ended", turn))
        return turn

    def _current(self) -> Turn:
        return self.turns[-1] if self.turns and self.turns[-1].state != "ended" else self._start()

    def _add(self, part: Part, text: str = "") -> _Place:
        turn = self._current()
        turn.parts.append(part)
        self._changes.append(Change("added", turn, part, len(turn.parts) - 1, text))
        return _Place(turn, len(turn.parts) - 1, part)

    def _touch(self, kind: Callable[[str], Any], key: str, *, this_turn: bool = False) -> Any:
        """The part with this id, added if need be, and reported as changed."""
        place = self._places.get((kind, key))
        if place is None or (this_turn and place.turn is not self._current()):
            place = self._places[kind, key] = self._add(kind(key))
        else:
            self._changes.append(Change("updated", place.turn, place.part, place.index))
        return place.part

    def _chunk(self, role: Role, update: Json) -> None:
        block = mapping(update.get("content"))
        text = block.get("text")
        if block.get("type") != "text":
            if isinstance(block.get("type"), str):
                self._add(Attachment(role, block))
        elif text and isinstance(text, str):
            turn, message_id = self._current(), string(update.get("messageId"))
            last = turn.parts[-1] if turn.parts else None
            if isinstance(last, Text) and last.role == role and last.message_id == message_id:
                last.chunks.append(text)
                self._changes.append(Change("updated", turn, last, len(turn.parts) - 1, text))
            else:
                self._add(Text(role, message_id, [text]), text)

    def _user_chunk(self, update: Json) -> None:
        block, message_id = mapping(update.get("content")), string(update.get("messageId"))
        if not isinstance(block.get("type"), str):
            return
        turn = self._current()
        if turn.state == "running":
            if turn.prompt and any(not isinstance(part, Notice) for part in turn.parts[-1:]):
                self._chunk("user", update)
                return
        elif turn.parts or (turn.prompt and message_id != self._prompt_id):
            turn = self._start()
        self._prompt_id = message_id
        turn.prompt.append(block)
        self._changes.append(Change("prompt", turn, text=string(block.get("text"))))

    def _tool(self, update: Json) -> None:
        if tool_call_id := string(update.get("toolCallId")):
            # Some agents count their calls from zero again in every turn.
            is_new = update["sessionUpdate"] == "tool_call"
            tool = self._touch(ToolCall, tool_call_id, this_turn=is_new)
            if update["sessionUpdate"] == "tool_call_content_chunk":
                tool.content.extend(objects([update.get("content")]))
            else:
                tool.patch(update)

    def _plan(self, source: Json) -> None:
        if not isinstance(source.get("entries"), list) and not string(source.get("planId")):
            return
        plan = self._touch(Plan, string(source.get("planId")), this_turn=True)
        plan.markdown = string(source.get("content"))
        plan.entries = [
            PlanEntry(string(entry.get("content")), string(entry.get("status")))
            for entry in objects(source.get("entries"))
        ]

    def _plan_removed(self, update: Json) -> None:
        if (Plan, string(update.get("planId"))) in self._places:
            plan = self._touch(Plan, string(update.get("planId")))
            plan.entries, plan.markdown = [], ""

    def _notice(self, update: Json) -> None:
        if title := string(update.get("title")):
            severity = string(update.get("severity")) or "info"
            self._add(Notice(severity, title, string(update.get("description"))))

    def _subagent(self, update: Json) -> None:
        if session_id := string(update.get("sessionId")):
            subagent = self._touch(Subagent, session_id)
            subagent.title = string(update.get("title")) or subagent.title

    def _set(self, name: Literal["title", "mode"], value: object) -> None:
        if isinstance(value, str) and value != getattr(self, name):
            setattr(self, name, value)
            self._changes.append(Change(name, text=value))

    def _options(self, update: Json) -> None:
        for option in objects(update.get("configOptions")):
            if option.get("category") == "mode":
                self._set("mode", option.get("currentValue"))


_HANDLERS: dict[str, Callable[[Conversation, Json], None]] = {
    "agent_message_chunk": lambda self, update: self._chunk("agent", update),
    "agent_thought_chunk": lambda self, update: self._chunk("thought", update),
    "user_message_chunk": Conversation._user_chunk,
    "tool_call": Conversation._tool,
    "tool_call_update": Conversation._tool,
    "tool_call_content_chunk": Conversation._tool,
    "plan": Conversation._plan,
    "plan_update": lambda self, update: self._plan(mapping(update.get("plan"))),
    "plan_removed": Conversation._plan_removed,
    "notice": Conversation._notice,
    "subagent_update": Conversation._subagent,
    "state_update": Conversation._state,
    "session_info_update": lambda self, update: self._set("title", update.get("title")),
    "current_mode_update": lambda self, update: self._set("mode", update.get("currentModeId")),
    "config_option_update": Conversation._options,
}


def label(block: Json) -> str:
    """A few words for a content block that cannot be shown."""
    name = block.get("uri") or mapping(block.get("resource")).get("uri") or block.get("mimeType")
    return f"{block['type']} {string(name)}"


def field_choices(spec: Json) -> list[tuple[str, Any]]:
    """The titles and values that a field of an agent's form offers; none if it is typed in."""
    if spec.get("type") == "boolean":
        return [("Yes", True), ("No", False)]
    spec = mapping(spec.get("items")) or spec
    if isinstance(spec.get("enum"), list):
        return [(str(value), value) for value in spec["enum"]]
    titled = objects(spec.get("oneOf") or spec.get("anyOf"))
    return [
        (str(option.get("title", option.get("const"))), option.get("const")) for option in titled
    ]


def string(value: object) -> str:
    """`value` if it is a string, else an empty one. `mapping` and `objects` do likewise."""
    return value if isinstance(value, str) else ""


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
