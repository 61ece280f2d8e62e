"""Builds turns from a session's notifications. Every view of a session reads this.

Feed a `Conversation` decoded JSON-RPC notifications, from a transcript or live. Each one returns
the `Change`s that it made, so a view can stream; `turns` is the whole state at any moment.
Agents are not trusted to follow the schema: what cannot be understood changes nothing.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from actp.acp.parts import (
    Attachment,
    Notice,
    Part,
    Plan,
    PlanEntry,
    Role,
    Subagent,
    Terminal,
    Text,
    ToolCall,
    Turn,
    text_block,
)
from actp.acp.settings import Settings
from actp.acp.shapes import Json, mapping, number, objects, string
from actp.wire.acp import FORM_MARK, NOTICE_PREFIX, TURN_MARK
from actp.wire.jsontext import dig

UNREPORTED_FAILURE = "the agent met an error and did not finish; its answer says more"
_METHODS = ("session/update", TURN_MARK, FORM_MARK)

TurnChange = Literal["started", "ended", "prompt", "added", "updated", "replaced"]
SessionChange = Literal["title", "mode", "model", "commands", "usage"]


def reports_failure(update: object) -> bool | None:
    """What a `session_info_update` says of the running turn; None if it says nothing.

    When its model fails, Codex answers with the error's text and still says `end_turn`.
    """
    status = dig(update, "_meta", "codex", "threadStatus", "type")
    return status == "systemError" if status in ("systemError", "active") else None


class Change(Struct):
    """What one notification did. `turn` and `part` are the live objects, not copies.

    started, ended      `turn` began or finished
    prompt              a block was added to `turn.prompt`
    added, updated      `part`, which is `turn.parts[index]`, is new or has changed;
                        for a `Text`, `text` is what was appended
    replaced            the agent rewrote the `Text` in `part`, which now holds `text`
    title, mode, model  that value is now `text`
    commands, usage     that field of `Conversation.settings` has changed
    """

    kind: TurnChange | SessionChange
    turn: Turn | None = None
    part: Part | None = None
    index: int = -1
    text: str = ""
    subagent: str | None = None  # the session id, when the change is in a subagent's turns


class _Location(Struct):
    turn: Turn
    index: int
    part: Any


class Conversation:
    """The turns of one session. With no `session_id`, the first one seen is taken."""

    def __init__(self, session_id: str | None = None) -> None:
        self.session_id = session_id
        self.turns: list[Turn] = []
        self.title = ""
        self.settings = Settings()
        self.subagents: dict[str, Conversation] = {}
        self._subagent_turns: dict[str, Turn] = {}  # the turn that last reported on each
        self._parts: dict[tuple[object, str], _Location] = {}
        self._messages: dict[tuple[Role, str], list[_Location]] = {}
        self._prompts: dict[str, Turn] = {}  # by message id
        self._terminals: dict[str, Terminal] = {}
        self._terminal_calls: dict[str, _Location] = {}  # the tool call that shows each
        self._unshown_terminals: dict[str, Terminal] = {}
        self._prompt_id = ""
        self._agent_failed = False
        self._changes: list[Change] = []

    @property
    def running(self) -> bool:
        return bool(self.turns) and self.turns[-1].state == "running"

    @property
    def mode(self) -> str:
        return self.settings.mode.current

    def turn_of(self, session_id: str | None = None) -> Turn | None:
        """The turn that a subagent works for. For any other session id, the running turn."""
        if session_id in self._subagent_turns:
            return self._subagent_turns[session_id]
        return self.turns[-1] if self.running else None

    def tool_call(self, tool_call_id: str, session_id: str = "") -> ToolCall | None:
        """The call of that session or subagent. If it has none, the only one with this id."""
        key = (ToolCall, tool_call_id)
        owner = self.subagents.get(session_id, self)
        candidates = [owner] if key in owner._parts else [self, *self.subagents.values()]
        found = [each._parts[key].part for each in candidates if key in each._parts]
        return found[0] if len(found) == 1 else None

    def forget_turns(self) -> None:
        """Drop all turns, and keep the title and the settings."""
        self.turns = []
        self.subagents.clear()
        self._parts.clear()
        self._messages.clear()
        self._prompts.clear()
        self._terminals.clear()
        self._terminal_calls.clear()
        self._subagent_turns.clear()

    def feed(self, message: object) -> list[Change]:
        """Apply one decoded notification. Never raises, whatever it holds."""
        if not isinstance(message, dict):
            return []
        method = message.get("method")
        params = mapping(message.get("params"))
        session_id = params.get("sessionId")
        if method not in _METHODS or not isinstance(session_id, str):
            return []
        if self.session_id is None:
            self.session_id = session_id
        if session_id != self.session_id:
            return self._feed_subagent(session_id, message)
        self._changes = []
        if method == TURN_MARK:
            self._mark(params)
        elif method == FORM_MARK:
            self._add(Notice("answer", string(params.get("message")), string(params.get("answer"))))
        else:
            update = mapping(params.get("update"))
            if handler := _HANDLERS.get(string(update.get("sessionUpdate"))):
                handler(self, update)
        return self._changes

    def _feed_subagent(self, session_id: str, message: Json) -> list[Change]:
        if session_id not in self.subagents:
            self.subagents[session_id] = Conversation(session_id)
        changes = self.subagents[session_id].feed(message)
        turn = self.turn_of(session_id)
        for change in changes:
            change.subagent = session_id
            if turn and isinstance(change.part, Subagent):
                self._subagent_turns[change.part.session_id] = turn
        return changes

    # Turns

    def _mark(self, mark: Json) -> None:
        time = number(mark.get("time"))
        if mark.get("state") == "started":
            turn = self._start_turn()
            turn.state = "running"
            turn.started_at = time
            turn.client = string(mark.get("client"))
            turn.label = string(mark.get("label"))
        elif mark.get("state") == "ended":
            if not self._awaits_end_mark():
                self._end_turn(self._current_turn(), mark)
            self.turns[-1].ended_at = time

    def _awaits_end_mark(self) -> bool:
        """Whether the last turn was ended by ACP v2's `idle`, which its mark then repeats."""
        if not self.turns:
            return False
        turn = self.turns[-1]
        return turn.state == "ended" and turn.started_at is not None and turn.ended_at is None

    def _state_update(self, update: Json) -> None:
        if update.get("state") == "running":
            self._current_turn().state = "running"
        elif update.get("state") == "idle" and self.turns and self.turns[-1].state != "ended":
            self._end_turn(self.turns[-1], update)

    def _start_turn(self) -> Turn:
        if self.turns and self.turns[-1].state != "ended":
            self._end_turn(self.turns[-1], {})
        turn = Turn(len(self.turns))
        self.turns.append(turn)
        self._changes.append(Change("started", turn))
        return turn

    def _end_turn(self, turn: Turn, outcome: Json) -> None:
        self._show_remaining_terminals()
        error = mapping(outcome.get("error"))
        turn.state = "ended"
        turn.stop_reason = string(outcome.get("stopReason"))
        turn.error = string(error.get("message"))
        if self._agent_failed and turn.stop_reason == "end_turn":
            turn.error = UNREPORTED_FAILURE
        self._agent_failed = False
        turn.error_code = error["code"] if isinstance(error.get("code"), int) else None
        self._changes.append(Change("ended", turn))

    def _current_turn(self) -> Turn:
        if self.turns and self.turns[-1].state != "ended":
            return self.turns[-1]
        return self._start_turn()

    # Parts

    def _add(self, part: Part, text: str = "") -> _Location:
        turn = self._current_turn()
        turn.parts.append(part)
        location = _Location(turn, len(turn.parts) - 1, part)
        self._report("added", location, text)
        return location

    def _report(self, kind: TurnChange, location: _Location, text: str = "") -> None:
        self._changes.append(Change(kind, location.turn, location.part, location.index, text))

    def _upsert(self, kind: Callable[[str], Any], id: str, *, this_turn: bool = False) -> _Location:
        """Find or add the part with this id, and report it as changed."""
        location = self._parts.get((kind, id))
        if location is None or (this_turn and location.turn is not self._current_turn()):
            location = self._add(kind(id))
            self._parts[kind, id] = location
        else:
            self._report("updated", location)
        return location

    # Messages

    def _chunk(self, role: Role, update: Json) -> None:
        self._append(role, string(update.get("messageId")), mapping(update.get("content")))

    def _thought_chunk(self, update: Json) -> None:
        """A transcript keeps actp's own notices as thoughts, which every client can show."""
        words = string(dig(update, "content", "text"))
        if words.startswith(NOTICE_PREFIX):
            self._add(Notice("info", words.removeprefix(NOTICE_PREFIX).strip(), ""))
        else:
            self._chunk("thought", update)

    def _append(self, role: Role, message_id: str, block: Json) -> None:
        text = string(block.get("text"))
        if block.get("type") != "text":
            if isinstance(block.get("type"), str):
                self._add_to_message(Attachment(role, block), message_id)
        elif text:
            turn = self._current_turn()
            last = turn.parts[-1] if turn.parts else None
            if isinstance(last, Text) and last.role == role and last.message_id == message_id:
                last.chunks.append(text)
                self._changes.append(Change("updated", turn, last, len(turn.parts) - 1, text))
            else:
                self._add_to_message(Text(role, message_id, [text]), message_id, text)

    def _add_to_message(self, part: Text | Attachment, message_id: str, text: str = "") -> None:
        location = self._add(part, text)
        if message_id:
            self._messages.setdefault((part.role, message_id), []).append(location)

    def _whole_message(self, role: Role, update: Json) -> None:
        """ACP v2: the content replaces all that the message held, which it often only repeats."""
        if "content" not in update:
            return
        message_id = string(update.get("messageId"))
        blocks = objects(update["content"])
        known = self._messages.get((role, message_id), [])
        texts = [location for location in known if isinstance(location.part, Text)]
        attached = [each.part.block for each in known if isinstance(each.part, Attachment)]
        if texts:
            self._replace_text(texts, "".join(string(block.get("text")) for block in blocks))
            blocks = [block for block in blocks if block.get("type") != "text"]
        for block in blocks:
            if block not in attached:
                self._append(role, message_id, block)

    def _replace_text(self, locations: list[_Location], text: str) -> None:
        before = "".join(location.part.text for location in locations)
        *earlier, last = locations
        if text.startswith(before):
            if added := text[len(before) :]:
                last.part.chunks.append(added)
                self._report("updated", last, added)
            return
        for location in earlier:
            location.part.chunks = []
            self._report("replaced", location)
        last.part.chunks = [text]
        self._report("replaced", last, text)

    def _user_chunk(self, update: Json) -> None:
        self._user_block(string(update.get("messageId")), mapping(update.get("content")))

    def _user_block(self, message_id: str, block: Json) -> None:
        if not isinstance(block.get("type"), str):
            return
        turn = self._current_turn()
        if turn.state == "running":
            agent_has_begun = bool(turn.parts) and not isinstance(turn.parts[-1], Notice)
            if turn.prompt and agent_has_begun:
                self._append("user", message_id, block)
                return
        elif turn.parts or (turn.prompt and message_id != self._prompt_id):
            turn = self._start_turn()
        self._prompt_id = message_id
        if message_id:
            self._prompts[message_id] = turn
        turn.prompt.append(block)
        self._changes.append(Change("prompt", turn, text=string(block.get("text"))))

    def _user_message(self, update: Json) -> None:
        message_id = string(update.get("messageId"))
        blocks = [block for block in objects(update.get("content")) if string(block.get("type"))]
        if ("user", message_id) in self._messages:
            self._whole_message("user", update)
        elif message_id not in self._prompts:
            for block in blocks:
                self._user_block(message_id, block)
        elif "content" in update:
            self._replace_prompt(self._prompts[message_id], blocks)

    def _replace_prompt(self, turn: Turn, blocks: list[Json]) -> None:
        text = "".join(string(block.get("text")) for block in blocks)
        changed = text != turn.prompt_text
        turn.prompt = blocks or [text_block("")]
        if changed:
            self._changes.append(Change("prompt", turn, text=text))

    # Tool calls and their terminals

    def _tool_call(self, update: Json) -> None:
        tool_call_id = string(update.get("toolCallId"))
        if not tool_call_id:
            return
        # Some agents count their calls from zero again in every turn.
        is_new = update["sessionUpdate"] == "tool_call"
        location = self._upsert(ToolCall, tool_call_id, this_turn=is_new)
        if update["sessionUpdate"] == "tool_call_content_chunk":
            content = objects([update.get("content")])
            location.part.content.extend(content)
        else:
            content = objects(update.get("content"))
            location.part.patch(update)
        for item in content:
            if item.get("type") == "terminal":
                self._show_terminal(self._terminal(string(item.get("terminalId"))), location)

    def _terminal(self, terminal_id: str) -> Terminal:
        return self._terminals.setdefault(terminal_id, Terminal(terminal_id))

    def _show_terminal(self, terminal: Terminal, location: _Location) -> None:
        if terminal not in location.part.terminals:
            location.part.terminals.append(terminal)
        self._terminal_calls[terminal.id] = location
        self._unshown_terminals.pop(terminal.id, None)

    def _terminal_update(self, update: Json) -> None:
        terminal_id = string(update.get("terminalId"))
        if not terminal_id:
            return
        terminal = self._terminal(terminal_id)
        if update["sessionUpdate"] == "terminal_output_chunk":
            terminal.append(update.get("data"))
        else:
            terminal.patch(update)
        if terminal_id in self._terminal_calls:
            self._report("updated", self._terminal_calls[terminal_id])
        else:
            self._unshown_terminals[terminal_id] = terminal

    def _show_remaining_terminals(self) -> None:
        """Give a tool call to each terminal that none has named by the end of its turn."""
        for terminal in list(self._unshown_terminals.values()):
            tool = ToolCall(terminal.id, terminal.command, kind="execute", status="in_progress")
            if terminal.exited:
                tool.status = "failed" if terminal.exit_code else "completed"
            self._show_terminal(terminal, self._add(tool))

    # The rest

    def _plan(self, source: Json) -> None:
        plan_id = string(source.get("planId"))
        if not plan_id and not isinstance(source.get("entries"), list):
            return
        plan = self._upsert(Plan, plan_id, this_turn=True).part
        plan.markdown = string(source.get("content"))
        plan.entries = [
            PlanEntry(string(entry.get("content")), string(entry.get("status")))
            for entry in objects(source.get("entries"))
        ]

    def _plan_removed(self, update: Json) -> None:
        plan_id = string(update.get("planId"))
        if (Plan, plan_id) in self._parts:
            plan = self._upsert(Plan, plan_id).part
            plan.entries = []
            plan.markdown = ""

    def _notice(self, update: Json) -> None:
        if title := string(update.get("title")):
            severity = string(update.get("severity")) or "info"
            self._add(Notice(severity, title, string(update.get("description"))))

    def _subagent(self, update: Json) -> None:
        if session_id := string(update.get("sessionId")):
            subagent = self._upsert(Subagent, session_id).part
            subagent.title = string(update.get("title")) or subagent.title
            if self.running:
                self._subagent_turns[session_id] = self.turns[-1]

    def _session_info(self, update: Json) -> None:
        if (failed := reports_failure(update)) is not None and self.running:
            self._agent_failed = failed
        title = update.get("title")
        if isinstance(title, str) and title != self.title:
            self.title = title
            self._changes.append(Change("title", text=title))

    def _settings(self, update: Json) -> None:
        settings = self.settings
        mode = settings.mode.current
        model = settings.model.current
        commands = settings.commands
        settings.read(update)
        if settings.mode.current != mode:
            self._changes.append(Change("mode", text=settings.mode.current))
        if settings.model.current != model:
            self._changes.append(Change("model", text=settings.model.current))
        if settings.commands != commands:
            self._changes.append(Change("commands"))

    def _usage(self, update: Json) -> None:
        self.settings.usage.patch(update)
        self._changes.append(Change("usage"))


_HANDLERS: dict[str, Callable[[Conversation, Json], None]] = {
    "agent_message_chunk": lambda self, update: self._chunk("agent", update),
    "agent_thought_chunk": Conversation._thought_chunk,
    "user_message_chunk": Conversation._user_chunk,
    "agent_message": lambda self, update: self._whole_message("agent", update),
    "agent_thought": lambda self, update: self._whole_message("thought", update),
    "user_message": Conversation._user_message,
    "tool_call": Conversation._tool_call,
    "tool_call_update": Conversation._tool_call,
    "tool_call_content_chunk": Conversation._tool_call,
    "terminal_update": Conversation._terminal_update,
    "terminal_output_chunk": Conversation._terminal_update,
    "plan": Conversation._plan,
    "plan_update": lambda self, update: self._plan(mapping(update.get("plan"))),
    "plan_removed": Conversation._plan_removed,
    "notice": Conversation._notice,
    "subagent_update": Conversation._subagent,
    "state_update": Conversation._state_update,
    "session_info_update": Conversation._session_info,
    "current_mode_update": Conversation._settings,
    "config_option_update": Conversation._settings,
    "available_commands_update": Conversation._settings,
    "usage_update": Conversation._usage,
}
