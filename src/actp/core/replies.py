"""An agent's answers: what each changes in its session, and what the client that asked gets."""

import re
from contextlib import suppress
from typing import Any

from actp.config import catalog
from actp.core import choices, events, policy, runs, sessions
from actp.core.board import Board
from actp.core.records import Link, Request, Run, Session
from actp.wire import acp, rpc
from actp.wire.jsontext import Json, Members, dig, encode, members, objects, text, value
from actp.wire.rpc import Message, RpcError
from actp.wire.translation import FOLDERS_KEY, MAX_FOLDERS

_NEEDS_LOGIN = re.compile(
    rb"auth(entication|orization)? required|not (logged|signed) in|unauthenticated"
    rb"|please (log|sign) ?in",
    re.I,
)


def receive(board: Board, run: Run, message: Message) -> None:
    request = board.requests.get(rpc.own_id(message.id))
    if request is None or request.run != run.id:
        if message.id == b"null":  # the agent could not read something
            board.send(board.links.get(run.link), message.line)
        return
    board.delete(request)
    reply = _Reply(board, run, request)
    if message.failed:
        error = reply.failed(message.fields["error"])
        reply.deliver(message.changed(id=request.client_id, error=error))
        return
    result = message.fields.get("result")
    try:
        changed = reply.succeeded(result)
    except RpcError as problem:  # its token went while the agent worked
        fail(board, run, board.save(request), problem)
    except Exception:
        fail(board, run, board.save(request), RpcError(rpc.INTERNAL_ERROR, rpc.OUR_FAULT))
        raise
    else:
        reply.deliver(message.changed(id=request.client_id, result=changed or result))


def fail(board: Board, run: Run, request: Request, problem: RpcError) -> None:
    """Answer a request that the agent never will."""
    board.delete(request)
    reply = _Reply(board, run, request)
    reply.undo(problem)
    reply.deliver(rpc.error(request.client_id or 0, problem))


