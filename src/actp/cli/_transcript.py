"""A stored transcript, as `actp sessions show` prints it."""

import io
import itertools
from collections.abc import Iterator

from actp.acp.conversation import Change, Conversation
from actp.acp.parts import Text
from actp.acp.settings import Usage
from actp.client.screen import BOLD, DIM, Screen
from actp.client.sessions import Session
from actp.client.text import one_line
from actp.wire.jsontext import value


def print_transcript(session: Session, transcript: bytes, as_json: bool) -> None:
    screen = Screen(answer_only=as_json, diffs=True)
    if as_json:
        screen.raw(transcript.decode(errors="replace"))
    else:
        screen.line(one_line(session["title"] or "Untitled session"), BOLD)
        screen.line(one_line("{id}: {agent} in {cwd}, {state}".format_map(session)), DIM)
        conversation = Conversation(session["id"])
        messages = map(value, io.BytesIO(transcript))
        changes = itertools.chain.from_iterable(map(conversation.feed, messages))
        for change in _with_chunks_joined(changes):
            screen.show(change)
        screen.end_line()
        if usage := _describe_usage(conversation.settings.usage):
            screen.line(usage, DIM)
    screen.flush()


def _describe_usage(usage: Usage) -> str:
    facts = []
    if usage.used is not None and usage.size:
        facts.append(f"context: {usage.used:,} of {usage.size:,} tokens")
    if usage.cost is not None:
        facts.append(one_line(f"cost: {round(usage.cost, 4)} {usage.currency}"))
    return "; ".join(facts)


def _with_chunks_joined(changes: Iterator[Change]) -> Iterator[Change]:
    """One change for each run of a text's chunks, since showing each chunk is slow."""
    for _, run in itertools.groupby(changes, key=lambda change: id(change.part)):
        yield from _joined(run)


def _joined(run: Iterator[Change]) -> Iterator[Change]:
    first = next(run)
    if not isinstance(first.part, Text):
        yield first
        yield from run
        return
    chunks = [first.text]
    for change in run:
        if change.kind == "replaced":
            chunks.clear()
        chunks.append(change.text)
    first.text = "".join(chunks)
    yield first
