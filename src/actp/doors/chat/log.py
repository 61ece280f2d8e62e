"""A conversation as rows of HTML. A page gets the last screens of it, then only what changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from actp.acp.conversation import Change
from actp.acp.parts import FINAL_STATUSES, Part, Text, ToolCall, Turn
from actp.doors.chat.markup import pieces, show
from actp.wire.jsontext import Json

PAGE_ROWS = 60  # shown at first, and added by "Show earlier"
PAGE_CHARACTERS = 60_000  # of HTML, if that comes first
CATCH_UP_PAGES = 5  # in one frame, on the way back to a given row

Row = tuple[int, int, str]  # its position, and its HTML


class Position(NamedTuple):
    entry: int
    piece: int  # only a long message has more than one


START = Position(0, 0)


@dataclass
class _Entry:
    macro: str
    subject: Turn | Part
    nested: bool  # whether it is a subagent's
    abandoned: bool = False  # a tool call that its turn left unfinished


class Log:
    """Updates that have `replaces` stand for all rows from its first position up to its second."""

    def __init__(self) -> None:
        self._goal: Position | None = None  # the page wants the rows back to here
        self._unfinished: set[int] = set()  # tool calls
        self._entries: list[_Entry] = []
        self._numbers: dict[tuple[str, int], int] = {}  # of entries, by macro and id(subject)
        self._changed: set[int] = set()
        self._first: Position | None = None  # of the rows that the page has
        self._shown: dict[Position, str] = {}  # the pieces of text that the page has
        self._piece_counts: dict[int, int] = {}  # the most that each entry has had

    @property
    def empty(self) -> bool:
        return not self._entries

    def record(self, change: Change) -> None:
        subject = change.part or change.turn
        if subject is None or change.kind == "started":
            return
        macro = str(change.part.__struct_config__.tag) if change.part else change.kind
        number = self._numbers.setdefault((macro, id(subject)), len(self._entries))
        if number == len(self._entries):
            self._entries.append(_Entry(macro, subject, bool(change.subagent)))
        self._changed.add(number)
        if isinstance(subject, ToolCall) and subject.status not in FINAL_STATUSES:
            self._entries[number].abandoned = False
            self._unfinished.add(number)
        elif change.kind == "ended" and not change.subagent:
            self.abandon_tools()
        else:
            self._unfinished.discard(number)

    def abandon_tools(self) -> None:
        """Nothing runs any more, whatever the agent last said of its tool calls."""
        for number in self._unfinished:
            self._entries[number].abandoned = True
        self._changed |= self._unfinished
        self._unfinished = set()

    def reach_back_to(self, position: Position) -> None:
        """The next updates bring the rows from there on, some pages at a time."""
        self._goal = max(START, position)

    @property
    def is_catching_up(self) -> bool:
        return self._goal is not None and self._first is not None and self._goal < self._first

    def take_updates(self) -> Json:
        """The rows that the page lacks."""
        changed = sorted(self._changed)
        self._changed = set()
        if self._first is None:
            self._first = Position(len(self._entries), 0)
            return self.earlier() | {"replaces": (self._first, None)}
        rows = [
            self._row(position, piece)
            for number in changed
            if number >= self._first.entry
            for position, piece in self._pieces(number)
            if position >= self._first and (not piece or self._shown.get(position) != piece)
        ]
        if self.is_catching_up:
            earlier = self.earlier(CATCH_UP_PAGES, self._goal or START)
            return earlier | {"rows": earlier["rows"] + rows}
        return {"rows": rows} if rows else {}

    def earlier(self, pages: int = 1, limit: Position = START) -> Json:
        """More of the rows before those that the page has, and none before `limit`."""
        end = self._first or START
        rows: list[Row] = []
        characters = 0
        for position, piece in self._before(end):
            if len(rows) >= PAGE_ROWS * pages or characters >= PAGE_CHARACTERS * pages:
                break
            row = self._row(position, piece)
            rows.append(row)
            characters += len(row[2])
            self._first = position
            if position <= limit:
                break
        return {"rows": rows[::-1], "replaces": (self._first, end)}

    def _before(self, end: Position) -> Iterator[tuple[Position, str]]:
        """The pieces before `end`, last first."""
        last_entry = end.entry if end.piece else end.entry - 1
        for number in range(last_entry, -1, -1):
            for position, piece in reversed(self._pieces(number)):
                if position < end:
                    yield position, piece

    def _pieces(self, number: int) -> list[tuple[Position, str]]:
        subject = self._entries[number].subject
        found = pieces(subject.text) if isinstance(subject, Text) else [""]
        # A message that was rewritten shorter must empty the rows that it no longer needs.
        found += [""] * (self._piece_counts.get(number, 0) - len(found))
        self._piece_counts[number] = len(found)
        return [(Position(number, index), piece) for index, piece in enumerate(found)]

    def _row(self, position: Position, piece: str) -> Row:
        entry = self._entries[position.entry]
        if isinstance(entry.subject, Text):
            self._shown[position] = piece
            html = show(entry.macro, entry.subject, piece) if piece else ""
        elif isinstance(entry.subject, ToolCall):
            html = show(entry.macro, entry.subject, entry.abandoned)
        else:
            html = show(entry.macro, entry.subject)
        style = "nested" if entry.nested else ""
        return *position, f'<div class="{style}">{html.strip()}</div>'
