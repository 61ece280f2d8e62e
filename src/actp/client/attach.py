"""`actp attach`: follow a session in a terminal, answer its questions and send it prompts."""

import os
import socket
from collections import deque

from actp.acp.conversation import Change, Json, mapping
from actp.client import questions, sessions
from actp.client.follower import WITH_MARKS, Follower
from actp.client.paths import Paths
from actp.client.rpc import result_of
from actp.client.screen import DIM, RED, Screen
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError
from actp.wire import acp

CANCEL = "/cancel"
_CAPABILITIES: Json = WITH_MARKS | {"elicitation": {"form": {}, "url": {}}}
_URGENCY = {"waiting": 0, "running": 1}


def run_attach(
    target: Target, agent: str, prefix: str | None, *, new: bool, cwd: str | None, name: str | None
) -> int:
    """With no `prefix`: the session that waits, else runs, else is newest, else a new one."""
    listed = [] if new else sessions.list_sessions(target, agent)
    if prefix is None:
        known = min(listed, key=lambda s: _URGENCY.get(s["state"], len(_URGENCY)), default=None)
    else:
        known = sessions.match(listed, prefix)
    folder = cwd or (known["cwd"] if known else sessions.default_folder(target, agent))
    client = _Attach(target, agent, name or f"{socket.gethostname()} (actp attach)")
    return client.run(lambda: client.main(known["id"] if known else prefix, folder))


class _Attach(Follower):
    def __init__(self, target: Target, agent: str, name: str) -> None:
        super().__init__(target, agent, Screen(), name, Paths(), 0 if os.isatty(0) else None)
        self._prompts: deque[str] = deque()  # the first has been sent, the others wait for it
        self._at_prompt = False
        self._just_withdrawn = False
        self._input_ended = False
        self._error_shown = ""

    def main(self, session_id: str | None, cwd: str) -> int:
        self.open("actp-attach", session_id, cwd, _CAPABILITIES)
        self.screen.line(
            f"{'Attached to' if session_id else 'New'} session {one_line(self.session_id)}. "
            f"Type a prompt, or {CANCEL} to stop the turn. Ctrl-C leaves it running.",
            DIM,
        )
        self.read_lines(0)
        # Piped prompts are seen through to their end, unless they need an answer.
        while not self._input_ended or (self._prompts and not self.asking):
            idle = not (self.conversation.running or self._prompts or self.asking)
            if idle and not self._at_prompt and self.keyboard is not None:
                self.screen.ask("> ")
                self._at_prompt = True
            self.step()
        return 0

    def on_change(self, change: Change) -> None:
        if change.kind == "ended" and change.turn:
            self._error_shown = change.turn.error
        typed_here = self.keyboard is not None and self._prompts and change.text == self._prompts[0]
        if change.kind == "title" or (change.kind == "prompt" and typed_here):
            return
        if self._at_prompt:
            self.screen.take_back_line()
            self._at_prompt = False
        self.screen.show(change)

    def on_question(self, request: Json) -> None:
        params = mapping(request.get("params"))
        self._at_prompt = False
        if request["method"] == acp.PERMISSION:
            tool = self.tool_of(request)
            self.ask(request, questions.permission(self.screen, params, tool, enter_cancels=False))
        elif request["method"] == acp.ELICITATION:
            self.ask(request, questions.elicitation(self.screen, params))
        elif self._prompts:  # in another client's turn, our refusal would beat its answer
            self.refuse(request)

    def on_withdrawn(self) -> None:
        super().on_withdrawn()
        self._just_withdrawn = True

    def on_line(self, line: str | None) -> None:
        if line is None:
            self._input_ended = True
            if self.keyboard is not None:
                self.on_interrupt()
            return
        if self.keyboard is not None:
            self.screen.entered()
        too_late, self._just_withdrawn, self._at_prompt = self._just_withdrawn, False, False
        if line == CANCEL:
            self._prompts = deque(list(self._prompts)[:1])
            self.cancel_turn()
        elif self.asking:
            self.answer(line)
        elif too_late and line.isdigit():
            self.screen.line("That question is closed, so this was not sent.", DIM)
        elif line:
            if self._prompts or self.conversation.running:
                self.screen.line("(will be sent when this turn ends)", DIM)
            self._prompts.append(line)
            if len(self._prompts) == 1:
                self._send_prompt()

    def on_interrupt(self) -> None:
        if self.conversation.running:
            self.screen.line("Left; the turn goes on.", DIM)
        self.leave(0)

    def _send_prompt(self) -> None:
        self._error_shown = ""
        self.request("session/prompt", self.prompt_params(self._prompts[0]), self._prompt_done)

    def _prompt_done(self, reply: Json) -> None:
        self._prompts.popleft()
        try:
            result_of(reply)
        except ActpError as error:
            if not self._error_shown:
                self.screen.line(f"failed: {error}", RED)
        if self._prompts:
            self._send_prompt()
