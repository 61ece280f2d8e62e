"""An agent's answers: what each changes in its session, and what the client that asked gets."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from actp.config import catalog
from actp.core import (
    choices,
    configuring,
    events,
    folders,
    logins,
    policy,
    runs,
    sessions,
    setups,
    slash_commands,
    turns,
)
from actp.core.board import Board
from actp.core.effects import LookUpFolders
from actp.core.folders import Found, Lookups
from actp.core.modes import ModePolicy
from actp.core.records import Choices, Link, Login, Outcome, Request, Run, Session
from actp.core.states import State
from actp.wire import acp, rpc
from actp.wire.jsontext import Json, Members, dig, encode, members, objects, text, value
from actp.wire.rpc import Message, RpcError
from actp.wire.translation import FOLDERS_KEY

log = logging.getLogger(__name__)

_NEEDS_LOGIN = re.compile(
    rb"auth(entication|orization)? required|not (logged|signed) in|unauthenticated"
    rb"|please (log|sign) ?in",
    re.I,
)


def receive(board: Board, run: Run, message: Message) -> None:
    request = board.requests.get(rpc.own_id(message.id))
    if request and request.run == run.id:
        _handle(board, request, message, {})
    elif message.id == b"null":  # the agent could not read something
        board.send(board.links.get(run.link), message.line)


def handle_again(board: Board, request: Request, known: Mapping[str, Found]) -> None:
    """The folders that the request's answer names have been looked up."""
    if message := rpc.parse(request.answer):
        _handle(board, request, message, known)


def _handle(board: Board, request: Request, message: Message, known: Mapping[str, Found]) -> None:
    savepoint = board.savepoint()
    lookups = Lookups(known)
    try:
        _Reply(board, request, lookups).take(message)
    except RpcError as problem:  # such as a token that went while the agent worked
        board.roll_back(savepoint)
        fail(board, request, problem)
    except Exception:
        log.exception("could not route the answer to %s", request.method)
        board.roll_back(savepoint)
        fail(board, request, RpcError(rpc.INTERNAL_ERROR, rpc.OUR_FAULT))
    else:
        if lookups.guessed:
            board.roll_back(savepoint)
            request.answer = message.line
            board.commands.append(LookUpFolders(request.id, lookups.asked))


def fail(board: Board, request: Request, problem: RpcError) -> None:
    """Answer a request that the agent never will."""
    reply = _Reply(board, request, Lookups({}))
    reply.undo(problem)
    board.refuse(reply.link, request.client_id, problem)


