"""`actp AGENT@SERVER -p TEXT`: one prompt, for people and for scripts."""

import os
import socket
import time
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Literal

from msgspec.structs import replace

from actp.acp.client import Call
from actp.acp.conversation import Change
from actp.acp.follower import Asked, Event, Withdrawn
from actp.acp.parts import Notice
from actp.acp.questions import Form, Permission, Question
from actp.client import folders, questions, sessions
from actp.client.link import LinkOptions
from actp.client.piped_input import PipedInput
from actp.client.screen import DIM, YELLOW, Screen
from actp.client.session_options import SessionOptions
from actp.client.target import Target
from actp.client.terminal import EXIT_INTERRUPTED, TerminalFollower
from actp.client.text import one_line
from actp.errors import ActpError, Refused
from actp.system.keyboard import open_keyboard
from actp.wire import acp, rpc
from actp.wire.jsontext import dig

FROM_STDIN = "-"
_MARKS = (acp.TURN_MARK, acp.FORM_MARK)


@dataclass
class PromptOptions:
    """The flags that go with `-p`."""

    link: LinkOptions
    setup: SessionOptions
    answer: Literal["yes", "no"] | None = None
    json_output: bool = False
    session: str | None = None
    continues: bool = False


def run_prompt(target: Target, agent: str, text: str, options: PromptOptions) -> int:
    """Run one turn and return the exit status. Raises ActpError unless it ends normally."""
    stdin = PipedInput()
    text = with_input(text, stdin)
    if not text.strip():
        raise ActpError("the prompt is empty. Put it after -p, or pipe it in with `-p -`.")
    client = _Prompt(target, agent, options, _Destination.find(target, agent, options))
    return client.run(lambda: client.main(text, stdin))


def with_input(text: str, stdin: PipedInput) -> str:
    if text == FROM_STDIN:
        return stdin.read_to_end()
    piped = stdin.read_if_any()
    if not piped.strip():
        return text
    return f"{text}\n\n{piped}" if text else piped


@dataclass
class _Destination:
    """Where the prompt may go, as far as that is known before the server resolves `folder`."""

    folder: str
    candidates: list[sessions.Session]  # newest first
    must_be_in_folder: bool = False
    shared: bool = True

    @classmethod
    def find(cls, target: Target, agent: str, options: PromptOptions) -> "_Destination":
        link = options.link
        wanted = folders.mapped_folder(link.cwd, link.maps) or link.cwd
        if options.continues:
            return cls._newest(target, agent, wanted)
        shared = True
        try:
            known = sessions.find(target, agent, options.session or "")
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            known = None
            shared = False  # an actp.v1 server, which neither lists nor shares sessions
        if known and link.cwd and wanted and not (link.here and known.get("job")):
            return cls(wanted, [known], must_be_in_folder=True)
        if known:
            return cls(known["cwd"], [known])
        if not wanted:
            wanted = os.getcwd() if link.maps else sessions.default_folder(target, agent)
        return cls(wanted, [], shared=shared)

    @classmethod
    def _newest(cls, target: Target, agent: str, folder: str | None) -> "_Destination":
        if folder and (listed := sessions.list_sessions(target, agent)):
            return cls(folder, listed, must_be_in_folder=True)
        if not folder and (newest := sessions.newest(target, agent)):
            return cls(newest["cwd"], [newest])
        raise ActpError(f"{agent} has no session on {target.name} yet. Leave out --continue.")


