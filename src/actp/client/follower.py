"""What `-p` and `attach` share: one ACP session in a terminal, with its open questions."""

import copy

from actp import __version__
from actp.acp.conversation import Change, Conversation, Json, ToolCall, mapping, string
from actp.client import questions
from actp.client.paths import Paths
from actp.client.rpc import RpcClient
from actp.client.screen import DIM, Screen
from actp.client.target import Target
from actp.errors import ActpError
from actp.system.keyboard import discard_typed
from actp.wire import acp
from actp.wire.acp import CANCEL_REQUEST, WANTS_MARKS
from actp.wire.rpc import CANCELLED, METHOD_NOT_FOUND

PROTOCOL_VERSION = 1
WITH_MARKS: Json = {"_meta": {WANTS_MARKS: True}}  # among a client's capabilities


class Follower(RpcClient):
    """Subclasses decide what is shown (`on_change`) and who answers (`on_question`)."""

    def __init__(
        self,
        target: Target,
        agent: str,
        screen: Screen,
        name: str,
        paths: Paths,
        keyboard: int | None,
    ) -> None:
        super().__init__(target, agent, screen, name, paths)
        self.keyboard = keyboard
        self.session_id = ""
        self.conversation = Conversation()
        # Open questions, oldest first. Only the first is on the screen.
        self.asking: list[tuple[Json, questions.Dialogue]] = []

    def open(self, client: str, session_id: str | None, cwd: str, capabilities: Json) -> None:
        """Start a session, or join one. A joined session's history goes through `on_change`."""
        capabilities = {"session": {"notices": {}}, **capabilities}
        agent = self.call(
            "initialize",
            {
                "protocolVersion": PROTOCOL_VERSION,
                "clientCapabilities": capabilities,
                "clientInfo": {"name": client, "version": __version__},
            },
        )
        if agent.get("protocolVersion") != PROTOCOL_VERSION:
            raise ActpError("the agent does not speak ACP version 1. Use it from an editor.")
        setup: Json = {"cwd": cwd, "mcpServers": []}
        if session_id is None:
            self.session_id = string(self.call("session/new", setup).get("sessionId"))
            return
        self.session_id = self.conversation.session_id = session_id
        can = mapping(agent.get("agentCapabilities"))
        resumes = mapping(can.get("sessionCapabilities")).get("resume") is not None
        method = "session/resume" if resumes and not can.get("loadSession") else "session/load"
        self.call(method, {"sessionId": session_id, **setup})

    def prompt_params(self, text: str) -> Json:
        return {"sessionId": self.session_id, "prompt": [{"type": "text", "text": text}]}

    def cancel_turn(self) -> None:
        self.send(method="session/cancel", params={"sessionId": self.session_id})
        for request, _ in self.asking:
            is_permission = request["method"] == acp.PERMISSION
            self.reply(request, questions.CANCELLED if is_permission else {"action": "cancel"})
        self.asking.clear()

    def reply(self, request: Json, result: Json) -> None:
        self.send(id=request["id"], result=result)

    def refuse(self, request: Json) -> None:
        self.send(id=request["id"], error={"code": METHOD_NOT_FOUND, "message": "Method not found"})

    def tool_of(self, request: Json) -> ToolCall:
        """The call that a permission request is about: what is known of it, and what it adds."""
        update = mapping(mapping(request.get("params")).get("toolCall"))
        tool_call_id = string(update.get("toolCallId"))
        tool = copy.copy(self.conversation.tool_call(tool_call_id) or ToolCall(tool_call_id))
        tool.patch(update)
        return tool

    def ask(self, request: Json, dialogue: questions.Dialogue) -> None:
        self.asking.append((request, dialogue))
        if len(self.asking) == 1:
            self.answer(None)

    def answer(self, typed: str | None) -> None:
        """Give the question on the screen a typed line, or with None show the next question."""
        while self.asking:
            request, dialogue = self.asking[0]
            try:
                if typed is None:
                    self._discard_typed()
                self.screen.ask(next(dialogue) if typed is None else dialogue.send(typed))
                return
            except StopIteration as done:
                self.asking.pop(0)
                self.reply(request, done.value)
                typed = None

    def on_message(self, message: Json, line: bytes) -> None:
        if "method" not in message:
            return
        if "id" in message:
            self.on_question(message)
        elif message["method"] == CANCEL_REQUEST:
            self._withdraw(mapping(message.get("params")).get("requestId"))
        else:
            for change in self.conversation.feed(message):
                self.on_change(change)

    def on_change(self, change: Change) -> None:
        self.screen.show(change)

    def on_question(self, request: Json) -> None:
        self.refuse(request)

    def on_withdrawn(self) -> None:
        self._discard_typed()
        self.screen.line("(answered elsewhere, or withdrawn)", DIM)

    def _withdraw(self, request_id: object) -> None:
        for position, (request, _) in enumerate(self.asking):
            if request["id"] == request_id:
                del self.asking[position]
                # Still owed one response: the agent itself may be the one that withdrew it.
                self.send(id=request_id, error={"code": CANCELLED, "message": "Request cancelled"})
                if position == 0:
                    self.on_withdrawn()
                    self.answer(None)
                return

    def _discard_typed(self) -> None:
        if self.keyboard is not None:
            discard_typed(self.keyboard)
