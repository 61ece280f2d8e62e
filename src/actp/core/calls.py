"""Routes one request or notification of a client: checks it, and finds its session and its run."""

from collections.abc import Callable
from contextlib import suppress

from actp.config import catalog
from actp.core import (
    checks,
    choices,
    configuring,
    events,
    folders,
    forwarded,
    jobs,
    logins,
    mcp,
    ownership,
    policy,
    questions,
    runs,
    sessions,
    setups,
    turns,
)
from actp.core.board import Board
from actp.core.effects import Erase
from actp.core.folders import Lookups
from actp.core.modes import ModePolicy
from actp.core.policy import Denied
from actp.core.records import Link, Request, Run, Session, Turn
from actp.core.states import State
from actp.wire import acp, rpc
from actp.wire.jsontext import Members, dig, encode, members, text
from actp.wire.rpc import Message, RpcError
from actp.wire.translation import FOLDERS_KEY, MAX_FOLDERS

OPENERS = ("session/load", "session/resume")
# An agent answers these from its files, so they need no revival.
WHILE_STOPPED = frozenset(
    f"session/{name}" for name in ("fork", "delete", "archive", "unarchive", "status", "options")
)
# Their answers are read together with their parameters.
_KEEP_PARAMS = frozenset(
    ("initialize", "session/new", "session/fork", choices.SET_TITLE, *OPENERS, *choices.SETTERS)
)


