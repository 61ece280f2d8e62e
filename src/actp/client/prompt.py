"""`actp AGENT@SERVER -p TEXT`: one prompt, for people and for scripts."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Literal

from actp.acp.conversation import Change, Json, mapping, string
from actp.client import questions, sessions
from actp.client.follower import WITH_MARKS, Follower
from actp.client.paths import Paths
from actp.client.rpc import EXIT_INTERRUPTED, result_of
from actp.client.screen import DIM, YELLOW, Screen
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError, Refused
from actp.system.keyboard import open_keyboard
from actp.wire import acp

Answer = Literal["yes", "no"] | None


def run_prompt(
    target: Target,
    agent: str,
    text: str,
    *,
    cwd: str | None = None,
    maps: Sequence[str] = (),
    name: str | None = None,
    answer: Answer = None,
    json_output: bool = False,
    session: str | None = None,
    resume_last: bool = False,
) -> int:
    """Run one turn and return the exit status. Raises ActpError unless it ends normally."""
    text = _read_stdin() if text == "-" else text
    if not text.strip():
        raise ActpError("the prompt is empty. Put it after -p, or pipe it in with `-p -`.")
    known = _find_session(target, agent, session, resume_last)
    if known and not cwd:
        folder, maps = known["cwd"], ()
    else:
        folder = cwd or (os.getcwd() if maps else sessions.default_folder(target, agent))
    name = name or f"{socket.gethostname()} (actp prompt)"
    client = _Prompt(target, agent, name, Paths(cwd, maps), text, answer, json_output)
    session_id = known["id"] if known else session
    return client.run(lambda: client.main(session_id, folder, shared=known is not None))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ActpError(f"the prompt on stdin is not UTF-8 text (at byte {error.start}).") from None


def _find_session(
    target: Target, agent: str, prefix: str | None, newest: bool
) -> sessions.Session | None:
    """None for a new session, and for an id that only the agent may know."""
    if prefix is None and not newest:
        return None
    try:
        listed = sessions.list_sessions(target, agent)
    except Refused as refusal:
        if refusal.status == 404 and prefix:  # an actp.v1 server, which lists no sessions
            return None
        raise
    if prefix is not None:
        return sessions.match(listed, prefix)
    if not listed:
        raise ActpError(f"{agent} has no session on {target.name} yet. Leave out --continue.")
    return listed[0]


class _Prompt(Follower):
    def __init__(
        self,
        target: Target,
        agent: str,
        name: str,
        paths: Paths,
        text: str,
        answer: Answer,
        json_output: bool,
    ) -> None:
        keyboard = None if answer else open_keyboard()
        super().__init__(target, agent, Screen(answer_only=True), name, paths, keyboard)
        self._text, self._answer, self._json = text, answer, json_output
        self._request_id: int | None = None
        # False during the history, and while another client's turn runs ahead of ours. That turn's
        # words are not our answer, and --yes must not approve its tools.
        self._ours = True
        self._interrupted = False

    def main(self, session_id: str | None, cwd: str, *, shared: bool) -> int:
        self._ours = session_id is None
        self.open("actp-prompt", session_id, cwd, WITH_MARKS if shared else {})
        self._ours = not shared
        self._note(f"session {self.session_id}")
        if self.conversation.running:
            self.screen.line("waiting for the turn that is running in this session", DIM)
        started = time.monotonic()
        replies: list[Json] = []
        params = self.prompt_params(self._text)
        self._request_id = self.request("session/prompt", params, replies.append)
        while not replies:
            self.step()
        if self._interrupted:
            self.screen.line("cancelled", YELLOW)
            return EXIT_INTERRUPTED
        reason = one_line(string(result_of(replies[0]).get("stopReason")))
        if reason != "end_turn":
            raise ActpError(f"the turn stopped early: {reason or 'the agent gave no reason'}")
        self._note(f"done in {time.monotonic() - started:.1f} s")
        return 0

    def on_message(self, message: Json, line: bytes) -> None:
        wanted = self._ours or "method" not in message
        if self._json and wanted and message.get("method") != acp.TURN_MARK:
            self.screen.raw(line.decode(errors="replace").rstrip("\r") + "\n")
        super().on_message(message, line)

    def on_change(self, change: Change) -> None:
        if self._ours:
            if not self._json:
                self.screen.show(change)
        elif self._request_id is not None and change.kind == "prompt" and not change.subagent:
            self._ours = change.text == self._text

    def on_question(self, request: Json) -> None:
        if not self._ours and self.conversation.running:
            return
        if request["method"] == acp.PERMISSION:
            self._permission(request)
        elif request["method"] == acp.ELICITATION:
            self.reply(request, {"action": "decline"})
        else:
            self.refuse(request)

    def on_line(self, line: str | None) -> None:
        if line is not None:
            self.screen.entered()
            self.answer(line)
            return
        self.keyboard = None
        while self.asking:
            self.answer("")

    def on_interrupt(self) -> None:
        if self._request_id is None or self._interrupted:
            self.leave(EXIT_INTERRUPTED)
        if not self._ours:
            self.send(method=acp.CANCEL_REQUEST, params={"requestId": self._request_id})
            self.leave(EXIT_INTERRUPTED)
        self._interrupted = True
        self.screen.line("cancelling; press Ctrl-C again to leave at once", DIM)
        self.cancel_turn()

    def _permission(self, request: Json) -> None:
        params, tool = mapping(request.get("params")), self.tool_of(request)
        if self._interrupted:
            self.reply(request, questions.CANCELLED)
        elif self.keyboard is not None:
            self.ask(request, questions.permission(self.screen, params, tool, enter_cancels=True))
            self.read_lines(self.keyboard)
        else:
            allow = self._answer == "yes"
            result = questions.pick(params, "allow_once" if allow else "reject_once")
            verdict = "allowed" if allow and result != questions.CANCELLED else "refused"
            why = "" if self._answer else " (no terminal to ask on; pass --yes to allow, or --no)"
            self.screen.line(f"{verdict}: {one_line(tool.title)}{why}", YELLOW if why else DIM)
            self.reply(request, result)

    def _note(self, text: str) -> None:
        if not self._json:
            self.screen.line(one_line(text), DIM)
