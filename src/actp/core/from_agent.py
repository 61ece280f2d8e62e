"""Routes what an agent writes: updates to watchers, questions to people, answers to who asked."""

import logging
import re
from contextlib import suppress
from typing import Any

from msgspec import Raw

from actp.config import catalog
from actp.core import choices, policy, questions, runs, sessions
from actp.core.board import Board
from actp.core.records import Link, Request, Run, Session
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import Json, Members, dig, encode, members, objects, text, value
from actp.wire.rpc import Message, RpcError
from actp.wire.translation import FOLDERS_KEY, MAX_FOLDERS

log = logging.getLogger(__name__)

FOLLOWED_UPDATES = frozenset(
    f"{name}_update"
    for name in ("current_mode", "config_option", "session_info", "subagent", "state")
)
LOGGED_NOISE_LINES = 20  # of each batch
_NEEDS_LOGIN = re.compile(
    rb"auth(entication|orization)? required|not (logged|signed) in|unauthenticated"
    rb"|please (log|sign) ?in",
    re.I,
)


def receive(board: Board, run: Run, data: bytes) -> None:
    noise: list[bytes] = []
    for alias, kind, batch in rpc.scan(data):
        updates = bool(alias and run.link)
        for line in batch[:1] if updates else batch:
            try:
                if updates:
                    _updates(board, run, alias, kind, batch)
                elif message := rpc.parse(line):
                    _message(board, run, message)
                elif line.strip():
                    noise.append(line)
                    _unfit(board, run, line)
            except Exception:  # a fault of ours must cost this message only, not the step
                log.exception("agent %s: could not route a message", run.agent)
    for line in noise[:LOGGED_NOISE_LINES]:
        log.warning("agent %s wrote a line that cannot be forwarded: %r", run.agent, line[:200])


def _updates(board: Board, run: Run, alias: str, kind: str, batch: list[bytes]) -> None:
    session = board.sessions.get(run.sessions.get(alias, 0))
    if session is None:  # such as one whose `session/new` is about to be answered
        if not any(board.sessions[id].alias.startswith("unnamed-") for id in run.sessions.values()):
            board.send(board.links.get(run.link), *batch)
        return
    root = board.root(session)
    if session.alias != session.name:
        batch = [_renamed(message, session).line for line in batch if (message := rpc.parse(line))]
    if root.replay_to is None:
        board.output(root.watchers, batch.copy(), root.id)
    else:
        board.output([id for id in root.replay_to if id in root.watchers], batch.copy())
    for line in batch if kind in FOLLOWED_UPDATES else ():
        _follow(board, run, session, kind, dig(line, "params", "update"))


def _renamed(message: Message, session: Session) -> Message:
    if session.alias == session.name:
        return message
    return (
        rpc.parse(message.changed(params=message.params | {"sessionId": session.name})) or message
    )


def _follow(board: Board, run: Run, session: Session, kind: str, update: Any) -> None:
    if kind == "subagent_update":
        sessions.add_subagent(board, run, session, text(update, "sessionId"))
    elif kind == "session_info_update":
        board.save(session).title = text(update, "title")[:200] or session.title
    elif session.parent or session.replay_to is not None:
        return
    elif kind == "state_update" and session.version != 1:
        before, state = session.activity, text(update, "state")
        background = state == "idle" and dig(update, "background")
        board.save(session).activity = "background" if background else state
        if state == "idle" and before not in ("idle", "background"):
            session.stored = True
            sessions.end_turn(board, session, {"stopReason": text(update, "stopReason")})
    elif not session.opening:
        choices.announced(board.save(session).choices, update)
        _keep_mode_allowed(board, run, session)


def _keep_mode_allowed(board: Board, run: Run, session: Session) -> None:
    """Agents also switch modes by themselves, as on a slash command."""
    mode = session.choices.mode
    try:
        allows = board.grant(session).allows_mode
    except RpcError:
        return
    if mode and not allows(mode):
        session.steps = [choices.retreat(session.choices, allows)]
        board.report("mode_reset", session=session.name, to=session.choices.mode, **{"from": mode})
        sessions.next_step(board, session)


