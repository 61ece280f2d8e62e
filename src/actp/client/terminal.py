"""What `-p` and `attach` share: a session on a screen, with a keyboard and signals."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from actp.acp.questions import Question
from actp.client.follower import BlockingFollower
from actp.client.link import LinkOptions
from actp.client.questions import Dialogue
from actp.client.screen import DIM, YELLOW, Screen
from actp.client.target import Target
from actp.errors import ActpError
from actp.system.keyboard import discard_typed
from actp.wire.lines import READ_BYTES, LineSplitter, split

SIGNAL_EXIT_BASE = 128  # as shells report a command that a signal ended
EXIT_INTERRUPTED = SIGNAL_EXIT_BASE + signal.SIGINT


class _Leave(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class _OpenDialogue(NamedTuple):
    question: Question
    dialogue: Dialogue


class TerminalFollower(BlockingFollower):
    """`keyboard` is the descriptor of the terminal that a person types into, if there is one."""

    def __init__(
        self,
        target: Target,
        agent: str,
        options: LinkOptions,
        screen: Screen,
        keyboard: int | None,
    ) -> None:
        super().__init__(target, agent, options)
        self.screen = screen
        self.keyboard = keyboard
        self.dialogues: list[_OpenDialogue] = []  # oldest first; only the first is on the screen
        self._reading = False

    def run(self, main: Callable[[], int]) -> int:
        """Connect, run `main` and say bye. Returns the exit status, or raises ActpError."""
        self.connect()
        self._catch_signals()
        try:
            try:
                return main()
            except _Leave as leave:
                return leave.status
            finally:
                self.screen.end_line()
                self.screen.flush()
        except OSError as error:
            # Python flushes stdout once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):  # as in `| head`
                return 1
            raise ActpError(f"cannot write the output: {error.strerror}") from None
        finally:
            self.close()

    def leave(self, status: int) -> NoReturn:
        """End `run` with this exit status."""
        raise _Leave(status)

    def _catch_signals(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self.post(self.on_interrupt))
        for name in ("SIGTERM", "SIGHUP"):
            if number := getattr(signal, name, None):
                signal.signal(number, lambda got, _: self.post(self.leave, SIGNAL_EXIT_BASE + got))

    def before_waiting(self) -> None:
        self.screen.flush()

    def on_status(self, text: str) -> None:
        self.screen.line(f"actp: {text}", YELLOW)

    def on_interrupt(self) -> None:
        """Ctrl-C was pressed."""

    def on_typed(self, line: str | None) -> None:
        """A line of input, or None at its end."""

    # Questions

    def ask(self, question: Question, dialogue: Dialogue) -> None:
        self.dialogues.append(_OpenDialogue(question, dialogue))
        if len(self.dialogues) == 1:
            self._show_next_question()

    def answer(self, typed: str) -> None:
        """Give a typed line to the question on the screen."""
        if self.dialogues and self._advance(typed):
            self._show_next_question()

    def drop_closed_questions(self) -> None:
        """Take the questions that are no longer open off the screen and out of the queue."""
        shown = self.dialogues[:1]
        still_open = self.follower.questions
        self.dialogues = [each for each in self.dialogues if each.question in still_open]
        if self.dialogues[:1] != shown:
            self._show_next_question()

    def on_withdrawn(self, question: Question) -> None:
        if self.dialogues and self.dialogues[0].question is question:
            self._discard_typed()
            self.screen.line("(answered elsewhere, or withdrawn)", DIM)
        self.drop_closed_questions()

    def _show_next_question(self) -> None:
        while self.dialogues:
            self._discard_typed()
            if not self._advance(None):
                return

    def _advance(self, typed: str | None) -> bool:
        """Start the first dialogue, or send it a line. Returns True if that finished it."""
        question, dialogue = self.dialogues[0]
        try:
            self.screen.ask(next(dialogue) if typed is None else dialogue.send(typed))
        except StopIteration as finished:
            del self.dialogues[0]
            self.follower.answer(question, finished.value)
            return True
        return False

    def _discard_typed(self) -> None:
        if self.keyboard is not None:
            discard_typed(self.keyboard)

    # Input

    def read_input(self, descriptor: int) -> None:
        """From now on, call `on_typed` for each line read from `descriptor`."""
        if not self._reading:
            self._reading = True
            threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()

    def _read(self, descriptor: int) -> None:
        splitter = LineSplitter(sys.maxsize)  # the bridge refuses what is too long
        # Not sys.stdin: a thread that is blocked in it holds a lock that Python needs to exit.
        with suppress(OSError):  # the terminal has gone, which is an end of input too
            while chunk := os.read(descriptor, READ_BYTES):
                self._post_lines(splitter.feed(chunk))
        self._post_lines(splitter.finish())
        self._reading = False
        self.post(self.on_typed, None)

    def _post_lines(self, data: bytes) -> None:
        for line in split(data):
            self.post(self.on_typed, line.decode("utf-8-sig", "replace").strip())
