"""Follows one session: its conversation, its open questions, and which turns are ours.

Like its `Client`, it does no I/O. Give `receive` each line, act on the events that it returns, and
send `client.take_output()`.
"""

import os
from typing import Any

from msgspec import Struct

from actp.acp.client import Call, Client, Notification, Request
from actp.acp.conversation import Change, Conversation
from actp.acp.parts import Turn
from actp.acp.questions import Permission, Question, read_question
from actp.acp.shapes import Json, string
from actp.errors import ActpError
from actp.wire import acp, rpc


class Asked(Struct):
    question: Question


class Withdrawn(Struct):
    """Another client answered the question, or the agent took it back."""

    question: Question


# A `Call` has had its reply. A `Request` is one that no person can answer, for the caller to
# refuse or to leave to another client.
Event = Change | Asked | Withdrawn | Call | Request


class Follower:
    """Pass a `session_id` if the link watches that session already. Otherwise call `open`."""

    def __init__(self, session_id: str = "") -> None:
        self.client = Client()
        self.session_id = session_id
        self.conversation = Conversation(session_id or None)
        self.questions: list[Question] = []  # the open ones, oldest first
        self._labels: set[str] = set()  # of our prompts
        self._withdrawn_label = ""
        self._opening: Call | None = None
        self._shared = bool(session_id)  # whether other clients may have turns in it

    def open(self, session_id: str | None, cwd: str, *, shared: bool = True) -> Call:
        """Start a session, or join one. A joined session's history comes before the reply.

        `shared` is False for a server that neither shares sessions nor marks turns.
        """
        setup = {"cwd": cwd, "mcpServers": []}
        if session_id is None:
            self._opening = self.client.request("session/new", setup)
            return self._opening
        self.session_id = session_id
        self.conversation = Conversation(session_id)
        self._shared = shared
        method = self.client.agent.join_method
        self._opening = self.client.request(method, {"sessionId": session_id, **setup})
        return self._opening

    def prompt(self, blocks: list[Json], label: str = "") -> Call:
        """The turn gets the call's `label`, which is random unless one is given."""
        label = label or os.urandom(12).hex()
        self._labels.add(label)
        params = {"sessionId": self.session_id, "prompt": blocks}
        return self.client.request("session/prompt", params, label)

    def turn_for(self, label: str) -> Turn | None:
        """The turn of the prompt with this label, once it has begun."""
        turns = reversed(self.conversation.turns)
        return next((turn for turn in turns if turn.label == label), None)

    def require_success(self, prompt: Call) -> None:
        """Raises ActpError unless the finished prompt's turn ran to its end without an error."""
        reason = string(prompt.result().get("stopReason"))
        if reason != "end_turn":
            raise ActpError(f"the turn stopped early: {reason or 'the agent gave no reason'}")
        turn = self.turn_for(prompt.label)
        if turn and turn.error:
            raise ActpError(turn.error)

    def owns(self, subject: Change | Question | Request | None = None) -> bool:
        """Whether something belongs to a turn of ours. By default, asks that of the running turn.

        Until another client has had a turn in a session that we started, all of it is ours.
        """
        if self._opening and self.session_id:
            # Updates are history, but the session cannot open until its requests are answered.
            return self._turn_of(subject) is None and not isinstance(subject, Change | None)
        if not self._shared:
            return True
        turn = self._turn_of(subject)
        return turn is not None and turn.label in self._labels

    def must_answer(self, question: Question) -> bool:
        """While a refusal's turn runs, nobody else is asked for any permission, not even for an
        earlier turn's subagent."""
        only_we_are_asked = self.client.agent.upholds_refusals and self.owns()
        return self.owns(question) or (only_we_are_asked and isinstance(question, Permission))

    def _turn_of(self, subject: Change | Question | Request | None) -> Turn | None:
        match subject:
            case None:
                return self.conversation.turn_of()
            case Request():
                return self.conversation.turn_of(string(subject.params.get("sessionId")))
            case Change() if subject.subagent or subject.turn is None:
                return self.conversation.turn_of(subject.subagent)
        return subject.turn

    def answer(self, question: Question, result: Json) -> None:
        """Does nothing if the question is no longer open."""
        if question in self.questions:
            self.questions.remove(question)
            self.client.respond(question.id, result)

    def pass_on(self, question: Question) -> None:
        """Leave it to the other clients. The agent gets this error only if none can answer."""
        if question in self.questions:
            self.questions.remove(question)
            self.client.respond_with_error(question.id, rpc.METHOD_NOT_FOUND, "nobody can answer")

    def cancel(self) -> None:
        """Stop the running turn, whoever started it, and cancel the open questions.

        While a prompt of ours waits behind that turn, the server cancels only the prompt.
        """
        self._cancel_turn(list(self.questions))

    def cancel_prompt(self, prompt: Call) -> None:
        """Stop our own prompt, running or waiting, and leave other clients' turns alone."""
        if prompt.done:
            return
        if self.owns():
            self._cancel_own_turn()
        else:
            self.client.withdraw(prompt)
            self._withdrawn_label = prompt.label

    def _cancel_own_turn(self) -> None:
        self._cancel_turn(list(filter(self.owns, self.questions)))

    def _cancel_turn(self, questions: list[Question]) -> None:
        self.client.notify("session/cancel", {"sessionId": self.session_id})
        for question in questions:
            self.answer(question, question.cancel())

    def forget_history(self) -> None:
        """Free the turns that have ended. Does nothing while one runs."""
        if not self.conversation.running:
            self.conversation.forget_turns()

    def receive(self, line: bytes) -> list[Event]:
        return self.handle(self.client.receive(line))

    def handle(self, message: Call | Request | Notification | None) -> list[Event]:
        """Like `receive`, for a caller that has given the line to the client itself."""
        if isinstance(message, Notification):
            if message.method == acp.CANCEL_REQUEST:
                return self._withdraw(message.params.get("requestId"))
            return self._notification(message)
        if isinstance(message, Request):
            return [self._request(message)]
        if message is None:
            return []
        self._reply(message)
        return [message]

    def _notification(self, notification: Notification) -> list[Event]:
        changes = self.conversation.feed(notification.message)
        if notification.method == acp.TURN_MARK and self.conversation.running:
            label = self.conversation.turns[-1].label
            if label not in self._labels:
                self._shared = True
            elif label == self._withdrawn_label:  # it began before the server heard of that
                self._cancel_own_turn()
        return [*changes]

    def _request(self, request: Request) -> Event:
        question = read_question(request.id, request.method, request.params, self.conversation)
        if question is None:
            return request
        self.questions.append(question)
        return Asked(question)

    def _withdraw(self, request_id: Any) -> list[Event]:
        for question in self.questions:
            if question.id == request_id:
                self.questions.remove(question)
                # It is still owed one response: the agent itself may have withdrawn it.
                self.client.respond_with_error(request_id, rpc.CANCELLED, "Request cancelled")
                return [Withdrawn(question)]
        return []

    def _reply(self, call: Call) -> None:
        if call is self._opening:
            self._opening = None
        if call.error:
            return
        if call.method == "session/new":
            self.session_id = string(call.result().get("sessionId"))
            self.conversation.session_id = self.session_id
        if call.method in (*acp.OPENING_METHODS, "session/set_config_option"):
            self.conversation.settings.read(call.result())
