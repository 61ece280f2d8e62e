"""A conversation as rows of HTML. A page gets the last screens of it, then only what changes."""

from collections.abc import Iterator
from dataclasses import dataclass

from actp.acp.conversation import Conversation, Part, Text, Turn
from actp.doors.chat.markup import pieces, show
from actp.wire.jsontext import Json

PAGE_ROWS = 60  # shown at first, and added by "Show earlier"
PAGE_CHARACTERS = 60_000  # of HTML, if that comes first

Place = tuple[int, int]  # an entry, and a piece of it


@dataclass
class _Entry:
    macro: str
    subject: Turn | Part
    nested: bool  # a subagent's


class Log:
    def __init__(self, session: str) -> None:
        self.conversation = Conversation(session)
        self._entries: list[_Entry] = []
        self._numbers: dict[tuple[str, int], int] = {}  # by macro and id(subject)
        self._changed: set[int] = set()
        self._first: Place | None = None  # of what the page has
        self._shown: dict[Place, str] = {}  # the pieces of text that it has

    @property
    def empty(self) -> bool:
        return not self._entries

    def feed(self, message: object) -> None:
        for change in self.conversation.feed(message):
            subject = change.part or change.turn
            macro = str(change.part.__struct_config__.tag) if change.part else change.kind
            if subject and macro != "started":
                number = self._numbers.setdefault((macro, id(subject)), len(self._entries))
                if number == len(self._entries):
                    self._entries.append(_Entry(macro, subject, bool(change.subagent)))
                self._changed.add(number)

    def news(self) -> Json:
        """What the page lacks. The first answer is `whole`: it replaces what the page had."""
        changed, self._changed = sorted(self._changed), set()
        if self._first is None:
            self._first = len(self._entries), 0
            return self.earlier() | {"whole": True}
        rows = [
            self._row(place, piece)
            for number in changed
            if number >= self._first[0]
            for place, piece in self._pieces(number)
            if place >= self._first and (not piece or self._shown.get(place) != piece)
        ]
        return {"rows": rows} if rows else {}

    def earlier(self) -> Json:
        rows: list[tuple[int, int, str]] = []
        size = 0
        for place, piece in self._before(self._first or (0, 0)):
            if len(rows) >= PAGE_ROWS or size >= PAGE_CHARACTERS:
                break
            rows.append(self._row(place, piece))
            self._first, size = place, size + len(rows[-1][2])
        return {"rows": rows[::-1], "earlier": self._first != (0, 0)}

    def _before(self, end: Place) -> Iterator[tuple[Place, str]]:
        for number in range(end[0] - (end[1] == 0), -1, -1):
            yield from (pair for pair in reversed(self._pieces(number)) if pair[0] < end)

    def _pieces(self, number: int) -> list[tuple[Place, str]]:
        subject = self._entries[number].subject
        found = pieces(subject.text) if isinstance(subject, Text) else [""]
        return [((number, index), piece) for index, piece in enumerate(found)]

    def _row(self, place: Place, piece: str) -> tuple[int, int, str]:
        entry = self._entries[place[0]]
        if piece:
            self._shown[place] = piece
        html = show(entry.macro, entry.subject, *[piece] * bool(piece))
        return *place, f'<div class="{"nested" if entry.nested else ""}">{html.strip()}</div>'
