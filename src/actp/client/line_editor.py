"""The input line of `attach`: history, cursor keys and pasting, below output that streams.

prompt_toolkit owns the bottom of the terminal, on a thread of its own. Finished lines of output are
printed above it. The unfinished one is part of what it draws, so it cannot run into what is typed.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from prompt_toolkit.application import Application, run_in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    ConditionalContainer,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.controls import FormattedTextControl
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar

from actp.client.screen import Screen, styled
from actp.config.home import in_home
from actp.config.writing import write_private
from actp.errors import ActpError

PROMPT = "> "
MAX_HISTORY_BYTES = 1 << 20  # past this, the older half is dropped at the next start
_ENTRY_START = b"\n# "  # in prompt_toolkit's history file

Fragment = tuple[str, str]  # text, and its style


class LineEditor:
    """`on_line` gets each entered text, and the question that was on the screen then, or None.

    It and `on_leave` are called on the editor's thread. All methods are for one other thread.
    """

    def __init__(
        self, on_line: Callable[[str, object], None], on_leave: Callable[[], None]
    ) -> None:
        self._on_line = on_line
        self._on_leave = on_leave
        self._label = PROMPT
        self._question: object = None
        self._draft = Document()  # put aside while a question is asked
        self._unfinished: list[Fragment] = []
        self._buffer = Buffer(history=_open_history(), multiline=True)
        self._output = create_output()
        if isinstance(self._output, Vt100_Output):
            self._output.enable_cpr = False  # late replies would end up in the user's shell
        # Each erasing would turn it off for a moment, and a paste just then would be many prompts.
        self._end_bracketed_paste = self._output.disable_bracketed_paste
        self._output.disable_bracketed_paste = lambda: None  # type: ignore[method-assign]
        self._app: Application[None] = Application(
            self._layout(), key_bindings=self._keys(), output=self._output, erase_when_done=True
        )
        self._loop = asyncio.new_event_loop()
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="actp-editor")

    def start(self) -> None:
        self._thread.start()
        self._started.wait()

    def show(self, output: list[Fragment], label: str, question: object) -> None:
        """Print `output`, and put `label` before the input."""
        self._loop.call_soon_threadsafe(self._show, output, label, question)

    def stop(self) -> str:
        """Gives the terminal back, after all output. Returns a prompt that was not entered."""
        self._loop.call_soon_threadsafe(self._exit)
        self._thread.join()
        self._loop.close()
        draft = self._buffer.text if self._question is None else self._draft.text
        self._remember(draft)
        return draft

    # On the editor's thread

    def _run(self) -> None:
        running = self._app.run_async(
            self._started.set, set_exception_handler=False, handle_sigint=False
        )
        try:
            with suppress(EOFError, OSError):  # the terminal has gone
                self._loop.run_until_complete(running)
            with suppress(OSError):
                self._end_bracketed_paste()
                self._output.flush()
        finally:
            self._started.set()
            self._on_leave()

    def _exit(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    def _show(self, output: list[Fragment], label: str, question: object) -> None:
        if finished := self._take_finished(output):
            self._app.renderer.erase()
            self._output.write_raw(finished)
            self._output.flush()
        if question is not self._question:
            if self._question is None:
                self._draft = self._buffer.document
            self._buffer.reset(self._draft if question is None else Document())
            self._question = question
        self._label = label
        self._app.invalidate()

    def _take_finished(self, output: list[Fragment]) -> str:
        finished: list[Fragment] = []
        for text, style in output:
            lines, newline, rest = text.rpartition("\n")
            if newline:
                finished += [*self._unfinished, (lines, style), (newline, "")]
                self._unfinished = []
            if rest:
                self._unfinished.append((rest, style))
        size = self._output.get_size()
        if sum(len(text) for text, _ in self._unfinished) > size.columns * size.rows // 3:
            finished += self._break_long_line()
        return _as_ansi(finished)

    def _break_long_line(self) -> list[Fragment]:
        """It would outgrow the screen. It is broken at its last space, if that is near its end."""
        *earlier, (text, style) = self._unfinished
        head, space, word = text.rpartition(" ")
        if space and len(word) < self._output.get_size().columns:
            self._unfinished = [(word, style)] if word else []
            return [*earlier, (head, style), ("\n", "")]
        self._unfinished = []
        return [*earlier, (text, style), ("\n", "")]

    def _layout(self) -> Layout:
        search = SearchToolbar()
        unfinished = FormattedTextControl(lambda: ANSI(_as_ansi(self._unfinished).expandtabs()))
        typed = BufferControl(
            self._buffer,
            input_processors=[BeforeInput(lambda: [("bold", self._label)])],
            search_buffer_control=search.control,
            preview_search=True,
        )
        output_window = Window(unfinished, wrap_lines=True, dont_extend_height=True)
        input_window = Window(typed, wrap_lines=True, dont_extend_height=True)
        has_output = Condition(lambda: bool(self._unfinished))
        rows: list[AnyContainer] = [
            ConditionalContainer(output_window, has_output),
            input_window,
            search,
        ]
        return Layout(HSplit(rows), input_window)

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        typing = has_focus(self._buffer)
        is_empty = Condition(lambda: not self._buffer.text)
        keys.add("enter", filter=typing)(lambda _: self._enter())
        keys.add("escape", "enter", filter=typing)(lambda _: self._buffer.insert_text("\n"))
        keys.add("c-c", filter=typing & ~is_empty)(lambda _: self._buffer.reset())
        keys.add("c-c", filter=typing & is_empty)(lambda _: self._on_leave())
        keys.add("c-d", filter=typing & is_empty)(lambda _: self._on_leave())
        keys.add("c-z")(lambda _: self._suspend())
        return keys

    def _enter(self) -> None:
        text = self._buffer.text
        if self._question is None:  # an answer may be a secret
            self._remember(text)
        self._buffer.reset()
        self._on_line(text, self._question)

    def _remember(self, text: str) -> None:
        history = self._buffer.history
        if text.strip() and not text.startswith(" ") and history.get_strings()[-1:] != [text]:
            with suppress(OSError, UnicodeError):  # a full disk must not lose the prompt
                history.append_string(text)

    def _suspend(self) -> None:
        self._end_bracketed_paste()
        run_in_terminal(_stop_process_group)


def _stop_process_group() -> None:
    """Returns after `fg`. A plain kill can return before the stop, on any but the main thread."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        os.kill(0, signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])  # which delivers it


