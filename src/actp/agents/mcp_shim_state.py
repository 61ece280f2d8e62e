"""The agent's end of a forwarded MCP server, as a state machine with no I/O and no clock.

The agent sees one server that never exits. Behind it the connection may break, and the client's
process may be replaced. A request that a process may have received is never sent again, unless it
only reads.
"""

import itertools
import math

import msgspec

from actp.wire import mcp, rpc
from actp.wire.jsontext import Json, dig, encode, text
from actp.wire.lines import MAX_MESSAGE_BYTES
from actp.wire.mcp_tunnel import HEARTBEAT_SECONDS, History, control, read_control
from actp.wire.rpc import Message

GAP_SECONDS = 25.0  # that requests wait for a client; agents give a server 30 s to start
LATE_SECONDS = 3.0  # for a request that comes when the client has long been away
LISTS = (mcp.LIST_TOOLS, "prompts/list", "resources/list", "resources/templates/list")
# An agent gives up on a server that fails these, so earlier answers stand in for an absent client.
REMEMBERED = frozenset((mcp.INITIALIZE, mcp.DISCOVER, *LISTS))
LISTEN = "subscriptions/listen"  # stays open for as long as the agent wants news
_SETTINGS = ("logging/setLevel", "resources/subscribe")  # that a new process must get again
_OWN_ID = "actp-shim"
_GREETING_ID = b'"actp-shim-greeting"'


class _Request(msgspec.Struct):
    message: Message
    deadline: float  # counts only while there is no process to serve it
    sent: bool = False
    repeated: bool = False


