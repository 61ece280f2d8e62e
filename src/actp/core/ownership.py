"""Another user's session is answered like an unknown one, wherever a message names it."""

import re

from actp.core import checks, policy
from actp.core.board import Board
from actp.core.policy import Denied, Grant
from actp.core.records import Link
from actp.wire.jsontext import value
from actp.wire.rpc import Message

_MAY_NAME_SESSIONS = re.compile(rb"session|thread|\\u", re.I)


def check(board: Board, link: Link, grant: Grant, message: Message, name: str) -> None:
    """`name` is the message's `sessionId`, if it has one. Raises RpcError."""
    standard = message.method.startswith("session/")
    if name:
        if standard and grant.token.sandboxed and not board.named(link.agent, name):
            raise policy.unknown_session(name)
        _check_may_name(board, link, grant, name)
    if not standard:
        _check_extension(board, link, grant, message)


def _check_extension(board: Board, link: Link, grant: Grant, message: Message) -> None:
    """A method outside `session/` may name a session anywhere in its parameters."""
    raw = message.fields.get("params")
    params = value(raw) if raw is not None and _MAY_NAME_SESSIONS.search(raw) else {}
    for name in filter(None, checks.named_sessions(params)):
        _check_may_name(board, link, grant, name)
    uncheckable = params is None or message.method.startswith("_session/list")
    if uncheckable and not grant.token.sandboxed:
        every_kind = board.one_of_each_scope(link.agent)
        if not all(map(grant.may_use, every_kind)):
            reason = f"{message.method} could reach other users' sessions; use a standard method"
            raise Denied("session_method_refused", reason, method=message.method)


def _check_may_name(board: Board, link: Link, grant: Grant, name: str) -> None:
    if session := board.named(link.agent, name):
        allowed = grant.may_use(board.root(session))
    else:
        allowed = board.aliased(link.agent, name) is None
    if not allowed:
        raise policy.unknown_session(name)
