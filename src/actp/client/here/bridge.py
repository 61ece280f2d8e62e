"""A bridge that keeps files in step with the conversation.

A prompt or an answer is sent only after the files that it was written against. A finished tool
call or turn is delivered only after its edits are on disk. Each session waits in lanes of its own,
and Stop waits in none. Only the client names folders: nothing from the server makes one shared.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from actp.client.bridge import Bridge
from actp.client.here import naming, signals
from actp.client.here.folder import SharedFolder, named_before, next_moment, root_of
from actp.client.here.lanes import Held, Lanes
from actp.client.here.service import CopyService
from actp.client.here.session import SessionFiles, describe
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError
from actp.system.threads import in_thread
from actp.wire import acp, lines, rpc
from actp.wire.jsontext import dig, members, text
from actp.wire.rpc import Message, RpcError
from actp.wire.translation import FOLDERS_KEY

QUIT_SECONDS = 10.0  # for a prompt that still waits for its files when the client quits
CONFIRM_SECONDS = 2.0  # then, to tell the server which of its work has arrived
_OWN_LANE = "\0"  # starts the name of a lane for one request that has no session
MAX_FOLLOWED = 10_000  # open questions, and sessions


@dataclass
class _Request:
    """One of the client's, which is not yet answered."""

    method: str
    session: SessionFiles
    named: dict[str, str] = field(default_factory=dict)  # the folders that a list may show


