"""`actp attach`: follow a session in a terminal, answer its questions and send it prompts."""

import os
import socket
import sys
from collections import deque
from functools import partial

from msgspec.structs import replace

from actp.acp.client import Call
from actp.acp.conversation import Change
from actp.acp.parts import text_block
from actp.acp.questions import Permission, Question
from actp.client import folders, questions, sessions
from actp.client.link import LinkOptions
from actp.client.screen import BOLD, DIM, RED, YELLOW, Screen
from actp.client.session_options import SessionOptions
from actp.client.target import Target
from actp.client.terminal import EXIT_INTERRUPTED, TerminalFollower
from actp.client.text import one_line
from actp.errors import ActpError

CANCEL = "/cancel"
_STDIN = 0
_STDOUT = 1
_TOO_LATE = "That question is closed, so this was not sent."
_UNSHOWN_CHANGES = ("title", "commands", "usage")


def run_attach(
    target: Target,
    agent: str,
    prefix: str | None,
    options: LinkOptions,
    setup: SessionOptions,
    *,
    new: bool,
) -> int:
    """Returns the exit status. Raises ActpError, also if a piped prompt did not succeed."""
    listed = [] if new else _candidates(target, agent, prefix, options.cwd)
    if listed and (prefix is not None or not options.cwd):
        options = options.for_session(listed[0])
    folder = options.cwd or ("" if listed else sessions.default_folder(target, agent))
    name = options.name or f"{socket.gethostname()} (actp attach)"
    kind = _EditingAttach if _can_edit_lines() else _Attach
    client = kind(target, agent, replace(options, name=name, cwd=None), setup)
    return client.run(lambda: client.main(listed, prefix, folder))


def _can_edit_lines() -> bool:
    moves_cursor = sys.platform == "win32" or os.environ.get("TERM", "") not in ("", "dumb")
    return moves_cursor and os.isatty(_STDIN) and os.isatty(_STDOUT)


def _candidates(
    target: Target, agent: str, prefix: str | None, cwd: str | None
) -> list[sessions.Session]:
    if prefix is not None:
        known = sessions.find(target, agent, prefix)
    elif cwd:  # which of them are in that folder is known only once the server has resolved it
        return sessions.list_sessions(target, agent)
    else:
        known = sessions.most_urgent(target, agent)
    return [known] if known else []