class _Reply:
    """What one answer from the agent changes. Making it ends the request."""

    def __init__(self, board: Board, request: Request, lookups: Lookups) -> None:
        board.delete(request)
        if request.link and request.method in choices.SETTERS:
            board.wake(request.session)  # a refusal's prompt may wait for it
        self.board = board
        self.request = request
        self.method = request.method
        self.lookups = lookups
        self.run = board.runs[request.run]
        self.link = board.links.get(request.link)
        self.session = board.session(request.session)
        self.opened: Session | None = None

    def _live_session(self, state: State | None = None) -> Session | None:
        """The request's session, if that is a root, still on this run, and in `state`."""
        session = self.session
        if session is None or session.parent or session.run != self.run.id:
            return None
        return session if state in (None, session.state) else None

    def _opening_session(self) -> Session | None:
        return self._live_session(State.OPENING) if self.method in acp.OPENING_METHODS else None

    def _replaying_session(self) -> Session | None:
        """One that stayed live while the agent replayed it for a client."""
        return self._live_session(State.CONFIGURING) if self.method == "session/load" else None

    def take(self, message: Message) -> None:
        if message.failed:
            outcome = {"error": self._failed(message.fields["error"])}
        else:
            result = message.fields.get("result")
            outcome = {"result": self._succeeded(result) or result}
        if self.link:
            self.board.send(self.link, message.changed(id=self.request.client_id, **outcome))
        if self.opened:
            for link in self.board.watchers(self.opened):
                slash_commands.follow_reply(self.board, self.opened, link)
        if self.opened and self.link:
            self.board.report(events.SessionOpened(self.link, self.opened, self.method))
            for note in self.request.notes:
                self.board.notify(self.link, self.opened, note)

    # Success

    def _succeeded(self, raw: Any) -> Members | None:
        """The result for the client, if it is not the agent's own."""
        method = self.method
        if method == "initialize":
            return self._initialized(members(raw) or {})
        if login := self.request.login:
            self._logged_in(login)
        if method == "session/list" and self.link:
            return self._listed(self.link, members(raw) or {})
        if session := self._opening_session():
            return self._reopened(session, members(raw) or {})
        if session := self._replaying_session():
            return self._replayed(session, members(raw) or {})
        if method in ("session/new", "session/fork") and self.link:
            return self._created(self.link, members(raw) or {})
        if self.session and not self.session.parent:
            self._in_session(self.session, raw)
        return None

    def _logged_in(self, login: Login) -> None:
        if self.link:
            logins.accepted(self.board, self.link, self.run, login)
        else:
            logins.repeat(self.board, self.run, after=login)

    def _in_session(self, session: Session, raw: Any) -> None:
        board = self.board
        method = self.method
        if method == "session/prompt":
            self._prompt_answered(session, raw)
        elif method in choices.SETTERS and self.link:
            before = session.choices
            request = (method, self.request.params)
            session.choices = choices.after_client_request(before, request, raw)
            others = [id for id in session.watchers if id != self.link.id]
            configuring.announce(board, session, before, others)
            configuring.reset_to_allowed(board, session)  # a refusal's turn may have begun since
        elif method in choices.SETTERS and self._live_session(State.CONFIGURING):
            configuring.answered(board, session, raw)
        elif method == choices.SET_TITLE:
            session.title = text(self.request.params, "title")[: acp.MAX_TITLE_CHARACTERS]
            session.naming = b"" if session.stored else encode({"title": session.title})
        elif method == "session/close" and self._live_session():
            self._closed(session)
        elif method == "session/delete" and self.link:
            sessions.remove(board, session)

    def _prompt_answered(self, session: Session, result: Any) -> None:
        turn = turns.find(session, self.request.id)
        if turn and session.version == 1:  # in v2 the answer only says that the turn has begun
            self.board.crashes.pop((self.run.agent, self.run.user), None)
            session.stored = True
            turns.end(self.board, session, turn, Outcome(text(result, "stopReason")), result)
            configuring.restore_if_due(self.board, session)

    def _initialized(self, result: Members) -> Members | None:
        self.run.abilities = runs.abilities(result)
        link = self.link
        if link is None:
            logins.repeat(self.board, self.run)
            return None
        self.run.ready = True
        self.board.wake(self.run.id)
        request = self.request
        link.initialize = request.params
        version = value(result.get("protocolVersion"))
        link.version = version if type(version) is int and 0 < version < 1 << 16 else 1
        offered = dig(request.params, "clientCapabilities")
        link.marks = dig(offered, "_meta", acp.WANTS_MARKS) is True
        link.notices = link.version > 1 or dig(offered, "session", "notices") is not None
        self.board.spares_wanted.add(link.id)
        ours = {
            "actp/droppedCapabilities": request.notes,
            FOLDERS_KEY: request.folders,
            acp.REFUSES: link.refuses,
        }
        if ours := {key: item for key, item in ours.items() if item}:
            result["_meta"] = (members(result.get("_meta")) or {}) | ours
        return result if acp.remove_terminal_logins(result) or ours else None

    def _created(self, link: Link, result: Members) -> Members | None:
        alias = text(result.get("sessionId"))
        if not alias or alias in self.run.sessions:
            return None
        grant = self.board.grant(link)
        setup = members(self.request.params) or {}
        session = sessions.create(self.board, link, self.run, alias, setup)
        if not grant.may_use(session):
            raise RpcError(rpc.INTERNAL_ERROR, f"this token can no longer use {session.cwd}")
        session.label = turns.label(self.request)
        if self.method == "session/fork":
            session.prompted = True
            session.stored = True
            session.truncated = True
        sessions.watch(self.board, session, link)
        result["sessionId"] = session.client_session_id
        # Nobody else has chosen its mode, so auto_deny need not wait for a turn to change it.
        modes = ModePolicy(grant, refusing=grant.permissions == "auto_deny")
        changed = self._configure(session, result, modes)
        return result if changed or alias != session.client_session_id else None

    def _reopened(self, session: Session, result: Members) -> Members | None:
        if self.method == "session/new":
            sessions.rename(session, self.run, text(result.get("sessionId")))
        elif self.link:
            sessions.keep_setup(session, members(self.request.params) or {})
        modes = ModePolicy(self.board.grant(session), refusing=False)
        return result if self._configure(session, result, modes) else None

    def _replayed(self, session: Session, result: Members) -> Members:
        self.opened = session
        session.replay_to = None
        configuring.send_next(self.board, session)
        return result | (members(session.choices.offered) or {})

    def _configure(self, session: Session, result: Members, modes: ModePolicy) -> bool:
        self.opened = session
        session.replay_to = None
        session.adopting = False
        self.board.report(events.AgentReady(session.agent))
        return configuring.after_opening(self.board, session, result, modes)

    def _closed(self, session: Session) -> None:
        renewing = session.setup_outdated
        sessions.take_off(self.board, session)
        if self.link:
            sessions.unwatch(self.board, session, self.link)
        elif renewing:
            setups.reopen(self.board, session, self.run)
        if self.link and session.prompted and not self.link.marks:
            session.choices = Choices()  # what outlasts an editor's close is the agent's to decide

    def _listed(self, link: Link, result: Members) -> Members:
        """Only the sessions that this token may use, under the ids that clients know."""
        board = self.board
        grant = board.grant(link)
        shown = []
        for entry in objects(result.get("sessions")):
            name = text(entry, "sessionId")
            cwd = text(entry, "cwd")
            if known := board.aliased(link.agent, name) or board.named(link.agent, name):
                entry["sessionId"] = known.client_session_id
                visible = known.state != State.EXPIRED and grant.may_use(board.root(known))
            else:
                visible = folders.may_see_outside(grant, self.lookups, cwd)
            if cwd == dig(self.request.params, "cwd"):
                entry["cwd"] = dig(self.request.params, "given")
            if visible:
                shown.append(entry)
        return result | {"sessions": shown}

    # Failure

    def _failed(self, error: Any) -> Any:
        """The error for the client."""
        opening = self._opening_session()
        code = dig(error, "code")
        if sessions.is_not_found(error):
            if opening and not opening.stored and self.method != "session/new":
                self._start_afresh(opening)
                return error
            unknown = self.session.adopting if self.session else self.method.startswith("session/")
            if unknown and (name := text(self.request.params, "sessionId")):
                error = policy.unknown_session(name).body()  # just as for another user's
        elif _NEEDS_LOGIN.search(encode(error)):
            error = self._with_login_hint(error)
        words = text(error, "message")
        if opening and not self.link and (opening.prompted or not opening.job):
            words = f"could not bring session {opening.client_session_id} back: {words}"
        code = code if type(code) is int else rpc.INTERNAL_ERROR
        self.undo(RpcError(code, words, dig(error, "data")))
        return error

    def _start_afresh(self, session: Session) -> None:
        """Its agent died in its first turn, before it had saved anything."""
        words = "The agent had not saved this session; it starts afresh."
        self.board.notify_watchers(session, words)
        sessions.make_anew(self.board, session, self.run, members(session.setup) or {})

    def _with_login_hint(self, error: Any) -> Json:
        rules = self.board.rules
        agent = rules.server.agent(self.run.agent)
        body = members(error) or {}
        if agent is None:
            return body
        withheld = self.run.sandbox is not None and not agent.share_login
        self.board.report(events.AgentNeedsLogin(agent.id, withheld))
        hint = f"Agent {agent.id} must be logged in on {rules.host}: {catalog.login_hint(agent)}."
        if withheld:
            hint = f"{catalog.sandbox_login_hint(agent)}."
        return body | {"message": f"{text(error, 'message').rstrip('.')}. {hint}"}

    def undo(self, problem: RpcError) -> None:
        """Take back what was done in the hope that the request would succeed."""
        board = self.board
        if self.request.joins and self.session and self.link:
            sessions.unwatch(board, self.session, self.link)
        if self.method == "initialize" and not self.link:
            board.fail_held(self.run, problem)
            runs.stop(board, self.run, "it refused to initialize")
        elif self.request.login and not self.link:
            logins.not_repeated(board, self.run, self.request.login)
        elif opening := self._opening_session():
            sessions.failed_to_open(board, opening, problem)
        elif session := self._replaying_session():
            session.replay_to = None
            configuring.send_next(board, session)
        elif session := self._live_session():
            self._undo_in_session(session, problem)

    def _undo_in_session(self, session: Session, problem: RpcError) -> None:
        board = self.board
        if turn := turns.find(session, self.request.id):
            turns.end(board, session, turn, turns.failure(problem))
            configuring.restore_if_due(board, session)
        elif self.method in choices.SETTERS and not self.link:
            if session.state == State.CONFIGURING:
                sessions.failed_to_configure(board, session, self.request, str(problem))
        elif self.method == "session/close" and self.link:
            board.move(session, board.open_state(session))
        elif self.method == "session/close":
            self._closed(session)
