"""Routes what a client sends: checks it, finds its run, and gives it an id there."""

import logging
import re

from actp.core import choices, events, policy, questions, runs, sessions
from actp.core.board import Board
from actp.core.policy import Denied, Grant
from actp.core.records import Erase, Link, Request, Run, Session
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import encode, text, value
from actp.wire.rpc import Message, RpcError

log = logging.getLogger(__name__)

_MAY_NAME_SESSIONS = re.compile(rb"session|thread|\\u", re.I)
OPENERS = ("session/load", "session/resume")
# An agent answers these from its files, so they need no revival.
WHILE_STOPPED = frozenset(
    f"session/{name}" for name in ("fork", "delete", "archive", "unarchive", "status", "options")
)
# Their answers are read together with their parameters.
_KEEP_PARAMS = frozenset(("initialize", "session/new", "session/fork", *OPENERS, *choices.SETTERS))


def receive(board: Board, link: Link, data: bytes) -> None:
    for line in lines.split(rpc.clean(data)):
        if board.woken:
            release(board)  # what was held comes before what is new
        if line and not line.isspace():
            _handle(board, link, line)


def release(board: Board) -> None:
    """Route again the messages whose wait is over."""
    while board.woken:
        for held in board.held_for(board.woken.pop(0)):
            if held.id in board.held:
                board.delete(held)
                _handle(board, board.links[held.link], held.line)


def _handle(board: Board, link: Link, line: bytes) -> None:
    message = rpc.parse(line) if len(line) <= lines.MAX_MESSAGE_BYTES else None
    if message is None:
        return _unfit(board, link, line)
    try:
        if message.ambiguous:
            raise RpcError(rpc.INVALID_REQUEST, "JSON-RPC's own field names must be in lower case")
        if not message.method:
            questions.answer(board, link, message)
        elif message.method == acp.CANCEL_REQUEST and message.id is None:
            _cancel_request(board, link, message)
        else:
            _Call(board, link, message).route()
    except RpcError as problem:
        if isinstance(problem, Denied):
            board.report(events.RequestRefused(link, problem.event, problem.details))
        board.refuse(link, message.id if message.method else None, problem)
    except Exception:  # a fault of ours must cost this message only, not the step
        log.exception("link %s: could not route %s", link.label, message.method or "a response")
        fault = RpcError(rpc.INTERNAL_ERROR, rpc.OUR_FAULT)
        board.refuse(link, message.id if message.method else None, fault)
    return None


def _unfit(board: Board, link: Link, line: bytes) -> None:
    """A line that is too long or malformed fails alone."""
    problem, envelope = rpc.why_unfit(line, link.max_message), rpc.salvage(line)
    log.warning("link %s: %s", link.label, problem)
    if envelope.id is None or envelope.method:
        board.refuse(link, envelope.id or b"null", problem)
    elif answer := rpc.parse(rpc.error(envelope.id, problem)):
        questions.answer(board, link, answer)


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


def _may_not_name(board: Board, grant: Grant, name: str) -> bool:
    session = board.named(grant.agent.id, name)
    if session is None:
        return board.aliased(grant.agent.id, name) is not None
    return not grant.may_use(board.root(session))


