"""Turns a session's transcript into chat actions.

The actions follow from the transcript alone, never from what a client sent. So a client that
watched a turn, one that joins later and one that comes after a restart all have the same state.
"""

from collections.abc import Callable
from typing import NamedTuple

from actp.acp.conversation import Change, Conversation
from actp.acp.parts import FINAL_STATUSES, Text, ToolCall, Turn
from actp.acp.questions import Permission, read_permission
from actp.acp.shapes import mapping
from actp.doors.ahp import content, protocol
from actp.doors.ahp.reducer import FINISHED, PENDING, ChatState
from actp.server.sessions import MISSING_BEGINNING, PERMISSION_MARK
from actp.wire.jsontext import Json

OWN_PREFIX = "actp-"  # of the ids of turns and sessions that no AHP client named
_DELTAS = {"markdown": "chat/delta", "reasoning": "chat/reasoning"}


class Asked(NamedTuple):
    call: str  # the tool call that shows it
    permission: Permission


class Chat:
    """`emit` gets each action, once `state` has taken it."""

    def __init__(
        self, state: ChatState, name: str, truncated: bool, emit: Callable[[Json], None]
    ) -> None:
        self.state = state
        self.turn_ids: set[str] = set()
        self.asked: dict[int, Asked] = {}  # the active turn's open questions
        self.outlived: dict[int, Permission] = {}  # those still open when a turn ended
        self._conversation = Conversation(name)
        self._emit = emit
        self._preface = MISSING_BEGINNING if truncated else ""
        self._turn: Turn | None = None  # the one that is active, or about to be
        self._notes: dict[int, str] = {}
        self._text: Text | None = None  # the last part shown, while it is text
        self._text_part: Json = {}
        self._unsent: list[str] = []

    @property
    def unmarked(self) -> bool:
        """Whether the active turn is one that nothing will end: an agent's words between turns."""
        return self.state.active is not None and not self._conversation.running

    def feed(self, message: Json) -> None:
        if message.get("method") == PERMISSION_MARK:
            self._follow_permission(mapping(message.get("params")))
        for change in self._conversation.feed(message):
            if change.kind == "updated" and change.part is self._text:
                self._unsent.append(change.text)
            else:
                self._follow(change)

    def flush(self, *, at_end: bool) -> None:
        """Send the text that has gathered. Only at the transcript's end is a prompt known whole."""
        if self._unsent:
            kind = self._text_part["kind"]
            id = self._text_part["id"]
            added = "".join(self._unsent)
            self._unsent = []
            self._act(_DELTAS[kind], partId=id, content=added)
        if at_end and self._turn and self._turn.prompt:
            self._begin()

    def _act(self, kind: str, **fields: object) -> None:
        self.flush(at_end=False)
        action = {"type": kind, "turnId": self._begin()["id"], **fields}
        self.state.apply(action)
        self._emit(action)

    def _follow(self, change: Change) -> None:
        part = change.part
        turn = change.turn
        if isinstance(part, ToolCall):  # a subagent's too, since it may need approval
            if change.kind == "added" or part.id in self.state.calls:
                self._show_tool(part.id, part)
        elif change.subagent or turn is None:
            return
        elif change.kind == "ended":
            self.end()
        elif change.kind == "started":
            self.end()
            self._turn = turn
        elif part is None:
            return
        elif isinstance(part, Text):
            if change.text:  # AHP cannot rewrite a part, so a replaced message is shown anew
                self._show_text(part, change.text)
        elif (words := content.note(part)) and self._notes.get(id(part)) != words:
            self._show_note(words)
            self._notes[id(part)] = words

    # Turns

    def _begin(self) -> Json:
        """The active turn, started if need be."""
        if self.state.active is None:
            turn = self._turn or Turn(0)
            count = len(self.state.turns)
            fresh = turn.label and turn.label not in self.turn_ids
            id = turn.label if fresh else f"{OWN_PREFIX}{count + 1}"
            self.turn_ids.add(id)
            started = turn.started_at and protocol.timestamp(turn.started_at)
            action = {
                "type": "chat/turnStarted",
                "turnId": id,
                "startedAt": started or self.state.summary["modifiedAt"],
                "message": content.message(turn.prompt),
            }
            self.state.apply(action)
            self._emit(action)
            if preface := self._preface:
                self._preface = ""
                self._show_note(preface)
        assert self.state.active
        return self.state.active

    def end(self) -> None:
        turn = self._turn or Turn(0)
        if self.state.active or turn.prompt or turn.error:
            self._show_outcome(turn)
        self.outlived |= {number: asked.permission for number, asked in self.asked.items()}
        self.asked = {}
        self._turn = None
        self._text = None
        self._notes = {}

    def _show_outcome(self, turn: Turn) -> None:
        start = protocol.milliseconds(turn.started_at or 0)
        end = protocol.milliseconds(turn.ended_at or 0)
        duration = max(0, end - start) if start else 0
        if turn.error or turn.error_code is not None:
            error = {"errorType": "agentError", "message": turn.error}
            self._act("chat/error", duration=duration, part={"kind": "error", "error": error})
        elif turn.stop_reason == "cancelled":
            self._act("chat/turnCancelled", duration=duration)
        else:
            if turn.stop_reason not in ("", "end_turn"):
                self._show_note(f"The agent stopped early: {turn.stop_reason}")
            self._act("chat/turnComplete", duration=duration)

    # Parts

    def _show_text(self, part: Text, words: str) -> None:
        if part.role == "user":
            self._show_note(words)
            return
        kind = "markdown" if part.role == "agent" else "reasoning"
        turn = self._begin()
        shown = {"kind": kind, "id": f"{turn['id']}/{len(turn['responseParts'])}", "content": ""}
        self._act("chat/responsePart", part=shown)
        self._text = part
        self._text_part = shown
        self._unsent = [words]

    def _show_note(self, words: str) -> None:
        self._act("chat/responsePart", part={"kind": "systemNotification", "content": words})
        self._text = None

    def _call(self, id: str, tool: ToolCall) -> Json:
        """The tool call's state, started if need be."""
        if id not in self.state.calls:
            title = tool.heading
            names = {"toolName": tool.name or tool.kind, "displayName": tool.name or title}
            self._act("chat/toolCallStart", toolCallId=id, **names)
            self._text = None
        return self.state.calls[id]

    def _show_tool(self, id: str, tool: ToolCall) -> None:
        call = self._call(id, tool)
        title = tool.heading
        if call["status"] == "streaming" and tool.status != "pending":
            ready = content.tool_input(tool) | {"confirmed": "not-needed"}
            self._act("chat/toolCallReady", toolCallId=id, invocationMessage=title, **ready)
        if call["status"] == "streaming" and call.get("invocationMessage") != title:
            self._act("chat/toolCallDelta", toolCallId=id, invocationMessage=title)
        elif call["status"] not in FINISHED and tool.status in FINAL_STATUSES:
            self._act("chat/toolCallComplete", toolCallId=id, result=content.tool_result(tool))
        elif call["status"] == "running":
            output = content.tool_content(tool)
            if output != call.get("content", []):
                self._act("chat/toolCallContentChanged", toolCallId=id, content=output)

    # Permissions

    def _follow_permission(self, mark: Json) -> None:
        number = mark["question"]
        if mark["state"] == "asked":
            self.ask(number, read_permission(number, mapping(mark["request"]), self._conversation))
        else:
            self._settle(number, mark["optionId"])

    def ask(self, number: int, permission: Permission) -> None:
        tool = permission.tool
        id = tool.id
        # A call takes one question at a time, and none once it is over.
        if not id or self.state.calls.get(id, {}).get("status") in (PENDING, *FINISHED):
            id = f"{id}#{number}"
        self._call(id, tool)
        self.asked[number] = Asked(id, permission)
        title = tool.heading
        self._act(
            "chat/toolCallReady",
            toolCallId=id,
            invocationMessage=title,
            confirmationTitle=title,
            options=content.options(permission),
            **content.tool_input(tool),
        )

    def _settle(self, number: int, option: str) -> None:
        asked = self.asked.pop(number, None)
        if asked is None:
            return
        call = self.state.calls[asked.call]
        if call["status"] != PENDING:
            return
        chosen = next((o for o in call["options"] if option and o["id"] == option), None)
        verdict: Json = {"approved": False, "reason": "denied" if chosen else "skipped"}
        if chosen and chosen["kind"] == "approve":
            verdict = {"approved": True, "confirmed": "user-action"}
        if chosen:
            verdict["selectedOptionId"] = chosen["id"]
        self._act("chat/toolCallConfirmed", toolCallId=asked.call, **verdict)