class Call:
    """Raises RpcError to refuse the message."""

    def __init__(self, board: Board, link: Link, message: Message, lookups: Lookups) -> None:
        self.board = board
        self.link = link
        self.message = message
        self.method = message.method
        self.params = message.params.copy()  # the checks change it
        self.lookups = lookups
        self.grant = board.grant(link)
        self.check = checks.Check(self.grant, lookups)
        self.name = text(self.params["sessionId"]) if "sessionId" in self.params else ""
        self.session = board.named(link.agent, self.name) if self.name else None

    def route(self) -> None:
        if self.method in checks.ACCOUNT_METHODS and self._has_own_key():
            self._keep_the_owners_login()
            return
        if self.session and self.session.state == State.PREPARING and self.method in OPENERS:
            self._join_unopened(self.session)
            return
        self._check_rights()
        ownership.check(self.board, self.link, self.grant, self.message, self.name)
        if self.method in acp.SETUP_METHODS:
            mcp.declare(self.link, self.params)
        session = self.session
        if session and self.method in OPENERS and setups.adds_only_servers(self.link, self.params):
            self.params |= setups.with_servers(self._stored_setup(session), self.params)
        run_id = (session and session.run) or self.link.home
        if run_id in self.board.clogged and self.method != "session/cancel":
            reason = "the agent has too much unread or unanswered; wait, or connect again"
            raise RpcError(rpc.INTERNAL_ERROR, reason)
        if session:
            self._to_session(session)
        elif run := self._ready_run():
            self._to_run(run)

    # Checks

    def _has_own_key(self) -> bool:
        return catalog.replaces_login(self.grant.agent, self.link.offers)

    def _keep_the_owners_login(self) -> None:
        """The agent is logged in with the client's key. It would save that, or drop the owner's."""
        key_method = self.grant.preset.key_auth_method if self.grant.preset else ""
        asks_for_key = key_method and text(self.params.get("methodId")) == key_method
        if self.method not in checks.LOGIN_METHODS or not asks_for_key or "_meta" in self.params:
            raise Denied(
                "message_refused",
                f"{self.method} is not allowed: this connection runs on the key that it offered. "
                f"Connect without --offer-env to change the login on {self.grant.rules.host}.",
                method=self.method,
            )
        if self.message.id is not None:
            self.board.send(self.link, rpc.result(self.message.id, {}))

    def _check_rights(self) -> None:
        session = self.session
        sets_option = session and self.method == choices.SET_OPTION
        mode_options = choices.mode_options(session.choices) if session and sets_option else ()
        self.check.message(self.message, self.params, mode_options)
        if self.method == "session/new":
            refusing = configuring.refuses(self.board, self.link)
            ModePolicy(self.grant, refusing=refusing).check_can_ask()

    # With no session that we know

    def _ready_run(self, session: Session | None = None) -> Run | None:
        """The link's own run, or None with the message held until that is initialized."""
        run = runs.for_link(self.board, self.link, session, self._new_folders())
        if run.ready:
            if self.method.startswith("session/"):
                logins.check_has_all(run)
            return run
        self.board.hold(self.link, self.message, run.id)
        return None

    def _new_folders(self) -> list[str]:
        """The folders of a session that this message makes or adopts."""
        if self.session or self.method not in ("session/new", "session/fork", *OPENERS):
            return []
        return [text(self.params.get("cwd")), *(dig(self.params, "additionalDirectories") or ())]

    def _to_run(self, run: Run) -> None:
        if self.message.id is None:
            self._forward(run)
        elif self.name and self.method in OPENERS:
            self._adopt(run)
        elif self.method == "initialize":
            self._initialize(run)
        elif self.method in checks.ACCOUNT_METHODS:
            logins.sent(self.board, self.link, self._request(run), self.params)
        else:
            self._forward(run)

    def _initialize(self, run: Run) -> None:
        offered = dig(self.params, "clientCapabilities") or dig(self.params, "capabilities")
        if dig(offered, "_meta", acp.REFUSES) is True:
            self.link.refuses = True
        asked = dig(offered, "_meta", FOLDERS_KEY)
        if not isinstance(asked, list):
            asked = []
        found = {}
        for folder in asked[:MAX_FOLDERS]:
            with suppress(Denied):
                found[folder] = folders.resolve(self.grant, self.lookups, folder, extra=True)
        self._request(run).folders = found

    def _adopt(self, run: Run) -> None:
        """Open a session that was not started through actp. Its replay becomes its transcript."""
        session = sessions.create(self.board, self.link, run, self.name, self.params)
        session.adopting = True
        session.prompted = True
        session.stored = True
        session.truncated = self.method != "session/load"
        sessions.watch(self.board, session, self.link)
        self._request(run, session)

    # By the session's state

    def _to_session(self, session: Session) -> None:
        root = self.board.root(session)
        if self.method == "session/cancel" and self._cancel_waiting_prompts(root):
            # An editor that has reopened a running turn shows Stop only for a prompt of its own.
            if root.turns and not any(self._has_its_client(root, turn) for turn in root.turns):
                turns.cancel(self.board, root)
            return
        job = self.board.job_of(root)
        if self.method == "session/cancel" and job and not root.working:
            jobs.end(self.board, job, "cancelled")  # it has no turn that the agent could end
        elif self._must_wait(root):
            self._hold(root)
        elif session.run:
            self._to_live(session, root)
        elif self.message.id is not None:  # nothing runs that could take a notification
            self._to_stopped(session, root)

    def _has_its_client(self, session: Session, turn: Turn) -> bool:
        return turn.link in session.watchers and self.board.links[turn.link].state == "attached"

    def _join_unopened(self, session: Session) -> None:
        """A job that waits its turn has no folder yet, and no agent to ask."""
        ownership.check(self.board, self.link, self.grant, self.message, self.name)
        if reason := sessions.why_not_shared(self.board, session, self.link):
            raise RpcError(rpc.INVALID_REQUEST, f"session {self.name} is a job, and {reason}")
        if self.message.id is not None:
            replay = self.method == "session/load"
            sessions.join(self.board, session, self.link, self.message.id, replay=replay)
            self.board.report(events.SessionOpened(self.link, session, self.method))
            self.board.notify(self.link, session, "This job has not started yet.", "info")

    def _must_wait(self, root: Session) -> bool:
        if self.method == "session/cancel" and root.working:
            return False
        if self.method == "session/prompt" and not self.link.job and self.board.job_of(root):
            return True  # its check must see what the job has made, and nothing else
        stopping = root.run and self.board.runs[root.run].state == "stopping"
        behind_a_prompt = root.id in self.board.baselines_due and self.board.held_for(root.id)
        return bool(root.in_transition or stopping or behind_a_prompt)

    def _hold(self, session: Session) -> None:
        self.board.hold(self.link, self.message, session.id)

    def _to_live(self, session: Session, root: Session) -> None:
        if reason := sessions.why_not_shared(self.board, root, self.link):
            raise RpcError(
                rpc.INVALID_REQUEST,
                f"session {self.name} is open in another client, and {reason}. "
                "Close it there first.",
            )
        run = self.board.runs[root.run]
        if self.method == "session/cancel":
            self._cancel(session, run)
        elif session is root and self.message.id is not None and self.method in _WHILE_LIVE:
            _WHILE_LIVE[self.method](self, session, run)
        elif self.method in _WHILE_LIVE and session is root:
            return  # as a notification it would get past what the request has to wait for
        else:
            self._forward(run, session)

    # A live session

    def _join(self, session: Session, run: Run) -> None:
        moved = self._keep_folder(session)
        if session.version != 1:
            self._request(run, session)
            sessions.watch(self.board, session, self.link)
            return
        assert self.message.id is not None
        kept = setups.offer(self.board, session, self.link, self.params)
        if setups.renew_if_due(self.board, session):
            self._hold(session)
            return
        replay = self.method == "session/load"
        if replay and self._only_the_agent_has_its_history(session, run):
            self.check.notes += filter(None, (moved, kept))
            self._have_agent_replay(session, run)
            return
        sessions.join(self.board, session, self.link, self.message.id, replay=replay)
        self.board.report(events.SessionOpened(self.link, session, self.method))
        for note in filter(None, (moved, kept, *self.check.notes)):
            self.board.notify(self.link, session, note)

    def _only_the_agent_has_its_history(self, session: Session, run: Run) -> bool:
        """As for a fork. An agent's replay cannot be told from the updates of its work."""
        able = "load" in run.abilities and session.stored and not self.link.marks
        return able and session.truncated and not setups.is_at_work(self.board, session)

    def _have_agent_replay(self, session: Session, run: Run) -> None:
        stored = members(session.setup) or {}  # with any other, the agent would open it again
        self.params = {"mcpServers": []} | stored | {"sessionId": self.name}
        self.board.move(session, State.CONFIGURING)
        session.replay_to = (self.link.id,)
        self._request(run, session).joins = self.link.id not in session.watchers
        sessions.watch(self.board, session, self.link)

    def _prompt(self, session: Session, run: Run) -> None:
        board = self.board
        link = self.link
        prompt = self.params.get("prompt")
        configuring.check_slash_commands(board, link, prompt)
        if link.id not in session.watchers:
            sessions.watch(board, session, link)
            questions.ask_again(board, session, link)
        elif not link.marks:  # our own clients show a question whenever it comes
            questions.repeat(board, session, link)
        is_busy = session.cancelled_at or any(turn.link != link.id for turn in session.turns)
        if is_busy or configuring.must_await_a_setter(board, session, link):
            self._hold(session)
            return
        if setups.renew_if_due(board, session) or turns.awaits_baseline(board, session):
            self._hold(session)
            return
        configuring.prepare_turn(board, session, link)
        if session.in_transition:
            self._hold(session)
        else:
            self.params |= turns.take_news(session, prompt)
            turns.begin(board, session, link, self._request(run, session), prompt)

    def _set_choice(self, session: Session, run: Run) -> None:
        """A change of mode waits for the end of a turn that must ask."""
        mode = choices.sets_mode(session.choices, self.method, self.params)
        if mode or configuring.guards_permissions(text(self.params.get("configId"))):
            if configuring.under_refusal(self.board, session):
                self._hold(session)
                return
            configuring.restore(self.board, session)
        if session.in_transition:
            self._hold(session)
        else:
            self._request(run, session)

    def _set_title(self, session: Session, run: Run) -> None:
        assert self.message.id is not None
        title = text(self.params.get("title"))
        if not 0 < len(title) <= acp.MAX_TITLE_CHARACTERS:
            limit = acp.MAX_TITLE_CHARACTERS
            raise RpcError(rpc.INVALID_PARAMS, f"a title has 1 to {limit} characters")
        session.title = title
        session.title_given = True
        self.board.send(self.link, rpc.result(self.message.id, {}))

    def _close(self, session: Session, run: Run) -> None:
        if set(session.watchers) - {self.link.id} or self.board.job_of(session):
            self._leave(session)
        else:
            self._request(run, session)
            self.board.move(session, State.CLOSING)

    def _cancel(self, session: Session, run: Run) -> None:
        root = self.board.root(session)
        self._forward(run, session)
        if session is root:
            turns.expect_end(self.board, root)
        if root.watchers != (self.link.id,):  # the others do not know to answer
            questions.cancel_all(self.board, root)

    def _cancel_waiting_prompts(self, session: Session) -> bool:
        """A client's stop button is for its own prompt, even one that has not begun."""
        board = self.board
        prompts = [held for held in board.held_by(self.link) if held.method == "session/prompt"]
        waiting = [held for held in prompts if held.session == session.id]
        for held in waiting:
            board.delete(held)
            if held.client_id:
                board.send(self.link, rpc.result(held.client_id, {"stopReason": "cancelled"}))
        return bool(waiting)

    def _leave(self, session: Session) -> None:
        assert self.message.id is not None
        self._cancel_waiting_prompts(session)
        sessions.unwatch(self.board, session, self.link)
        self.board.send(self.link, rpc.result(self.message.id, {}))

    # A stopped or expired session

    def _to_stopped(self, session: Session, root: Session) -> None:
        if self.method == "session/close":
            self._leave(session)
        elif self.method in WHILE_STOPPED and not self._forks_what_seems_live(session):
            if run := self._ready_run(root):
                self._request(run, session)
        else:
            self._check_can_come_back(session, root)
            if run := self._ready_run(root):
                self._bring_back(root, run)

    def _forks_what_seems_live(self, session: Session) -> bool:
        """A fork takes its mode and model from its live parent, so that is revived first."""
        watched = self.link.id in session.watchers and not self.link.private
        return self.method == "session/fork" and watched and session.version == 1

    def _opens_it_itself(self, session: Session) -> bool:
        return self.method in OPENERS and (session.prompted or self.link.version != 1)

    def _check_can_come_back(self, session: Session, root: Session) -> None:
        must_load_it = self.link.private and self.method not in OPENERS
        if session.parent or root.state == State.EXPIRED or must_load_it:
            raise policy.unknown_session(self.name)
        if not self._opens_it_itself(root) and (self.link.version != 1 or root.version != 1):
            raise RpcError(
                rpc.INVALID_REQUEST,
                f"the process of agent {self.link.agent} has ended, and only ACP v1 sessions come "
                "back by themselves. Resume the session, then try again.",
            )

    def _bring_back(self, session: Session, run: Run) -> None:
        session.token = self.link.token
        if self._opens_it_itself(session) and self._agent_answers(session, run):
            self._reopen(session, run)
            return
        # Revived first, a session is then joined like any live one.
        if self.method in OPENERS and setups.differs(session, self.link, self.params):
            self._keep_folder(session)
            sessions.keep_setup(session, self.params)
        sessions.revive(self.board, session, run, self._stored_setup(session))
        self._hold(session)

    def _stored_setup(self, session: Session) -> Members:
        """As much of the session's stored set-up as this token may use."""
        setup = members(session.setup) or {}
        checks.Check(self.grant, self.lookups).setup("session/load", setup)
        return setup

    def _agent_answers(self, session: Session, run: Run) -> bool:
        """Whether this load or resume is passed on. The agent's history is the more current, but
        only ours has the marks of turns."""
        if self.link.version != 1 or session.version != 1:
            return True
        able = self.method.removeprefix("session/") in run.abilities
        return able and session.stored and (session.truncated or not self.link.marks)

    def _reopen(self, session: Session, run: Run) -> None:
        """The client's own load or resume of a stopped session, which the agent answers."""
        board = self.board
        link = self.link
        if moved := self._keep_folder(session):
            self.check.notes.append(moved)
        if setups.has_none(link, self.params):
            self.params |= self._stored_setup(session)
        replays = self.method == "session/load" or "replayFrom" in self.params
        sessions.begin_opening(board, session, run, (link.id,) if replays else None)
        if session.version != link.version:  # versions are never translated
            board.outputs.append(Erase(session.id))
            session.version = link.version
            session.truncated = True
        request = self._request(run, session)
        request.joins = link.id not in session.watchers
        sessions.watch(board, session, link)

    def _keep_folder(self, session: Session) -> str:
        """A session never moves. Returns a notice for a client that named another folder, or ""."""
        if self.params.get("cwd") == session.cwd:
            return ""
        self.params["cwd"] = folders.resolve(self.grant, self.lookups, session.cwd)
        if self.params["cwd"] != session.cwd:
            raise RpcError(rpc.INVALID_PARAMS, f"this session's folder, {session.cwd}, has moved")
        return f"This session stays in its own folder, {session.cwd}."

    # To the agent

    def _forward(self, run: Run, session: Session | None = None) -> None:
        if self.message.id is not None:
            self._request(run, session)
        elif self._rewrite_params(session):
            self.board.send(run, self.message.changed(params=self.params))
        else:
            self.board.send(run, self.message.line)

    def _rewrite_params(self, session: Session | None) -> bool:
        """A session's id is always written again, so that the agent reads the one we checked."""
        if session and session.agent_session_id != session.client_session_id:
            self.params["sessionId"] = session.agent_session_id
        return self.check.changed or bool(self.name)

    def _request(self, run: Run, session: Session | None = None) -> Request:
        assert self.message.id is not None
        rewritten = {"params": self.params} if self._rewrite_params(session) else {}
        if self.method in acp.SETUP_METHODS:
            setup = forwarded.with_shims(self.board, run, self.params, self.link.version)
            rewritten = {"params": setup}
        request = Request(
            id=self.board.new_id(),
            run=run.id,
            method=self.method,
            link=self.link.id,
            client_id=self.message.id,
            session=session.id if session else 0,
            params=self._params_to_keep(session),
            notes=tuple(self.check.notes),
        )
        self.board.send(run, self.message.changed(id=request.id, **rewritten))
        return self.board.add(request)

    def _params_to_keep(self, session: Session | None) -> bytes:
        if self.method == "session/list":
            return encode({"cwd": self.params.get("cwd"), "given": self.message.params.get("cwd")})
        if self.method in _KEEP_PARAMS:
            return encode(self.params)
        return encode({"sessionId": self.name}) if self.name and not session else b""


# The requests that do more than pass through a live session.
_WHILE_LIVE: dict[str, Callable[[Call, Session, Run], None]] = {
    "session/load": Call._join,
    "session/resume": Call._join,
    "session/prompt": Call._prompt,
    "session/close": Call._close,
    acp.SET_TITLE: Call._set_title,
    choices.SET_MODE: Call._set_choice,
    choices.SET_OPTION: Call._set_choice,
}
