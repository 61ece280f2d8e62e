"""The client's end of one ACP connection.

It does no I/O and never waits. Give `receive` each line that arrives, and send what `take_output`
returns after any call. It is not thread-safe: use it from one thread, or one event loop.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from actp import __version__
from actp.acp.shapes import Json, mapping, objects, string
from actp.errors import ActpError
from actp.wire import acp, rpc
from actp.wire.jsontext import encode, value
from actp.wire.translation import FOLDERS_KEY

PROTOCOL_VERSION = 1


class RequestFailed(ActpError):
    """An error in reply to a request. Its text adds the details that agents put in `data`."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        self.code = code
        self.message = message
        details = [string(data)]
        details += [string(mapping(data).get(key)) for key in ("details", "message", "stderr")]
        news = [text.strip() for text in details if text.strip() not in message]
        super().__init__("\n".join([message, *news]))


@dataclass(eq=False)
class Call:
    """A request of ours. Set `on_done` to learn of its reply, as to resolve a future."""

    id: str
    method: str
    label: str = ""
    done: bool = False
    error: RequestFailed | None = None
    on_done: Callable[["Call"], None] | None = None
    _result: Json = field(default_factory=dict)

    def result(self) -> Json:
        """Raises RequestFailed if the reply was an error."""
        assert self.done
        if self.error:
            raise self.error
        return self._result

    def finish(self, result: Json, error: RequestFailed | None) -> None:
        self.done = True
        self.error = error
        self._result = result
        if self.on_done:
            self.on_done(self)


class Request(Struct):
    """A request of the agent's. Answer it with `Client.respond` or `Client.refuse`."""

    id: Any
    method: str
    params: Json


class Notification(Struct):
    method: str
    params: Json
    message: Json


class Agent(Struct):
    """What the agent said of itself in reply to `initialize`."""

    result: Json

    @property
    def speaks_our_version(self) -> bool:
        return self.result.get("protocolVersion") == PROTOCOL_VERSION

    @property
    def info(self) -> Json:
        return mapping(self.result.get("agentInfo"))

    @property
    def capabilities(self) -> Json:
        return mapping(self.result.get("agentCapabilities"))

    @property
    def login_hint(self) -> str:
        methods = objects(self.result.get("authMethods"))
        return next(filter(None, (string(method.get("description")) for method in methods)), "")

    @property
    def takes_embedded_context(self) -> bool:
        return mapping(self.capabilities.get("promptCapabilities")).get("embeddedContext") is True

    @property
    def takes_images(self) -> bool:
        return mapping(self.capabilities.get("promptCapabilities")).get("image") is True

    @property
    def join_method(self) -> str:
        """Loading is preferred, because it brings the history."""
        can_resume = mapping(self.capabilities.get("sessionCapabilities")).get("resume") is not None
        if can_resume and not self.capabilities.get("loadSession"):
            return "session/resume"
        return "session/load"

    @property
    def upholds_refusals(self) -> bool:
        return mapping(self.result.get("_meta")).get(acp.REFUSES) is True

    def real_path(self, folder: str) -> str:
        """Where one of the `folders` in our capabilities is. Empty if we may not use it."""
        return string(mapping(mapping(self.result.get("_meta")).get(FOLDERS_KEY)).get(folder))


def capabilities(
    *, forms: bool = False, refuses: bool = False, folders: Sequence[str] = ()
) -> Json:
    """The capabilities of a client that follows sessions on an actp server."""
    meta: Json = {acp.WANTS_MARKS: True}
    if folders:
        meta[FOLDERS_KEY] = list(folders)
    offered: Json = {"session": {"notices": {}}, "_meta": meta}
    if refuses:
        meta[acp.REFUSES] = True
    if forms:
        offered["elicitation"] = {"form": {}, "url": {}}
    return offered


def initialize_params(name: str, offered: Json) -> Json:
    return {
        "protocolVersion": PROTOCOL_VERSION,
        "clientCapabilities": offered,
        "clientInfo": {"name": name, "version": __version__},
    }


class Client:
    def __init__(self) -> None:
        self.agent = Agent({})
        self._calls: dict[str, Call] = {}
        self._output: list[bytes] = []
        # A link can outlive its client, and then bring the next one replies to the last one's ids.
        self._id_prefix = os.urandom(4).hex()
        self._numbers = itertools.count()

    def initialize(self, name: str, offered: Json) -> Call:
        """Its reply fills in `agent`."""
        return self.request("initialize", initialize_params(name, offered))

    def request(self, method: str, params: Json, label: str = "") -> Call:
        id = f"{self._id_prefix}-{next(self._numbers)}"
        if label:
            id += acp.LABEL_SIGN + label
        call = Call(id, method, label)
        self._calls[id] = call
        self._output.append(rpc.request(id, method, params))
        return call

    def notify(self, method: str, params: Json) -> None:
        self._output.append(rpc.notification(method, params))

    def withdraw(self, call: Call) -> None:
        """Ask for a request to be cancelled. It still gets a reply."""
        self.notify(acp.CANCEL_REQUEST, {"requestId": call.id})

    def respond(self, id: Any, result: Json) -> None:
        self._output.append(rpc.result(encode(id), result))

    def respond_with_error(self, id: Any, code: int, message: str) -> None:
        self._output.append(rpc.error(encode(id), rpc.RpcError(code, message)))

    def refuse(self, request: Request) -> None:
        reason = f"this client cannot answer {request.method}"
        self.respond_with_error(request.id, rpc.METHOD_NOT_FOUND, reason)

    def take_output(self) -> bytes:
        """The lines that wait to be sent, each with its newline."""
        data = b"".join(line + b"\n" for line in self._output)
        self._output.clear()
        return data

    def receive(self, line: bytes) -> Call | Request | Notification | None:
        """Read one line. A reply gives its finished call; a line that is no message gives None.

        A reply to an earlier client of the same link gives a call with no `method`.
        """
        message = mapping(value(line))
        method = string(message.get("method"))
        params = mapping(message.get("params"))
        if "id" not in message:
            return Notification(method, params, message) if method else None
        if method:
            return Request(message["id"], method, params)
        return self._finish_call(message)

    def fail_calls(self, reason: str) -> None:
        """The connection has ended, so no open request will get its reply."""
        for id in list(self._calls):
            self._calls.pop(id).finish({}, RequestFailed(rpc.INTERNAL_ERROR, reason))

    def _finish_call(self, reply: Json) -> Call:
        id = string(reply["id"])
        call = self._calls.pop(id, None) or Call(id, "", id.partition(acp.LABEL_SIGN)[2])
        result = mapping(reply.get("result"))
        error = _read_error(reply)
        if call.method == "initialize":
            self.agent = Agent(result)
            if not (error or isinstance(reply["result"], dict)):
                error = RequestFailed(rpc.INTERNAL_ERROR, "the agent's answer is not an object")
        call.finish(result, error)
        return call


def _read_error(reply: Json) -> RequestFailed | None:
    if reply.get("error") is None and "result" in reply:
        return None
    error = mapping(reply.get("error"))
    code = error["code"] if type(error.get("code")) is int else rpc.INTERNAL_ERROR
    message = string(error.get("message")) or "the agent gave no reason"
    return RequestFailed(code, message, error.get("data"))