class _Reply:
    """What one answer from the agent changes."""

    def __init__(self, board: Board, run: Run, request: Request) -> None:
        self.board, self.run, self.request, self.method = board, run, request, request.method
        self.link = board.links.get(request.link)
        self.session = board.sessions.get(request.session)
        self.opened: Session | None = None
        self.live = bool(self.session and self.session.run == run.id)
        opening = bool(self.live and self.session and self.session.opening)
        self.opens = opening and self.method in ("session/new", "session/load", "session/resume")

    def deliver(self, line: bytes) -> None:
        self.board.send(self.link, line)
        if self.link and self.opened:
            self.board.report(events.SessionOpened(self.link, self.opened, self.method))
            for note in self.request.notes:
                self.board.notify(self.link, self.opened, note)

    # Success

    def succeeded(self, raw: Any) -> Members | None:
        """The result for the client, if it is not the agent's own."""
        board, session, method = self.board, self.session, self.method
        if method == "initialize":
            return self._initialized(members(raw) or {})
        if method == "session/list" and self.link:
            return self._listed(self.link, members(raw) or {})
        if session and self.opens:
            return self._reopened(session, members(raw) or {})
        if method in ("session/new", "session/fork") and self.link:
            return self._created(self.link, members(raw) or {})
        if session is None or session.parent:
            return None
        if method == "session/prompt" and self.request.id in session.turns:
            board.crashes.pop((self.run.agent, self.run.user), None)
            session.turns.remove(self.request.id)
            session.stored = True
            sessions.end_turn(board, session, {"stopReason": text(raw, "stopReason")})
        elif method in choices.SETTERS and self.link:
            choices.chosen(board.save(session).choices, method, self.request.params, raw)
            self._tell_others(session, raw)
        elif method in choices.SETTERS and self.live:
            sessions.next_step(board, session)
        elif method == "session/close" and self.live:
            self._closed(session)
        elif method == "session/delete" and self.link:
            self._closed(session)
            sessions.remove(board, session)
        return None

    def _initialized(self, result: Members) -> Members | None:
        board, link, request = self.board, self.link, self.request
        board.save(self.run).abilities, self.run.ready = runs.abilities(result), True
        board.wake(self.run)
        if link is None:
            return None
        board.save(link).initialize = request.params
        version = value(result.get("protocolVersion"))
        link.version = version if type(version) is int and 0 < version < 1 << 16 else 1
        offered = dig(request.params, "clientCapabilities")
        link.marks = dig(offered, "_meta", acp.WANTS_MARKS) is True
        link.notices = link.version > 1 or dig(offered, "session", "notices") is not None
        board.spares_wanted.add(link.id)
        ours = {"actp/droppedCapabilities": request.notes, FOLDERS_KEY: self._folders(link)}
        if ours := {key: item for key, item in ours.items() if item}:
            result["_meta"] = (members(result.get("_meta")) or {}) | ours
        return result if acp.remove_terminal_logins(result) or ours else None

    def _folders(self, link: Link) -> dict[str, str]:
        """The real path of each folder that the client asks about, and may use."""
        found, params = {}, self.request.params
        offered = dig(params, "clientCapabilities") or dig(params, "capabilities")
        asked = dig(offered, "_meta", FOLDERS_KEY)
        for folder in asked[:MAX_FOLDERS] if isinstance(asked, list) else ():
            with suppress(RpcError):
                found[folder] = self.board.grant(link).folder(folder, extra=True)
        return found

    def _created(self, link: Link, result: Members) -> Members | None:
        alias = text(result.get("sessionId"))
        if not alias or alias in self.run.sessions:
            return None
        self.board.grant(link)  # raises before anything is made
        setup = members(self.request.params) or {}
        self.opened = session = sessions.create(self.board, link, self.run, alias, setup)
        session.label = sessions.label(self.request)
        if self.method == "session/fork":
            session.prompted = session.stored = session.truncated = True
        early = [u for u in self.request.early if text(u, "params", "sessionId") == session.name]
        self.board.output((), early, session.id)  # its client has had them
        sessions.watch(self.board, session, link)
        self.board.report(events.AgentReady(session.agent))
        result["sessionId"] = session.name
        changed = sessions.opened(self.board, session, result)
        return result if changed or alias != session.name else None

    def _reopened(self, session: Session, result: Members) -> Members | None:
        if self.method == "session/new":
            sessions.rename(self.board, session, self.run, text(result.get("sessionId")))
        elif self.link:
            sessions.keep_setup(session, members(self.request.params) or {})
        self.opened = session
        self.board.report(events.AgentReady(session.agent))
        return result if sessions.opened(self.board, session, result) else None

    def _tell_others(self, session: Session, result: Any) -> None:
        """An agent need not announce a change to the client that asked for it."""
        others = [id for id in session.watchers if id != self.request.link]
        if self.method == "session/set_mode":
            line = acp.update(
                session.name, "current_mode_update", currentModeId=session.choices.mode
            )
            self.board.output(others, [line])
        elif options := dig(result, "configOptions"):
            line = acp.update(session.name, "config_option_update", configOptions=options)
            self.board.output(others, [line])

    def _closed(self, session: Session) -> None:
        sessions.take_off(self.board, session)
        if self.link:
            sessions.unwatch(self.board, session, self.link)

    def _listed(self, link: Link, result: Members) -> Members:
        """Only the sessions that this token may use, under the names that clients know."""
        board, grant, shown = self.board, self.board.grant(link), []
        resolved, given = (dig(self.request.params, key) for key in ("cwd", "given"))
        for entry in objects(result.get("sessions")):
            name, cwd = text(entry, "sessionId"), text(entry, "cwd")
            known = board.aliased(link.agent, name) or board.named(link.agent, name)
            usable = known and grant.may_use(board.root(known)) and not known.removed
            if usable or (not known and grant.may_see_outside(cwd)):
                renamed = {"sessionId": known.name} if known else {}
                shown.append(entry | renamed | ({"cwd": given} if cwd == resolved else {}))
        return result | {"sessions": shown}

    # Failure

    def failed(self, error: Any) -> Any:
        """The error for the client."""
        board, session = self.board, self.session
        code, words = dig(error, "code"), text(error, "message")
        if sessions.is_not_found(error):
            if session and self.opens and not session.stored and self.method != "session/new":
                # It died in its first turn, before the agent had saved anything.
                for link in board.watchers(session):
                    board.notify(
                        link, session, "The agent had not saved this session; it starts afresh."
                    )
                sessions.make_anew(board, session, self.run, members(session.setup) or {})
                return error
            unknown = session.adopting if session else self.method.startswith("session/")
            if unknown and (name := text(self.request.params, "sessionId")):
                error = policy.unknown_session(name).body()  # just as for another user's
        elif code == rpc.LOGIN_NEEDED or _NEEDS_LOGIN.search(encode(error)):
            error = self._with_login_hint(error, words)
        problem = RpcError(
            code if type(code) is int else rpc.INTERNAL_ERROR,
            text(error, "message"),
            dig(error, "data"),
        )
        if not self.link and session and self.opens:
            problem = RpcError(
                problem.code,
                f"could not bring session {session.name} back: {problem}",
                problem.data,
            )
        self.undo(problem)
        return error

    def _with_login_hint(self, error: Any, words: str) -> Json:
        rules, agent = self.board.rules, self.board.rules.server.agent(self.run.agent)
        body = members(error) or {}
        if agent is None or not _NEEDS_LOGIN.search(encode(error)):
            return body
        self.board.report(events.AgentNeedsLogin(agent.id))
        hint = f"Agent {agent.id} must be logged in on {rules.host}: {catalog.login_hint(agent)}."
        return body | {"message": f"{words.rstrip('.')}. {hint}"}

    def undo(self, problem: RpcError) -> None:
        board, session, method = self.board, self.session, self.method
        if self.request.joins and session and self.link:
            sessions.unwatch(board, session, self.link)
        if method == "initialize" and not self.link:
            board.fail_held(self.run, problem)
            runs.stop(board, self.run, "it refused to initialize")
        elif session is None or not self.live or session.parent:
            return
        elif self.opens:
            sessions.failed_to_open(board, session, problem)
        elif method == "session/prompt":
            if self.request.id in session.turns:
                session.turns.remove(self.request.id)
            elif session.activity == "prompted":
                session.activity = "idle"
            sessions.end_turn(board, session, sessions.failure(problem))
        elif method in choices.SETTERS and not self.link:
            sessions.step_failed(board, session, self.request, str(problem))
        elif method == "session/close" and self.link:
            sessions.next_step(board, session)
        elif method == "session/close":
            self._closed(session)