class _Prompt(TerminalFollower):
    """Shows and answers only what belongs to its own turn."""

    def __init__(
        self, target: Target, agent: str, options: PromptOptions, destination: _Destination
    ) -> None:
        name = options.link.name or f"{socket.gethostname()} (actp prompt)"
        link = options.link
        is_chosen = options.session or not destination.must_be_in_folder
        if is_chosen and destination.candidates:
            link = link.for_session(destination.candidates[0])
        link = replace(link, name=name, cwd=destination.folder)
        keyboard = None if options.answer else open_keyboard()
        super().__init__(target, agent, link, Screen(answer_only=True), keyboard)
        self._options = options
        self._destination = destination
        self._find_session = partial(sessions.find, target, agent)
        self._prompt: Call | None = None
        self._interrupted = False

    def main(self, text: str, stdin: PipedInput) -> int:
        self._open_session()
        self._note(f"session {self.follower.session_id}")
        if self.follower.conversation.running:
            self.screen.line("waiting for the turn that is running in this session", DIM)
        stdin.check_nothing_missed()
        started_at = time.monotonic()
        self._prompt = self.prompt(self._options.setup.blocks(text, self.follower.client.agent))
        self.wait_for(self._prompt)
        if self._interrupted:
            self.screen.line(_outcome_of_cancel(self._prompt), YELLOW)
            return EXIT_INTERRUPTED
        self.follower.require_success(self._prompt)
        stdin.check_nothing_missed()
        self._note(f"done in {time.monotonic() - started_at:.1f} s")
        return 0

    def _open_session(self) -> None:
        destination = self._destination
        to_resolve = [destination.folder] if destination.must_be_in_folder else []
        refuses = self._options.answer == "no"
        self.initialize("actp-prompt", refuses=refuses, folders=to_resolve)
        session_id = self._choose_session()
        self.open(session_id, destination.folder, shared=destination.shared)
        self._options.setup.apply(self, is_new=session_id is None)

    def _choose_session(self) -> str | None:
        """None for a new session."""
        folder = self._destination.folder
        candidates = self._destination.candidates
        agent = self.follower.client.agent
        if not candidates:
            return self._options.session  # an id that only the agent may know
        if self._destination.must_be_in_folder:
            if not self._options.continues:
                folders.require_folder(folder, candidates[0], agent)
            candidates = folders.sessions_in(folder, candidates, agent)
        if not candidates:
            raise ActpError(f"you have no session in {folder} yet. Leave out --continue.")
        return str(candidates[0]["id"])

    # Output

    def on_received(self, line: bytes, events: list[Event]) -> None:
        if self._options.json_output and self._belongs_in_json(line, events):
            self.screen.raw(line.decode(errors="replace").rstrip("\r") + "\n")

    def _belongs_in_json(self, line: bytes, events: list[Event]) -> bool:
        event = events[-1] if events else None
        if isinstance(event, Change):
            is_echo = event.kind == "prompt" and not event.subagent
            return not is_echo and self._is_for_us(event) and not _is_mark(line)
        if isinstance(event, Call):
            return True
        if isinstance(event, Asked | Withdrawn):
            return self.follower.must_answer(event.question)
        return self.follower.owns(event) and not _is_mark(line)

    def on_change(self, change: Change) -> None:
        if not self._options.json_output and self._is_for_us(change):
            self.screen.show(change)

    def _is_for_us(self, change: Change) -> bool:
        if self.follower.owns(change):
            return True
        # The server says between turns what it could not do, such as restore the model.
        between_turns = self._prompt is not None and not self.follower.conversation.running
        return between_turns and isinstance(change.part, Notice)

    def _note(self, text: str) -> None:
        if not self._options.json_output:
            self.screen.line(one_line(text), DIM)

    # Questions

    def on_question(self, question: Question) -> None:
        if not self.follower.must_answer(question):
            self.screen.line("another turn has a question; `actp attach` can answer it", DIM)
        elif self._interrupted:
            self.follower.answer(question, question.cancel())
        elif not isinstance(question, Permission):
            self._pass_on_or_decline(question)
        elif self.keyboard is not None:
            self.ask(question, questions.ask_permission(self.screen, question, enter_cancels=True))
            self.read_input(self.keyboard)
        else:
            self._answer_unattended(question)

    def _pass_on_or_decline(self, form: Form) -> None:
        if self._has_company():
            self.screen.line(f"left to the session's other clients: {one_line(form.message)}", DIM)
            self.follower.pass_on(form)
        else:
            self.screen.line(f"declined: {one_line(form.message)}", YELLOW)
            self.follower.answer(form, form.decline())

    def _has_company(self) -> bool:
        """Whether another client, such as a phone, has the session open."""
        try:
            session = self._find_session(self.follower.session_id)
        except ActpError:
            return False
        return session is not None and session.get("watchers", 0) > 1

    def _answer_unattended(self, permission: Permission) -> None:
        title = one_line(permission.tool.heading)
        allow = permission.option("allow_once")
        if self._options.answer == "yes" and allow:
            self.screen.line(f"allowed: {title}", DIM)
            self.follower.answer(permission, permission.select(allow))
            return
        if self._options.answer == "no":
            self.screen.line(f"refused: {title}", DIM)
        elif self._options.answer == "yes":
            self.screen.line(f"refused: {title} (it cannot be allowed just once)", YELLOW)
        else:
            reason = "no terminal to ask on; pass --yes to allow, or --no"
            self.screen.line(f"refused: {title} ({reason})", YELLOW)
        self.follower.answer(permission, permission.decline())

    # The keyboard

    def on_typed(self, line: str | None) -> None:
        if line is not None:
            self.screen.entered()
            self.answer(line)
            return
        self.keyboard = None
        while self.dialogues:
            self.answer("")

    def on_interrupt(self) -> None:
        if self._prompt is None:
            self.leave(EXIT_INTERRUPTED)
        if self._interrupted:
            self.screen.line("left before the agent had stopped", YELLOW)
            self.leave(EXIT_INTERRUPTED)
        self._interrupted = True
        self.screen.line("cancelling; press Ctrl-C again to leave at once", DIM)
        self.cancel_prompt(self._prompt)
        self.drop_closed_questions()


def _is_mark(line: bytes) -> bool:
    return b"_actp/" in line and dig(line, "method") in _MARKS  # most are never parsed


def _outcome_of_cancel(prompt: Call) -> str:
    if prompt.error:
        return "cancelled" if prompt.error.code == rpc.CANCELLED else f"failed: {prompt.error}"
    if prompt.result().get("stopReason") == "cancelled":
        return "cancelled"
    return "the turn ended before it could be cancelled"