def _message(board: Board, run: Run, message: Message) -> None:
    if not run.link:
        return runs.stop(board, run, "a spare must not speak first")
    if not message.method:
        return _response(board, run, message)
    method, id, link = message.method, message.id, run.link
    if acp.acts_on_client(method) or message.ambiguous:
        return board.send(run, rpc.error(id, acp.refuse_on_client(method))) if id else None
    if method == acp.CANCEL_REQUEST:
        return questions.cancelled_by_agent(board, run, bytes(message.params.get("requestId", b"")))
    session = board.sessions.get(run.sessions.get(text(message.params.get("sessionId")), 0))
    root = board.root(session) if session else None
    if session:
        message = _renamed(message, session)
    if method == "elicitation/create" and "requestId" in message.params:
        cause = board.requests.get(rpc.own_id(message.params["requestId"]))
        if cause and cause.run == run.id and cause.link:
            params = message.params | {"requestId": Raw(cause.client_id)}
            message, root, link = (
                rpc.parse(message.changed(params=params)) or message,
                None,
                cause.link,
            )
    if id is not None:
        return questions.ask(board, run, message, root, link)
    if root:
        return board.output(root.watchers, [message.line])
    return board.send(board.links.get(link), message.line)


def _unfit(board: Board, run: Run, line: bytes) -> None:
    """A message that is too long or malformed fails alone, and whoever waits for it is told."""
    if not line.startswith(lines.STUB_MARK) and not line.startswith(b'{"jsonrpc"'):
        return  # mere noise
    problem, envelope = rpc.why_unfit(line, lines.MAX_MESSAGE_BYTES), rpc.salvage(line)
    if envelope.id is not None and envelope.method:
        board.send(run, rpc.error(envelope.id, problem))
    elif envelope.id is not None and (stand_in := rpc.parse(rpc.error(envelope.id, problem))):
        _response(board, run, stand_in)
    elif problem.code != rpc.PARSE_ERROR:
        named = [s for s in board.live_on(run) if encode(s.alias) in line]
        for session in named or board.live_on(run):
            for link in board.watchers(session):
                board.notify(link, session, f"From the agent, {problem}.")


def _response(board: Board, run: Run, message: Message) -> None:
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
        self.opens = bool(self.live and self.session and self.session.opening) and (
            self.method in ("session/new", "session/load", "session/resume")
        )

    def deliver(self, line: bytes) -> None:
        self.board.send(self.link, line)
        if self.link and self.opened:
            self.board.report(
                "session_opened", self.link, session=self.opened.name, method=self.method
            )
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
        link.marks = dig(offered, "_meta", "actp/turns") is True
        link.notices = link.version > 1 or dig(offered, "session", "notices") is not None
        board.spares_wanted.add(link.id)
        if request.notes:
            dropped = {"actp/droppedCapabilities": request.notes}
            result["_meta"] = (members(result.get("_meta")) or {}) | dropped
        if folders := self._folders(link):
            result["_meta"] = (members(encode(result.get("_meta"))) or {}) | {FOLDERS_KEY: folders}
        return result if acp.remove_terminal_logins(result) or request.notes or folders else None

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
        sessions.watch(self.board, session, link)
        self.board.report("agent_ready", agent=session.agent)
        result["sessionId"] = session.name
        return (
            result
            if sessions.opened(self.board, session, result) or alias != session.name
            else None
        )

    def _reopened(self, session: Session, result: Members) -> Members | None:
        if self.method == "session/new":
            sessions.rename(self.board, session, self.run, text(result.get("sessionId")))
        elif self.link:
            sessions.keep_setup(session, members(self.request.params) or {})
        self.opened = session
        self.board.report("agent_ready", agent=session.agent)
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
            if (
                grant.may_use(board.root(known)) and not known.removed
                if known
                else grant.may_see_outside(cwd)
            ):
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
        self.board.report("agent_needs_login", agent=agent.id)
        hint = f"Agent {agent.id} must be logged in on {rules.host}: {catalog.login_hint(agent)}."
        return body | {"message": f"{words.rstrip('.')}. {hint}"}

    def undo(self, problem: RpcError) -> None:
        board, session, method = self.board, self.session, self.method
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
            error = {"code": problem.code, "message": str(problem)}
            sessions.end_turn(board, session, {"error": error})
        elif method in choices.SETTERS and not self.link:
            sessions.step_failed(board, session, self.request, str(problem))
        elif method == "session/close" and self.link:
            sessions.next_step(board, session)
        elif method == "session/close":
            self._closed(session)
