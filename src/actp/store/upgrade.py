"""Converts what older formats of the journal stored."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from actp.core.records import AnyRecord, Link, Question, Request, Run, Session, Turn
from actp.core.states import State
from actp.core.turns import label

STARTUP_SECONDS = 1.0
_OPENING_METHODS = ("session/new", "session/load", "session/resume")


def session_from_format_2(body: bytes, others: Mapping[int, AnyRecord]) -> Session:
    """Formats 1 and 2 had the flags `opening` and `removed`, and turns were their requests' ids.

    `others` holds the journal's other records.
    """
    fields: dict[str, Any] = msgspec.msgpack.decode(body)
    session = msgspec.convert(fields | {"state": State.STOPPED}, Session, builtin_types=[bytes])
    for id in fields.get("turns", ()):
        request = others.get(id)
        if isinstance(request, Request) and isinstance(link := others.get(request.link), Link):
            session.turns += (Turn(id=id, link=link.id, token=link.token, label=label(request)),)
    if not session.working:
        session.cancelled_at = 0.0  # the end of a turn did not clear it
    if fields.get("removed"):
        session.state = State.EXPIRED
    elif session.run and fields.get("opening"):
        session.state = _transition(session, others)
    elif session.run:
        session.state = _open_state(session, others)
    return session


def prompted_runs(records: Iterable[AnyRecord]) -> Iterator[Run]:
    """Older formats did not say when a run was first prompted, so assume it was once it was up."""
    for record in records:
        if isinstance(record, Run) and record.sessions:
            record.prompted_at = record.since + STARTUP_SECONDS
            yield record


def _transition(session: Session, others: Mapping[int, AnyRecord]) -> State:
    requests = (record for record in others.values() if isinstance(record, Request))
    methods = {request.method for request in requests if request.session == session.id}
    if "session/close" in methods:
        return State.CLOSING
    return State.OPENING if methods.intersection(_OPENING_METHODS) else State.CONFIGURING


def _open_state(session: Session, others: Mapping[int, AnyRecord]) -> State:
    questions = (record for record in others.values() if isinstance(record, Question))
    if any(question.session == session.id for question in questions):
        return State.WAITING
    return State.RUNNING if session.working else State.IDLE
