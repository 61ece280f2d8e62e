"""Shows a conversation in a terminal, change by change. All that reaches one passes `plain`."""

import codecs
import json
import os
import sys
import time
from typing import TextIO

from actp.acp.conversation import Change
from actp.acp.diffs import Diff
from actp.acp.parts import (
    Attachment,
    Notice,
    Plan,
    Subagent,
    Terminal,
    Text,
    ToolCall,
    Turn,
    label,
)
from actp.acp.shapes import Json
from actp.client.text import one_line, plain
from actp.errors import ActpError

DETAIL_LINES = 40  # of a diff or of a tool's output; a command to approve is always shown whole
# SGR parameters
BOLD = "1"
DIM = "2"
RED = "31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"
_DIFF_STYLES = {"+": GREEN, "-": RED}


class Screen:
    """Writes everything to stdout, or with `answer_only` all but the agent's answer to stderr.

    A piped answer is then exact: nothing is stripped from it and nothing is added.
    With `diffs`, each edit that was made is shown whole.
    """

    def __init__(self, *, answer_only: bool = False, diffs: bool = False) -> None:
        if sys.stdout is None or sys.stderr is None:
            raise ActpError("stdout or stderr is closed. Redirect it to a file instead.")
        self._activity = sys.stderr if answer_only else sys.stdout  # for all but the answer
        self._exact = answer_only and not sys.stdout.isatty()
        self._merged = self._exact and os.path.sameopenfile(1, 2)  # as in `2>&1`
        self._answer_only = answer_only
        self._shows_diffs = diffs
        self._colour = self._activity.isatty() and not os.environ.get("NO_COLOR")
        self._last: TextIO = self._activity
        self._mid_line = False
        self._streaming: object = None
        self._shown: dict[int, object] = {}  # by id(part): what was last said about it
        self._shown_edits: set[int] = set()  # id(tool) of each
        # Joins the halves of a character that a JavaScript agent cut between two chunks.
        self._surrogate_decoder = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._may_hold_half = False

    def show(self, change: Change) -> None:
        part = change.part
        if change.subagent and not isinstance(part, ToolCall | Notice):
            return
        if isinstance(part, Text):
            if change.kind == "replaced":
                self.end_line()
            self._text(part, change.text)
        elif isinstance(part, ToolCall):
            self._tool(part, "  " if change.subagent else "")
        elif isinstance(part, Plan):
            self._plan(part)
        elif isinstance(part, Notice):
            words = filter(None, (part.severity, part.title, part.description))
            self.line(": ".join(words), YELLOW)
        elif isinstance(part, Attachment):
            self.line(_describe(part.block), DIM)
        elif isinstance(part, Subagent) and change.kind == "added":
            self.line(f"* subagent: {one_line(part.title)}", CYAN)
        elif change.kind in ("mode", "model"):
            self.line(f"{change.kind}: {one_line(change.text)}", DIM)
        elif change.turn and not self._answer_only:
            self._turn(change, change.turn)

    def line(self, text: str = "", style: str = "") -> None:
        self.end_line()
        self._write(self._activity, text, style)
        self._write(self._activity, "\n")

    def ask(self, text: str) -> None:
        """Leave the cursor after `text`, for the person to type."""
        self.end_line()
        self._write(self._activity, text, BOLD)

    def entered(self) -> None:
        """The person pressed Enter, which the terminal echoed."""
        self._mid_line = False

    def take_back_line(self) -> None:
        """Remove an unanswered `ask`, where the terminal can."""
        if self._mid_line and self._colour:
            self._activity.buffer.write(b"\r\x1b[K")
            self._mid_line = False

    def end_line(self) -> None:
        self._streaming = None
        if self._mid_line:
            self._write(self._activity if self._exact else self._last, "\n")

    def raw(self, text: str) -> None:
        """Write to stdout: exactly if it is piped, else without control characters."""
        if self._exact:
            self._switch_to(sys.stdout)
            sys.stdout.buffer.write(text.encode(errors="replace"))
            self._mid_line = self._merged and not text.endswith("\n")
        else:
            self._write(sys.stdout, text)

    def flush(self) -> None:
        sys.stdout.flush()
        self._activity.flush()

    def details(self, tool: ToolCall) -> None:
        """What a tool call is about to do, for the person who has to allow it."""
        if diffs := tool.diffs:
            self._diffs(diffs)
        elif isinstance(tool.raw_input, dict) and tool.raw_input:
            for name, value in tool.raw_input.items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                self._block(f"{name}: {text}".split("\n"), limit=None)
        else:
            self._block(tool.text.splitlines(), limit=None)

    def _write(self, stream: TextIO, text: str, style: str = "") -> None:
        if not (text := plain(text)):
            return
        self._switch_to(stream)
        self._mid_line = not text.endswith("\n")
        self._emit(stream, text, style if self._colour else "")

    def _emit(self, stream: TextIO, text: str, style: str) -> None:
        stream.buffer.write(styled(text, style).encode(stream.encoding, "replace"))

    def _switch_to(self, stream: TextIO) -> None:
        if stream is not self._last:
            self._last.flush()
            self._last = stream

    def _text(self, part: Text, text: str) -> None:
        if not text.isascii() or (text and self._may_hold_half):  # decoding every chunk is slow
            self._may_hold_half = not text.isascii()
            text = self._surrogate_decoder.decode(text.encode("utf-16-le", "surrogatepass"))
        if self._streaming is not part:
            self.end_line()
            if part.role != "agent":
                self._write(self._activity, "thinking: " if part.role == "thought" else "> ", DIM)
            self._streaming = part
        if part.role == "agent":
            self.raw(text)
        else:
            self._write(self._activity, text, DIM if part.role == "thought" else BOLD)

    def _tool(self, tool: ToolCall, indent: str) -> None:
        if tool.status == "pending" and tool.raw_input == {}:
            return  # announced while its arguments, and so its real title, are still on their way
        title = one_line(tool.heading)
        if tool.status == "failed":
            if self._has_changed(tool, f"{title}: failed"):
                self.line(f"{indent}* {title}: failed", RED)
                self._block(tool.text.splitlines())
            return
        if self._has_changed(tool, title):
            self.line(f"{indent}* {title}", CYAN)
        if self._shows_diffs and tool.status == "completed":
            self._edits(tool)
        for terminal in tool.terminals:
            succeeded = terminal.exited and not terminal.exit_code
            if succeeded or tool.status in ("completed", "cancelled"):
                self._terminal_output(terminal)

    def _edits(self, tool: ToolCall) -> None:
        if id(tool) not in self._shown_edits and (diffs := tool.diffs):
            self._shown_edits.add(id(tool))
            self._diffs(diffs, limit=None)

    def _terminal_output(self, terminal: Terminal) -> None:
        if terminal.chunks and self._has_changed(terminal, sum(map(len, terminal.chunks))):
            self._block(terminal.text.splitlines())

    def _plan(self, plan: Plan) -> None:
        steps = [f"{e.checkbox} {one_line(e.content)}" for e in plan.entries]
        lines = steps + plan.markdown.splitlines()
        if lines and self._has_changed(plan, lines):
            self.line("* plan", CYAN)
            self._block(lines)

    def _has_changed(self, part: object, summary: object) -> bool:
        before = self._shown.get(id(part))
        self._shown[id(part)] = summary
        return before != summary

    def _turn(self, change: Change, turn: Turn) -> None:
        if change.kind == "prompt":
            if len(turn.prompt) == 1:
                self.line()
                if heading := ", ".join(filter(None, (turn.client, _format_time(turn.started_at)))):
                    self.line(one_line(heading), DIM)
            for line in (change.text or _describe(turn.prompt[-1])).splitlines():
                self.line(f"> {line}", BOLD)
        elif change.kind == "ended":
            self.end_line()
            if turn.error:
                self.line(f"failed: {turn.error}", RED)
            elif turn.stop_reason not in ("", "end_turn"):
                self.line(f"stopped: {one_line(turn.stop_reason)}", YELLOW)

    def _diffs(self, diffs: list[Diff], limit: int | None = DETAIL_LINES) -> None:
        for diff in diffs:
            self._block([one_line(diff.path)])
            self._block(diff.lines, limit, _DIFF_STYLES)

    def _block(
        self,
        lines: list[str],
        limit: int | None = DETAIL_LINES,
        styles: dict[str, str] | None = None,
    ) -> None:
        for line in lines[:limit]:
            self.line(f"  | {line}", (styles or {}).get(line[:1], ""))
        if limit is not None and len(lines) > limit:
            self.line(f"  ... and {len(lines) - limit} more lines", YELLOW)


def styled(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style else text


def _describe(block: Json) -> str:
    return f"[{one_line(label(block))}]"


def _format_time(seconds: float | None) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else ""
    except (OverflowError, OSError, ValueError):
        return ""