class _Process:
    """What lasts as long as one start of the server on the client."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.sent = History()
        self.received = 0
        self.greeted = False  # it was sent an `initialize`
        self.greeting = False  # ours, and its answer is awaited
        self.questions: dict[bytes, bytes] = {}  # its requests' ids, by those that the agent got


class ShimState:
    """After each call its owner takes `to_agent` and `to_server`. It keeps a connection, which
    begins with `hello`, while `wants_connection` is true, and closes it at `must_hang_up`."""

    def __init__(self, name: str, id: str, now: float) -> None:
        self.to_agent: list[bytes] = []
        self.to_server: list[bytes] = []
        self.wants_connection = True
        self.must_hang_up = False
        self.answers: Json = {}  # by method
        self.answers_changed = False
        self._name = name
        self._id = id
        self._process = _Process()
        self._connected = False
        self._next_heartbeat = now
        self._client_away = False  # as the server has said
        self._gap_began = now
        self._requests: dict[bytes, _Request] = {}  # the agent's open ones, by their ids' keys
        self._waiting: list[Message] = []
        self._initialize: Message | None = None  # once it is answered
        self._initialized = False
        self._settings: dict[tuple[str, str], Message] = {}
        self._numbers = itertools.count(1)

    @property
    def _serving(self) -> bool:
        return self._connected and not self._process.greeting

    @property
    def deadline(self) -> float:
        """When to call `tick`."""
        requests = [] if self._serving else self._requests.values()
        heartbeat = self._next_heartbeat if self._connected else math.inf
        return min([heartbeat, *(request.deadline for request in requests)])

    def hello(self) -> bytes:
        process = self._process
        return control(
            "hello", name=self._name, id=self._id, process=process.name, received=process.received
        )

    # From the agent

    def agent_sent(self, line: bytes, now: float) -> None:
        message = rpc.parse(line)
        if message is None:
            if mcp.is_request(unfit := rpc.salvage(line)):
                problem = rpc.why_unfit(line, MAX_MESSAGE_BYTES)
                self.to_agent.append(mcp.failure(unfit, f"actp: {problem}"))
            return
        if message.method == mcp.CANCELLED:
            self._requests.pop(mcp.cancelled_id(message), None)
        elif message.method == mcp.INITIALIZED:
            self._initialized = True
        elif not message.method:
            their_id = self._process.questions.pop(_key(message), None)
            if their_id is None:
                return  # the process that asked is gone
            message = rpc.parse(message.changed(id=their_id)) or message
        elif message.id is not None:
            if not self.wants_connection:
                self.wants_connection = True
                self._gap_began = now
            self._requests[_key(message)] = _Request(message, self._deadline_for(message, now))
        self._waiting.append(message)
        self._flush()

    def _deadline_for(self, request: Message, now: float) -> float:
        if request.method == LISTEN:
            return math.inf
        return max(self._gap_began + GAP_SECONDS, now + LATE_SECONDS)

    def _flush(self) -> None:
        if self._serving:
            for message in self._waiting:
                self._send_unless_over(message)
            self._waiting.clear()
        elif self._client_away:
            self._answer_from_memory()

    def _send_unless_over(self, message: Message) -> None:
        if mcp.is_request(message) and not _is_own(message):
            request = self._requests.get(_key(message))
            if request is None:
                return
            request.sent = True
        self._process.greeted |= message.method == mcp.INITIALIZE
        self._send(message.line)

    def _send(self, line: bytes) -> None:
        self._process.sent.add(line)
        self.to_server.append(line)

    def _answer_from_memory(self) -> None:
        for request in list(self._requests.values()):
            message = request.message
            answer = {"result": {}} if message.method == "ping" else self._recall(message)
            if answer and not request.sent:
                reply = rpc.parse(encode({"jsonrpc": "2.0", "id": 0} | answer))
                if reply:
                    self._deliver(message, reply)

    def _recall(self, request: Message) -> Json | None:
        answer = self.answers.get(request.method) if _is_remembered(request) else None
        return answer if isinstance(answer, dict) else None

    # From the connection

    def server_sent(self, line: bytes, now: float) -> None:
        order = read_control(line) or {}
        kind = order.get("kind")
        if self.must_hang_up:
            return
        if self._connected:
            self._process.received += 1
        if kind == "away":
            self._client_away = True
            self.answers = (order.get("answers") or {}) | self.answers
        elif kind == "ready":
            self._ready(text(order, "process"), order.get("received"), now)
        elif kind == "ended":
            self._ended(text(order, "reason"), order.get("received"), now)
        elif self._connected and (message := rpc.parse(line)):
            self._from_process(message, now)
        self._flush()

    def disconnected(self, now: float) -> None:
        self.to_server.clear()
        self.must_hang_up = False
        if self._serving:
            self._begin_gap(now)
        self._connected = False

    def _begin_gap(self, now: float) -> None:
        self._gap_began = now
        for request in self._requests.values():
            request.deadline = self._deadline_for(request.message, now)

    def _ready(self, name: str, received: object, now: float) -> None:
        self._connected = True
        self._next_heartbeat = now + HEARTBEAT_SECONDS
        self._client_away = False
        if name != self._process.name:
            self._forget_process("was started again", unreceived=[])
            self._process = _Process(name)
            self._begin_gap(now)  # it may be slow to start
        elif (missed := self._process.sent.rewind(received)) is not None:
            for message in filter(None, map(rpc.parse, missed)):
                self._send_unless_over(message)
        else:
            self._ended("lost track of its messages", None, now)
            return
        if self._initialize and not self._process.greeted:
            self._process.greeted = True
            self._process.greeting = True
            self._send(self._initialize.changed(id=_GREETING_ID))

    def _ended(self, reason: str, received: object, now: float) -> None:
        """The next request starts another process."""
        never_served = not self._serving
        self.disconnected(now)
        self._forget_process(reason, self._process.sent.rewind(received) or [])
        self._process = _Process()
        calls = [r.message for r in self._requests.values() if r.message.method != LISTEN]
        if never_served:
            for message in calls:
                self._refuse(message, f"{reason}. {_outcome(may_have_run=False)}")
        self.must_hang_up = True
        self.wants_connection = bool(calls) and not never_served

    def _forget_process(self, reason: str, unreceived: list[bytes]) -> None:
        never_run = {_key(m) for m in map(rpc.parse, unreceived) if m and mcp.is_request(m)}
        again = []
        for key, request in list(self._requests.items()):
            method = request.message.method
            harmless = method in REMEMBERED or key in never_run
            if request.sent and (method == LISTEN or (harmless and not request.repeated)):
                request.sent = False
                request.repeated = True
                again.append(request.message)
            elif request.sent:
                self._refuse(request.message, f"{reason}. {_outcome(not harmless)}")
        self._waiting = again + list(filter(mcp.is_request, self._waiting))
        for id in self._process.questions:
            self.to_agent.append(rpc.notification(mcp.CANCELLED, {"requestId": int(id)}))

    def _from_process(self, message: Message, now: float) -> None:
        questions = self._process.questions
        if mcp.is_request(message):
            # Under an id of our own, so that a late answer cannot reach a later process.
            number = next(self._numbers)
            questions[b"%d" % number] = _key(message)
            self.to_agent.append(message.changed(id=number))
        elif message.method == mcp.CANCELLED:
            self._pass_cancellation(message)
        elif message.method:
            self.to_agent.append(message.line)
        elif _key(message) == _GREETING_ID:
            self._greeted(message, now)
        elif request := self._requests.get(_key(message)):
            self._remember(request.message, message)
            self._deliver(request.message, message)

    def _pass_cancellation(self, message: Message) -> None:
        questions = self._process.questions
        named = mcp.cancelled_id(message)
        if ours := next((id for id, theirs in questions.items() if theirs == named), None):
            del questions[ours]
            message = message.with_params(requestId=int(ours))
        self.to_agent.append(message.line)

    def _greeted(self, reply: Message, now: float) -> None:
        if reply.failed:
            self._ended(f"failed to start: {text(reply.fields, 'error', 'message')}", None, now)
            return
        self._process.greeting = False
        self._waiting = list(filter(mcp.is_request, self._waiting))
        if self._initialized:
            self._send(rpc.notification(mcp.INITIALIZED, {}))
        for setting in self._settings.values():
            self._send(setting.changed(id=encode(f"{_OWN_ID}-{next(self._numbers)}")))
        for kind in ("tools", "prompts", "resources"):
            if dig(reply.fields, "result", "capabilities", kind, "listChanged") is True:
                self.to_agent.append(rpc.notification(f"notifications/{kind}/list_changed", {}))

    def _remember(self, request: Message, reply: Message) -> None:
        if not _is_remembered(request) or (reply.failed and request.method != mcp.DISCOVER):
            return
        member = "error" if reply.failed else "result"
        answer = {member: dig(reply.fields, member)}
        if self.answers.get(request.method) != answer:
            self.answers[request.method] = answer
            self.answers_changed = True

    def _deliver(self, request: Message, reply: Message) -> None:
        del self._requests[_key(request)]
        self.to_agent.append(reply.changed(id=request.id))
        uri = text(request.params.get("uri"))
        if reply.failed:
            return
        if request.method == mcp.INITIALIZE:
            self._initialize = request
        elif request.method in _SETTINGS:
            self._settings[request.method, uri] = request
        elif request.method == "resources/unsubscribe":
            self._settings.pop(("resources/subscribe", uri), None)

    # From the clock

    def tick(self, now: float) -> None:
        if self._connected and now >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            self.to_server.append(b"")
        if self._serving:
            return
        problem = "is slow to start" if self._connected else "cannot be reached at present"
        for request in list(self._requests.values()):
            if request.deadline > now:
                continue
            self._refuse(request.message, f"{problem}. {_outcome(request.sent)}")
            if request.sent:
                id = dig(request.message.fields, "id")
                cancellation = rpc.parse(rpc.notification(mcp.CANCELLED, {"requestId": id}))
                self._waiting += filter(None, [cancellation])
        self._waiting = [m for m in self._waiting if not self._is_over(m)]

    def _is_over(self, message: Message) -> bool:
        return mcp.is_request(message) and _key(message) not in self._requests

    def _refuse(self, request: Message, problem: str) -> None:
        self._requests.pop(_key(request), None)
        self.to_agent.append(mcp.unserved(request, self._name, problem))


def _key(message: Message) -> bytes:
    return rpc.id_key(message.id or b"null")


def _is_own(request: Message) -> bool:
    return text(request.id).startswith(_OWN_ID)


def _is_remembered(request: Message) -> bool:
    return request.method in REMEMBERED and not dig(request.params, "cursor")


def _outcome(may_have_run: bool) -> str:
    if may_have_run:
        return "This request may have been carried out, so check before you repeat it"
    return "This request was not run"
