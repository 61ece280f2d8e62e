"""Figures, and what they come to against their targets, as a Markdown table."""

from typing import NamedTuple


class Goal(NamedTuple):
    """At most ("<=") or at least (">=") `limit`; with a `peer`, that many times its figure."""

    sense: str
    limit: float
    peer: str = ""

    def judge(self, figures):
        ours, theirs = figures["actp"], figures.get(self.peer) if self.peer else 1
        wanted = f"{self.sense} {self.limit:,g}"
        if isinstance(ours, str):
            return f"{wanted}: MISSED"
        if not isinstance(theirs, int | float):
            return f"{wanted} x {self.peer}: nothing to compare with"
        value = ours / theirs
        met = value <= self.limit if self.sense == "<=" else value >= self.limit
        ratio = f"{value:.2f} x {self.peer}, " if self.peer else ""
        return f"{ratio}{wanted}: {'met' if met else 'MISSED'}"


class Table:
    """A figure is a number, or a word such as "fails". `faults` are actp's own failures."""

    def __init__(self, *columns):
        self.columns = columns
        self.faults = []
        self._rows = []
        self._notes = []

    def add(self, label, figures, *goals):
        cells = [_format(figures.get(column, "")) for column in self.columns]
        self._rows.append([label, *cells, "; ".join(goal.judge(figures) for goal in goals)])

    def note(self, text):
        if text not in self._notes:
            self._notes.append(text)

    def failed(self, peer, what, error):
        """Record a failure, and return the word for its cell."""
        self.note(f"{peer} fails {what}: {error}")
        if peer.startswith("actp"):
            self.faults.append(error)
        return "fails"

    def __str__(self):
        rows = [["", *self.columns, "target"], *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        return "\n".join([*lines, *(f"\n{note}" for note in self._notes)])


def _format(figure):
    if isinstance(figure, str):
        return figure
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