class _Attach(TerminalFollower):
    """Reads plain lines: from a pipe, or from a terminal that cannot move its cursor."""

    def __init__(
        self, target: Target, agent: str, options: LinkOptions, setup: SessionOptions
    ) -> None:
        self._piped = not os.isatty(_STDIN)
        super().__init__(target, agent, options, Screen(), None if self._piped else _STDIN)
        self._setup = setup
        self._files_sent = False
        self._prompt: Call | None = None  # sent, and not finished
        self._prompt_text = ""
        self._queued: deque[str] = deque()  # these wait for it
        self._failures = 0
        self._at_input_line = False
        self._just_withdrawn = False
        self._answer_unfinished = False
        self._input_ended = False

    def main(self, listed: list[sessions.Session], prefix: str | None, folder: str) -> int:
        joined = self._open_session(listed, prefix, folder)
        self._setup.apply(self, is_new=not joined)
        session_id = one_line(self.follower.session_id)
        self.screen.line(
            f"{'Attached to' if joined else 'New'} session {session_id}. "
            f"Type a prompt, or {CANCEL} to stop the turn. Ctrl-C leaves it running.",
            DIM,
        )
        if self._setup.files:
            self.screen.line("The files will go with your first prompt.", DIM)
        self._converse()
        return 0

    def _converse(self) -> None:
        self.read_input(_STDIN)
        # Piped prompts are seen through to their end, unless they need an answer.
        while not self._input_ended or (self._prompt and not self.dialogues):
            self._offer_input_line()
            self.step()
        self._check_piped_input()

    def _open_session(
        self, listed: list[sessions.Session], prefix: str | None, folder: str
    ) -> bool:
        """Returns True if it joined a session. An empty `folder` stands for any."""
        to_resolve = [folder] if folder and listed else []
        self.initialize("actp-attach", forms=True, folders=to_resolve)
        if to_resolve:
            agent = self.follower.client.agent
            if prefix is not None:
                folders.require_folder(folder, listed[0], agent)
            listed = folders.sessions_in(folder, listed, agent)
        if known := min(listed, key=sessions.urgency, default=None):
            self.open(known["id"], known["cwd"])
            return True
        self.open(prefix, folder)
        return prefix is not None

    def _offer_input_line(self) -> None:
        busy = self.follower.conversation.running or self._prompt or self.dialogues
        if not (busy or self._piped or self._at_input_line):
            self.screen.ask("> ")
            self._at_input_line = True

    def _check_piped_input(self) -> None:
        if self.dialogues and (self._prompt or self._answer_unfinished):
            self._report_pending_prompts()
            raise ActpError(
                "the agent asks a question that the input did not answer. "
                "Run `actp attach` in a terminal to answer it."
            )
        if self._failures:
            raise ActpError(f"{self._failures} of the piped prompts did not end normally.")

    # From the session

    def on_change(self, change: Change) -> None:
        typed_here = change.kind == "prompt" and not self._piped and self.follower.owns(change)
        if typed_here or change.kind in _UNSHOWN_CHANGES:
            return
        if self._at_input_line:
            self.screen.take_back_line()
            self._at_input_line = False
        self.screen.show(change)

    def on_question(self, question: Question) -> None:
        self._at_input_line = False
        if isinstance(question, Permission):
            self.ask(question, questions.ask_permission(self.screen, question, enter_cancels=False))
        else:
            self.ask(question, questions.ask_form(self.screen, question))

    def on_withdrawn(self, question: Question) -> None:
        self._just_withdrawn |= bool(self.dialogues) and self.dialogues[0].question is question
        super().on_withdrawn(question)

    # From the person

    def on_typed(self, line: str | None) -> None:
        if line is None:
            self._input_ended = True
            if not self._piped:
                self.on_interrupt()
            return
        if not self._piped:
            self.screen.entered()
        too_late = self._just_withdrawn
        self._just_withdrawn = False
        self._at_input_line = False
        if line == CANCEL:
            self._cancel()
        elif self.dialogues:
            shown = self.dialogues[0]
            self.answer(line)
            self._answer_unfinished = shown in self.dialogues
        elif too_late and line.isdigit():
            self.screen.line(_TOO_LATE, DIM)
        elif line:
            self._submit(line)

    def on_interrupt(self) -> None:
        self._report_pending_prompts()
        if self.follower.conversation.running:
            self.screen.line("Left while the turn was running.", DIM)
        self.leave(EXIT_INTERRUPTED if self._piped and self._prompt else 0)

    def _cancel(self) -> None:
        if self._prompt and not self.follower.owns():
            self.follower.cancel_prompt(self._prompt)
        self._drop_queued_prompts()
        self.follower.cancel()
        self.drop_closed_questions()

    def _report_pending_prompts(self) -> None:
        """Say what becomes of the prompts that have not begun, now that we leave."""
        if self._prompt and self.follower.conversation.running and not self.follower.owns():
            self.screen.line(f"queued on the server: {one_line(self._prompt_text)}", YELLOW)
        self._drop_queued_prompts()

    def _drop_queued_prompts(self) -> None:
        while self._queued:
            self._failures += 1
            self.screen.line(f"not sent: {one_line(self._queued.popleft())}", YELLOW)

    # Prompts

    def _submit(self, text: str) -> None:
        if self._prompt or self.follower.conversation.running:
            self.screen.line("(will be sent when this turn ends)", DIM)
        self._queued.append(text)
        if self._prompt is None:
            self._send_next()

    def _send_next(self) -> None:
        self._prompt_text = self._queued.popleft()
        if self._files_sent:
            blocks = [text_block(self._prompt_text)]
        else:
            blocks = self._setup.blocks(self._prompt_text, self.follower.client.agent)
            self._files_sent = True
        self._prompt = self.prompt(blocks)
        self._prompt.on_done = self._prompt_done

    def _prompt_done(self, prompt: Call) -> None:
        self._prompt = None
        try:
            self.follower.require_success(prompt)
        except ActpError as error:
            self._failures += 1
            turn = self.follower.turn_for(prompt.label)
            shown = turn is not None and (turn.error or turn.stop_reason)
            if not shown:
                self.screen.line(f"failed: {error}", RED)
        if self._queued:
            self._send_next()


class _EditingAttach(_Attach):
    """With a line editor. A line goes to what was on the screen when it was entered."""

    def __init__(
        self, target: Target, agent: str, options: LinkOptions, setup: SessionOptions
    ) -> None:
        from actp.client.line_editor import EditorScreen, LineEditor

        super().__init__(target, agent, options, setup)
        editor = LineEditor(
            partial(self.post, self._on_line), partial(self.post, self.on_interrupt)
        )
        self._editor_screen = EditorScreen(editor)
        self.screen = self._editor_screen
        self.keyboard = None  # the editor puts a draft aside for a question, so none is discarded

    def _converse(self) -> None:
        self._editor_screen.start()
        try:
            while True:
                self.step()
        finally:
            if draft := one_line(self._editor_screen.stop()):
                self.screen.line(f"not sent: {draft}", YELLOW)

    def before_waiting(self) -> None:
        self._editor_screen.question = self._asked
        super().before_waiting()

    @property
    def _asked(self) -> Question | None:
        return self.dialogues[0].question if self.dialogues else None

    def _on_line(self, text: str, question: Question | None) -> None:
        line = text.strip()
        if line == CANCEL:
            self._cancel()
        elif question is None:
            self._enter_prompt(text)
        elif question is self._asked:
            self.screen.line(self._editor_screen.label + line, BOLD)
            self.answer(line)
        else:
            self.screen.line(_TOO_LATE, DIM)

    def _enter_prompt(self, text: str) -> None:
        too_late = self._just_withdrawn and text.strip().isdigit()
        self._just_withdrawn = False
        if too_late:
            self.screen.line(_TOO_LATE, DIM)
        elif text.strip():
            text = text.rstrip() if "\n" in text else text.strip()  # a block keeps its indentation
            for line in text.split("\n"):
                self.screen.line(f"> {line}", BOLD)
            self._submit(text)
