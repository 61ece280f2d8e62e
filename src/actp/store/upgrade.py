"""Converts what older formats of the journal stored."""

from collections.abc import Mapping
from typing import Any

import msgspec

from actp.core.records import AnyRecord, Link, Question, Request, Session, Turn
from actp.core.states import State
from actp.core.turns import label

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
    if fields.get("removed"):
        session.state = State.EXPIRED
    elif session.run and fields.get("opening"):
        session.state = _transition(session, others)
    elif session.run:
        session.state = _open_state(session, others)
    return session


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
