"""Tells a client how to log its agent in from here. No I/O, but for a look at the environment.

The server says only whether `actp login` would work, and which variables hold a key. The command
that an editor is given is built here, from the bridge's own.
"""

import os
from collections.abc import Collection, Mapping, Sequence

from actp.wire import forwarding, rpc
from actp.wire.jsontext import Json, Members, dig, members, objects, text
from actp.wire.rpc import Message

METHOD_ID = "actp-login"
FLAG = "--login"  # makes a bridge's own command line log in


class LoginHelp:
    """`offered` names the variables that the client already gives the agent. `arguments` are the
    bridge's own, and without them there is no button."""

    def __init__(
        self,
        agent: str = "",
        server: str = "",
        offered: Collection[str] = (),
        arguments: Sequence[str] = (),
    ) -> None:
        self._arguments = arguments
        self._name = f"Log in {agent} on {server}"
        self._command = f"actp login {agent}@{server}"
        self._offered = offered
        self._relayed = False
        self._keys: list[str] = []
        self._initialize: Message | None = None

    def connected(self, headers: Mapping[str, str]) -> None:
        self._relayed = forwarding.LOGIN_HEADER.lower() in headers
        self._keys = headers.get(forwarding.KEYS_HEADER.lower(), "").replace(",", " ").split()

    def client_sent(self, message: Message) -> bytes:
        """Returns our own reply, if the request is not for the agent."""
        if message.method == "initialize":
            self._initialize = rpc.parse(message.line)  # the guard changes `message`
        if message.method != "authenticate" or message.id is None:
            return b""
        is_ours = text(message.params, "methodId") == METHOD_ID  # some ask after the command
        return rpc.result(message.id, {}) if is_ours else b""

    def improved(self, line: bytes) -> bytes:
        """A reply from the server, with the button or the advice if it needs one."""
        if not (self._initialize or forwarding.has_login_hint(line)):
            return line
        reply = rpc.parse(line)
        if reply is None:
            return line
        if reply.failed:
            return self._with_advice(reply)
        request = self._initialize
        if request and rpc.id_key(request.id or b"") == rpc.id_key(reply.id or b""):
            self._initialize = None
            return self._with_button(reply, request.params)
        return line

    def _with_advice(self, reply: Message) -> bytes:
        error = members(reply.fields.get("error")) or {}
        words = text(error, "message")
        advice = [f"To log in from here, run `{self._command}`."] if self._relayed else []
        unused = (name for name in self._keys if name not in self._offered)
        if name := next(filter(os.environ.get, unused), None):
            advice.append(f"To use the {name} that is set here, add `--offer-env {name}`.")
        if not (advice and forwarding.has_login_hint(words.encode(errors="replace"))):
            return reply.line
        return reply.changed(error=error | {"message": " ".join([words, *advice])})

    def _with_button(self, reply: Message, initialize: Members) -> bytes:
        result = members(reply.fields.get("result"))
        method = self._method(initialize) if self._relayed else None
        if result is None or method is None:
            return reply.line
        others = objects(result.get("authMethods"))
        others = [other for other in others if METHOD_ID not in other.values()]
        return reply.changed(result=result | {"authMethods": [method, *others]})

    def _method(self, initialize: Members) -> Json | None:
        is_v2 = "clientCapabilities" not in initialize
        offered = initialize.get("capabilities" if is_v2 else "clientCapabilities")
        by_type = dig(offered, "auth", "terminal") not in (None, False)
        by_meta = dig(offered, "_meta", "terminal-auth") is True
        if not self._arguments or not (by_type or by_meta):
            return None
        method: Json = {"methodId" if is_v2 else "id": METHOD_ID, "name": self._name}
        method["description"] = f"Runs `{self._command}`"
        if by_type:
            method |= {"type": "terminal", "args": [FLAG]}
        if by_meta:  # the form from before ACP had the type
            method["_meta"] = {"terminal-auth": self._whole_command()}
        return method

    def _whole_command(self) -> Json:
        from actp.config.home import home_environment
        from actp.system.program import own_command

        argv = [*own_command(), *self._arguments, FLAG]
        env = home_environment()
        return {"command": argv[0], "args": argv[1:], "env": env, "label": self._name}