def _as_ansi(fragments: list[Fragment]) -> str:
    return "".join(styled(text, style) for text, style in fragments)


def _open_history() -> History:
    path = in_home("history")
    try:
        if not os.path.exists(path):
            write_private(path, b"")
        elif os.path.getsize(path) > MAX_HISTORY_BYTES:
            with open(path, "rb") as file:
                file.seek(-MAX_HISTORY_BYTES // 2, os.SEEK_END)
                _, start, entries = file.read().partition(_ENTRY_START)
            write_private(path, start + entries)
    except (ActpError, OSError):
        return InMemoryHistory()
    return FileHistory(path) if os.access(path, os.R_OK) else InMemoryHistory()


class EditorScreen(Screen):
    """Between `start` and `stop`, its output goes above a line editor."""

    def __init__(self, editor: LineEditor) -> None:
        super().__init__()
        self.question: object = None  # the one that is being asked
        self._editor = editor
        self._is_editing = False
        self._question_label = ""
        self._output: list[Fragment] = []
        self._shown_input: tuple[str, object] = (PROMPT, None)

    @property
    def label(self) -> str:
        return PROMPT if self.question is None else self._question_label

    def start(self) -> None:
        self.end_line()
        self.flush()
        self._editor.start()
        self._is_editing = True

    def stop(self) -> str:
        """Returns a prompt that was typed and not entered."""
        self.end_line()
        self.flush()
        self._is_editing = False
        return self._editor.stop()

    def ask(self, text: str) -> None:
        self.end_line()
        self._question_label = text

    def flush(self) -> None:
        if not self._is_editing:
            super().flush()
        elif self._output or self._shown_input != (self.label, self.question):
            self._editor.show(self._output, self.label, self.question)
            self._output = []
            self._shown_input = (self.label, self.question)

    def _emit(self, stream: TextIO, text: str, style: str) -> None:
        if self._is_editing:
            self._output.append((text, style))
        else:
            super()._emit(stream, text, style)
