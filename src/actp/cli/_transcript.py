"""A stored transcript, as `actp sessions show` prints it."""

import io
import itertools
from collections.abc import Iterator

from actp.acp.conversation import Change, Conversation, Text
from actp.client.screen import BOLD, DIM, Screen
from actp.client.sessions import Session
from actp.client.text import one_line
from actp.wire.jsontext import value


def print_transcript(session: Session, transcript: bytes, as_json: bool) -> None:
    screen = Screen(answer_only=as_json)
    if as_json:
        screen.raw(transcript.decode(errors="replace"))
    else:
        screen.line(one_line(session["title"] or "Untitled session"), BOLD)
        screen.line(one_line("{id}: {agent} in {cwd}, {state}".format_map(session)), DIM)
        feed = Conversation(session["id"]).feed
        changes = (change for line in io.BytesIO(transcript) for change in feed(value(line)))
        for change in _with_chunks_joined(changes):
            screen.show(change)
        screen.end_line()
    screen.flush()


def _with_chunks_joined(changes: Iterator[Change]) -> Iterator[Change]:
    """One change for each run of a text's chunks, since showing each chunk is slow."""
    for _, run in itertools.groupby(changes, key=lambda change: id(change.part)):
        for change in run:
            if isinstance(change.part, Text):
                change.text += "".join(later.text for later in run)
            yield change
