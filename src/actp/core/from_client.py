"""Takes a client's lines: sorts out what is malformed, an answer or must wait, and routes the rest.

Each message is decided whole or not at all: one that is refused changes nothing.
"""

import logging
from collections.abc import Mapping

from actp.core import questions
from actp.core.board import Board
from actp.core.calls import Call
from actp.core.folders import Found, Lookups
from actp.core.records import Held, Link
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import text
from actp.wire.rpc import Message, RpcError

log = logging.getLogger(__name__)


def receive(board: Board, link: Link, data: bytes) -> None:
    for line in lines.split(rpc.clean(data)):
        if board.woken:
            release(board)  # what was held comes before what is new
        if line and not line.isspace():
            _handle(board, link, line, {})


def release(board: Board) -> None:
    """Route again the messages whose wait is over."""
    while board.woken:
        for held in board.held_for(board.woken.pop(0)):
            if held.id in board.held:
                route_again(board, held, {})


def route_again(board: Board, held: Held, known: Mapping[str, Found]) -> None:
    board.delete(held)
    _handle(board, board.links[held.link], held.line, known)


def _handle(board: Board, link: Link, line: bytes, known: Mapping[str, Found]) -> None:
    message = rpc.parse(line) if len(line) <= lines.MAX_MESSAGE_BYTES else None
    if message is None:
        message = _unfit(board, link, line)
        if message is None:
            return
    savepoint = board.savepoint()
    try:
        _dispatch(board, link, message, Lookups(known))
        return
    except RpcError as refusal:
        problem = refusal
    except Exception:  # a fault of ours must cost this message only, not the step
        log.exception("link %s: could not route %s", link.label, message.method or "a response")
        problem = RpcError(rpc.INTERNAL_ERROR, rpc.OUR_FAULT)
    board.roll_back(savepoint)
    board.refuse(link, message.id if message.method else None, problem)


def _dispatch(board: Board, link: Link, message: Message, lookups: Lookups) -> None:
    if message.ambiguous:
        raise RpcError(rpc.INVALID_REQUEST, "JSON-RPC's own field names must be in lower case")
    if not message.method:
        questions.answer(board, link, message)
    elif message.method == acp.CANCEL_REQUEST and message.id is None:
        _cancel_request(board, link, message)
    elif board.held and (earlier := _awaited_lookup(board, link, message)):
        board.hold(link, message, earlier.id)
    else:
        _route(board, link, message, lookups)


def _route(board: Board, link: Link, message: Message, lookups: Lookups) -> None:
    savepoint = board.savepoint()
    try:
        Call(board, link, message, lookups).route()
    except RpcError:
        if not lookups.guessed:
            raise
    if lookups.guessed:
        board.roll_back(savepoint)
        board.hold_for_lookup(link, message, lookups.asked)


def _awaited_lookup(board: Board, link: Link, message: Message) -> Held | None:
    """An earlier message that waits for its folders, and that this one must not overtake."""
    name = text(message.params.get("sessionId"))
    for held in board.held_by(link):
        same_session = name and held.session_name == name
        stops_a_turn = message.method == "session/cancel" and held.session
        comes_first = held.method == "initialize" or (same_session and not stops_a_turn)
        if held.waits_for == held.id and comes_first:
            return held
    return None


def _unfit(board: Board, link: Link, line: bytes) -> Message | None:
    """A line that is too long or malformed fails alone. For an answer, gives an error instead."""
    if b'"id"' not in line and not board.parse_errors.allows(link.id, board.now):
        return None  # nobody waits for its answer
    problem = rpc.why_unfit(line, link.max_message)
    envelope = rpc.salvage(line)
    log.warning("link %s: %s", link.label, problem)
    if envelope.id is not None and not envelope.method:
        return rpc.parse(rpc.error(envelope.id, problem))
    board.refuse(link, envelope.id or b"null", problem)
    return None


def _cancel_request(board: Board, link: Link, message: Message) -> None:
    target = rpc.id_key(bytes(message.params.get("requestId", b"null")))
    for held in board.held_by(link):
        if held.client_id and rpc.id_key(held.client_id) == target:
            board.delete(held)
            board.refuse(link, held.client_id, RpcError(rpc.CANCELLED, "request cancelled"))
    for request in board.requests.values():
        if request.link == link.id and rpc.id_key(request.client_id) == target:
            line = message.changed(params=message.params | {"requestId": request.id})
            board.send(board.runs[request.run], line)