class _Call:
    """One request or notification on its way. Raises RpcError to refuse it."""

    def __init__(self, board: Board, link: Link, message: Message) -> None:
        self.board, self.link, self.message = board, link, message
        self.method = method = message.method
        self.params = params = message.params
        self.grant = board.rules.grant(link.token, link.agent)
        self.name = name = text(params["sessionId"]) if "sessionId" in params else ""
        self.session = session = board.named(link.agent, name) if name else None
        self.given_cwd = params.get("cwd")
        sets_option = method == "session/set_config_option"
        modes = choices.mode_options(session.choices) if session and sets_option else set()
        self.changed, self.notes = self.grant.check(message, modes)

    def route(self) -> None:
        self._check_owner()
        run_id = (self.session and self.session.run) or self.link.home
        if run_id in self.board.clogged and self.method != "session/cancel":
            reason = "the agent has too much unread or unanswered; wait, or connect again"
            raise RpcError(rpc.INTERNAL_ERROR, reason)
        if self.session:
            self._to_session(self.session, self.board.root(self.session))
        elif run := self._ready_run():
            if self.name and self.method in OPENERS and self.message.id is not None:
                self._adopt(run)
            else:
                self._forward(run)

    def _check_owner(self) -> None:
        """Another user's session is answered like an unknown one, wherever a message names it."""
        board, grant = self.board, self.grant
        standard = self.method.startswith("session/")
        if self.name and not self.session and standard and grant.token.sandboxed:
            raise policy.unknown_session(self.name)
        if self.name and _may_not_name(board, grant, self.name):
            raise policy.unknown_session(self.name)
        if standard:
            return
        raw = self.message.fields.get("params")
        params = value(raw) if raw is not None and _MAY_NAME_SESSIONS.search(raw) else {}
        for name in policy.named_sessions(params) if params else ():
            if name and _may_not_name(board, grant, name):
                raise policy.unknown_session(name)
        uncheckable = params is None or self.method.startswith("_session/list")
        if uncheckable and not grant.token.sandboxed:
            known = (s for s in board.sessions.values() if s.agent == self.link.agent)
            if not all(grant.may_use(board.root(session)) for session in known):
                message = f"{self.method} could reach other users' sessions; use a standard method"
                raise Denied("session_method_refused", message, method=self.method)

    def _ready_run(self, session: Session | None = None) -> Run | None:
        """The link's own run, or None with the message held until that is initialized."""
        run = runs.for_link(self.board, self.link, session)
        if run.ready:
            return run
        self.board.hold(self.link, self.message, run, session.id if session else 0)
        return None

    def _hold(self, session: Session) -> None:
        self.board.hold(self.link, self.message, session, session.id)

    def _to_session(self, session: Session, root: Session) -> None:
        board, link, method, id = self.board, self.link, self.method, self.message.id
        run = board.runs.get(root.run)
        if method == "session/cancel" and self._cancel_waiting_prompts(root):
            return
        urgent = method == "session/cancel" and root.working
        if run and (root.opening or run.state == "stopping") and not urgent:
            self._hold(root)
        elif run is None or not session.run:
            self._to_stopped(session, root)
        elif link.id not in (*root.watchers, run.link) and (link.version, root.version) != (1, 1):
            raise RpcError(
                rpc.INVALID_REQUEST,
                f"session {self.name} is open in another client, and only ACP v1 sessions can be "
                "shared. Close it there first.",
            )
        elif run.link != link.id and (link.private or board.links[run.link].private):
            raise RpcError(
                rpc.INVALID_REQUEST,
                f"session {self.name} is open in another client, and the harness route shares no "
                "sessions. Close it there first.",
            )
        elif method in OPENERS and id is not None and session is root and root.version == 1:
            sessions.join(board, root, link, id, replay=method == "session/load")
            board.report(events.SessionOpened(link, root, method))
        elif method == "session/close" and session is root and set(root.watchers) - {link.id}:
            self._leave(root)
        elif method == "session/prompt" and id is not None and session is root:
            self._prompt(root, run)
        else:
            self._forward(run, session)
            if method in OPENERS:
                sessions.watch(board, root, link)
            elif method == "session/close" and id is not None and session is root:
                board.save(root).opening = True  # nobody may join what is about to go
            elif method == "session/cancel" and root.watchers != [link.id]:
                for question in questions.of(board, root):  # the others do not know to answer
                    questions.cancel(board, question)

    def _prompt(self, session: Session, run: Run) -> None:
        board, link = self.board, self.link
        if link.id not in session.watchers:
            sessions.watch(board, session, link)
            questions.ask_again(board, session, link)
        if any(board.requests[turn].link != link.id for turn in session.turns):
            return self._hold(session)
        if session.choices.mode:
            self.grant.check_mode(session.choices.mode)  # another token may have set it
        request = self._forward(run, session)
        assert request
        return sessions.begin_turn(board, session, link, request, self.params.get("prompt"))

    def _cancel_waiting_prompts(self, session: Session) -> bool:
        """A client's stop button is for its own prompt, even one that has not begun."""
        board = self.board
        prompt = (session.id, "session/prompt")
        waiting = [h for h in board.held_by(self.link) if (h.session, h.method) == prompt]
        for held in waiting:
            board.delete(held)
            if held.client_id:
                board.send(self.link, rpc.result(held.client_id, {"stopReason": "cancelled"}))
        return bool(waiting)

    def _leave(self, session: Session) -> None:
        self._cancel_waiting_prompts(session)
        sessions.unwatch(self.board, session, self.link)
        if self.message.id is not None:
            self.board.send(self.link, rpc.result(self.message.id, {}))

    def _to_stopped(self, session: Session, root: Session) -> None:
        board, link, method = self.board, self.link, self.method
        if self.message.id is None:
            return None  # nothing runs that could take a notification
        if method == "session/close":
            return self._leave(session)
        barred = session is not root or root.removed or (link.private and method not in OPENERS)
        if barred and method not in WHILE_STOPPED:
            raise policy.unknown_session(self.name)
        own_open = method in OPENERS and (root.prompted or link.version != 1)
        if not own_open and method not in WHILE_STOPPED and (link.version, root.version) != (1, 1):
            raise RpcError(
                rpc.INVALID_REQUEST,
                f"the process of agent {link.agent} has ended, and only ACP v1 sessions come back "
                "by themselves. Resume the session, then try again.",
            )
        run = self._ready_run(root)
        if run and method in WHILE_STOPPED:
            self._forward(run, session)
        elif run and own_open and self._agent_answers(root, run):
            self._reopen(root, run)
        elif run:
            # Revived first, a session is then joined like any live one.
            self._hold(root)
            try:
                board.save(root).token = link.token
                sessions.revive(board, root, link, run)
            except RpcError as problem:
                board.fail_held(root, problem)
        return None

    def _agent_answers(self, session: Session, run: Run) -> bool:
        """Whether this load or resume is passed on. The agent's history is the more current, but
        only ours has the marks of turns."""
        if self.link.version != 1 or session.version != 1:
            return True
        able = self.method.removeprefix("session/") in run.abilities
        return able and session.stored and (session.truncated or not self.link.marks)

    def _reopen(self, session: Session, run: Run) -> None:
        """The client's own load or resume of a stopped session, which the agent answers."""
        board, link = self.board, self.link
        replays = self.method == "session/load" or "replayFrom" in self.params
        sessions.begin_opening(board, session, run, [link.id] if replays else None)
        if session.version != link.version:  # versions are never translated
            board.outputs.append(Erase(session.id))
            session.version, session.truncated = link.version, True
        session.token = link.token
        if request := self._forward(run, session):
            request.joins = link.id not in session.watchers
        sessions.watch(board, session, link)

    def _adopt(self, run: Run) -> None:
        """Open a session that was not started through actp. Its replay becomes its transcript."""
        session = sessions.create(self.board, self.link, run, self.name, self.params)
        session.adopting = session.opening = session.prompted = session.stored = True
        session.truncated = self.method != "session/load"
        sessions.watch(self.board, session, self.link)
        self._forward(run, session)

    def _forward(self, run: Run, session: Session | None = None) -> Request | None:
        board, message, method, params = self.board, self.message, self.method, self.params
        if session and session.alias != session.name:
            params["sessionId"], self.changed = session.alias, True
        if message.id is None:
            board.send(run, message.changed(params=params) if self.changed else message.line)
            return None
        request = Request(
            id=board.new_id(),
            run=run.id,
            method=method,
            link=self.link.id,
            client_id=message.id,
            session=session.id if session else 0,
            notes=self.notes,
        )
        if method == "session/list":
            request.params = encode({"cwd": params.get("cwd"), "given": self.given_cwd})
        elif method in _KEEP_PARAMS:
            request.params = encode(params)
        elif self.name and not session:
            request.params = encode({"sessionId": self.name})
        # A session's id is written again too, so that the agent reads the one that was checked.
        checked = {"params": params} if self.changed or self.name else {}
        board.send(run, message.changed(id=request.id, **checked))
        return board.save(request)