class HereBridge(Bridge):
    """With `cwd`, that folder stands in for every one that the client names."""

    def __init__(
        self,
        target: Target,
        agent: str,
        deliver: Callable[[bytes], None],
        *,
        cwd: str | None,
        **options: Any,
    ) -> None:
        super().__init__(target, agent, self._from_server, **options)
        self._cwd = cwd
        self._service = CopyService(self, agent, target.name)
        self._naming = naming.Naming()
        self._folders: dict[Path, SharedFolder] = {}
        self._folders_lock = threading.Lock()
        self._sessions: dict[str, SessionFiles] = {}  # a subagent's id leads to its root
        self._requests: dict[bytes, _Request] = {}  # by the key of each id
        self._questions: dict[bytes, SessionFiles] = {}
        self._shows_status = False
        self._shows_notices = False
        # The lock of `_inbound` may be taken under that of `_outbound`, and never the reverse.
        self._outbound = Lanes(lambda batch: Bridge.send(self, lines.join(batch)))
        self._inbound = Lanes(lambda batch: deliver(lines.join(self._naming.to_client(batch))))

    def start(self) -> None:
        super().start()
        threading.Thread(target=self._greet, daemon=True).start()

    def _greet(self) -> None:
        """Saves the first session the round trip of a hello. That session reports a failure."""
        with suppress(ActpError):
            self._service.hello()

    def close(self) -> None:
        self._outbound.withdraw(lambda lane, _: lane.startswith(_OWN_LANE))  # nobody wants those
        self._outbound.wait_until_empty(QUIT_SECONDS)
        folders = [folder for folder in list(self._folders.values()) if folder.unconfirmed]
        futures.wait([in_thread(folder.confirm) for folder in folders], CONFIRM_SECONDS)
        super().close()

    def wait(self) -> str | None:
        loss = super().wait()
        self._outbound.wait_until_empty(QUIT_SECONDS)
        self._inbound.wait_until_empty(QUIT_SECONDS)  # files may be half applied
        return loss

    def folder(self, cwd: str) -> SharedFolder:
        """Blocks, but sends nothing of it. Raises ActpError."""
        root = root_of(cwd)
        with self._folders_lock:
            if root not in self._folders:
                self._folders[root] = SharedFolder(self._service, root)
            folder = self._folders[root]
            self._naming = self._naming.with_folder(
                cwd, root, folder.remote_path(cwd), folder.remote
            )
        return folder

    # From the client

    def send(self, data: bytes) -> None:
        for line in lines.split(rpc.clean(data)):
            message = rpc.parse(line)
            if message is None:
                self._outbound.add("", Held([line]))
            elif not message.method:
                self._send_answer(message)
            elif message.id is None:
                self._send_notification(message)
            else:
                self._send_request(message)

    def _send_answer(self, answer: Message) -> None:
        session = self._questions.pop(rpc.id_key(answer.id or b""), None)
        if session and signals.lets_agent_go_on(answer):
            self._outbound.add(session.id, Held([answer.line], session.before_answer))
        else:
            self._outbound.add("", Held([answer.line]))

    def _send_notification(self, message: Message) -> None:
        name = text(message.params, "sessionId")
        if message.method not in ("session/cancel", acp.CANCEL_REQUEST):
            self._outbound.add(name, Held([message.line]))
            return
        key = rpc.id_key(bytes(message.params.get("requestId", b"null")))
        with self._outbound.lock:
            withdrawn = self._outbound.withdraw(
                lambda lane, held: (held.is_prompt and lane == name) or held.request == key
            )
            for held in withdrawn:
                self._requests.pop(held.request, None)
            # A Stop for a prompt that never left must not end another client's turn.
            if not withdrawn or self._is_prompting(self._sessions.get(name)):
                self._outbound.add("", Held([message.line]))
        for held in withdrawn:
            self._inbound.add("", Held([signals.cancelled(held.batch[0])]))

    def _new_session(self, name: str) -> SessionFiles:
        return SessionFiles(name, self._service, self._on_status, self._show)

    def _is_prompting(self, session: SessionFiles | None) -> bool:
        requests = list(self._requests.values())
        return any(r.session is session and r.method == "session/prompt" for r in requests)

    def _send_request(self, message: Message) -> None:
        assert message.id is not None
        key = rpc.id_key(message.id)
        name = text(message.params, "sessionId")
        if message.method == "initialize":
            offered = dig(message.params, "clientCapabilities")
            self._shows_status = dig(offered, "_meta", acp.WANTS_MARKS) is True  # a terminal
            self._shows_notices = acp.shows_notices(message.params)
        if name and message.method != "session/fork":
            session = self._sessions.get(name) or self._new_session(name)
            self._sessions[name] = session
        else:
            session = self._new_session("")
        request = self._requests[key] = _Request(message.method, session)
        held = Held([message.line], request=key, is_prompt=message.method == "session/prompt")
        if held.is_prompt:
            held.prepare = partial(self._prepare, self._prompt, message, request, held)
        elif message.method in acp.SETUP_METHODS:
            held.prepare = partial(self._prepare, self._setup, message, request, held)
        if held.prepare and self._outbound.is_full:
            self._refuse(message, "too much waits for files already; try again later")
        else:
            self._outbound.add(name or (f"{_OWN_LANE}{key!r}" if held.prepare else ""), held)

    def _prepare(
        self,
        prepare: Callable[[Message, _Request], bytes],
        message: Message,
        request: _Request,
        held: Held,
    ) -> None:
        try:
            held.batch = [prepare(message, request)]
        except Exception as error:  # after a fault of ours too, the client must get an answer
            if self._outbound.withdraw(lambda _, other: other is held):
                self._refuse(message, describe(error))

    def _refuse(self, message: Message, reason: str) -> None:
        assert message.id is not None
        self._requests.pop(rpc.id_key(message.id), None)
        if message.method == "session/prompt":
            reason = f"the prompt was not sent, since your files could not be: {reason}"
        error = rpc.error(message.id, RpcError(rpc.INTERNAL_ERROR, reason))
        self._inbound.add("", Held([error]))

    # In a lane's thread

    def _setup(self, message: Message, request: _Request) -> bytes:
        params = message.params
        given = text(params, "cwd")
        if message.method == "session/list":
            request.named = dict(named_before(self._service.hello()))
        if not given and message.method in ("session/list", "session/options"):
            return message.line
        cwd = self._cwd or given
        if message.method == "session/list":
            remote = self.folder(cwd).remote_path(cwd)
            request.named[remote] = given
            return message.changed(params=params | {"cwd": remote})
        extras = dig(params, "additionalDirectories")
        named = [cwd, *(map(text, extras) if isinstance(extras, list) else ())]
        folders = list(map(self.folder, named))
        request.session.open(folders)
        remotes = [folder.enter(each) for folder, each in zip(folders, named, strict=True)]
        params["cwd"] = remotes[0]
        if remotes[1:]:
            params["additionalDirectories"] = remotes[1:]
        return message.changed(params=params)

    def _prompt(self, message: Message, request: _Request) -> bytes:
        request.session.before_prompt()
        return self._naming.prompt(message)

    # From the server

    def _from_server(self, data: bytes) -> None:
        for name, kind, batch in rpc.scan(data, signals.READ_UPDATES):
            if name and not kind:
                session = self._sessions.get(name)
                self._inbound.add(session.id if session else "", Held(batch))
                continue
            for message in filter(None, map(rpc.parse, batch)):
                if message.method:
                    self._receive_call(message, kind)
                else:
                    self._receive_reply(message)
        if self._inbound.is_full:
            self._inbound.pass_all()

    def _receive_call(self, message: Message, kind: str) -> None:
        session = self._sessions.get(text(message.params, "sessionId"))
        if message.method == acp.CANCEL_REQUEST:
            key = rpc.id_key(bytes(message.params.get("requestId", b"null")))
            session = self._questions.pop(key, None)
        held = Held([message.line])
        if session is None:
            self._inbound.add("", held)
            return
        if message.id is not None:
            if len(self._questions) < MAX_FOLLOWED:
                self._questions[rpc.id_key(message.id)] = session
        elif kind == "subagent_update":
            if len(self._sessions) < MAX_FOLLOWED:
                self._sessions.setdefault(text(message.params, "update", "sessionId"), session)
        elif kind == "user_message_chunk":
            if not (session.loading or self._is_prompting(session)):
                session.begin_turn()  # another client's
        elif session.signals.follows_edits(message):
            held.prepare = _after_edits(session)
        self._inbound.add(session.id, held)

    def _receive_reply(self, reply: Message) -> None:
        request = self._requests.pop(rpc.id_key(reply.id or b""), None)
        held = Held([reply.line])
        if request is None:
            self._inbound.add("", held)
            return
        session = request.session
        result = reply.fields.get("result")
        if request.method == "initialize" and self._cwd and self._shows_status and not reply.failed:
            held.prepare = partial(self._add_folder, self._cwd, reply, held)
            self._inbound.add(_OWN_LANE, held)
            return
        if request.method == "session/prompt":
            held.prepare = partial(self._end_turn, session, _after_edits(session), reply, held)
        elif request.method == "session/list" and not reply.failed:
            held.batch = [reply.changed(result=naming.listed(members(result) or {}, request.named))]
        elif request.method in acp.SETUP_METHODS:
            session.loading = False
            if session.id and not reply.failed:
                session.start_showing()
            elif name := text(result, "sessionId"):
                session.id = name  # an editor may miss what comes right behind this reply
                self._sessions[name] = session
        self._inbound.add(session.id, held)

    def _end_turn(
        self, session: SessionFiles, fetch: Callable[[], str], reply: Message, held: Held
    ) -> None:
        """A turn whose edits are not on disk is no success, least of all for a script."""
        assert reply.id is not None
        failure = fetch()
        if not failure and session.has_missing_edits and self._shows_status:
            failure = "Some of the agent's edits are not in your files."
        if failure and not reply.failed:
            held.batch = [rpc.error(reply.id, RpcError(rpc.INTERNAL_ERROR, one_line(failure)))]

    def _add_folder(self, cwd: str, reply: Message, held: Held) -> None:
        """A terminal asks for the server's name of its folder, to find the sessions there."""
        assert reply.id is not None
        try:
            folders = {FOLDERS_KEY: {cwd: self.folder(cwd).remote_path(cwd)}}
        except Exception as error:
            held.batch = [rpc.error(reply.id, RpcError(rpc.INTERNAL_ERROR, describe(error)))]
            return
        result = members(reply.fields.get("result")) or {}
        meta = members(result.get("_meta")) or {}
        held.batch = [reply.changed(result=result | {"_meta": meta | folders})]

    def _show(self, session: str, words: str) -> None:
        if not self._shows_status:
            notice = acp.notice(session, one_line(words), understood=self._shows_notices)
            self._inbound.add("", Held([notice]))


def _after_edits(session: SessionFiles) -> Callable[[], str]:
    return partial(session.after_edits, session.label, next_moment())
