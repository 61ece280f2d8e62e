"""Unmodified Zed on the clients' machine, with a project folder that the server does not have.

    with Zed(server, pictures) as zed:
        zed.set_up("claude", "--cwd", "actp://project", via=proxy)
        zed.start()
        zed.new_thread()
        zed.say("do:shell ls")
        zed.allow()
        zed.screen.see("tool result")

`screen` reads the picture, so it shows what a person sees. `thread()` is exact, but it also holds
what is folded away or scrolled out of sight.
"""

import json
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock

from .programs import TOOLS, missing
from .screen import Screen
from .waiting import PATIENCE_SECONDS, wait_until

PROGRAM = TOOLS / "conda/zed/lib/zed/zed-editor"
REMOTE = "workstation"
# Drawing in software takes a whole processor, so tests take turns.
ONE_AT_A_TIME = filelock.FileLock(Path(tempfile.gettempdir(), "actp-zed.lock"))
CLOSED_PORT = "http://127.0.0.1:1"  # in place of the internet
SETTINGS = {
    "telemetry": {"diagnostics": False, "metrics": False},
    "auto_update": False,
    "auto_install_extensions": {"html": False},
    "enable_language_server": False,
    "server_url": CLOSED_PORT,
    "proxy": CLOSED_PORT,
    "session": {"trust_all_worktrees": True},
    "cursor_blink": False,
    "theme": "One Light",
    "agent": {"default_width": 640},
}
NEW_THREAD = "shift+F1"
PRESSES = 4
PRESS_SECONDS = 10
AS_MARKDOWN = "shift+F2"
HISTORY = "shift+F3"
ALLOW = "shift+F4"
QUESTION = "Awaiting Confirmation"
EMPTY_PROMPT = "to include context"


class Zed:
    """`pictures` is a folder for screenshots and Zed's log. `settings` adds to Zed's own."""

    def __init__(self, server, pictures, settings=None):
        if not PROGRAM.exists():
            missing("Zed is not installed: run `make editors`")
        self.project = server.folder("laptop/app")
        self.process = None
        self._server = server
        self._config = server.folder("laptop/.config/zed")
        self._log = Path(pictures) / "zed.log"
        written = json.dumps(SETTINGS | (settings or {}), indent=2)
        (self._config / "settings.json").write_text(f"// Zed settings\n{written}\n")
        runtime = server.folder("laptop/run")
        runtime.chmod(0o700)
        env = server.client_env | {
            "XDG_RUNTIME_DIR": str(runtime),
            "SHELL": "/bin/sh",
            "NO_PROXY": "127.0.0.1",
            "ZED_ALLOW_EMULATED_GPU": "1",
            "ZED_ALLOW_ROOT": "true",
        }
        self.screen = Screen(env, Path(pictures))

    def __enter__(self):
        ONE_AT_A_TIME.acquire()
        return self

    def __exit__(self, *_):
        try:
            self.kill()
            self.screen.close()
        finally:
            ONE_AT_A_TIME.release()

    def set_up(self, agent, *flags, via=None):
        """Save the server as a remote, and add the agent as a user would. `via` is a Proxy."""
        server = self._server
        add = ["remote", "add", REMOTE, (via or server).url, "--token-stdin"]
        server.client_actp(*add, input=server.token, check=True)
        name = f"{agent}@{REMOTE}"
        server.client_actp("setup", "zed", name, "--write", *flags, check=True)
        actions = {
            NEW_THREAD: ["agent::NewExternalAgentThread", {"agent": {"custom": {"name": name}}}],
            AS_MARKDOWN: "agent::OpenActiveThreadAsMarkdown",
            HISTORY: "agent::OpenHistory",
            ALLOW: "agent::AllowOnce",
        }
        bindings = {key.lower().replace("+", "-"): action for key, action in actions.items()}
        (self._config / "keymap.json").write_text(json.dumps([{"bindings": bindings}]))

    def start(self, *files, wrapper=()):
        command = [*wrapper, PROGRAM, self.project, *files]
        with open(self._log, "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, env=self.screen.env, **streams)
        wait_until(lambda: self.project.name in self.screen.window_title(), "Zed's window")
        self.screen.see("Sign In")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait(PATIENCE_SECONDS)

    def log(self):
        """It has the bridges' stderr too."""
        return self._log.read_text(errors="replace")

    def ask_for_thread(self):
        """Zed ignores the key until its agent panel has loaded."""
        for _ in range(PRESSES):
            self.screen.press(NEW_THREAD)
            with suppress(AssertionError):
                return wait_until(self._shows_panel, timeout=PRESS_SECONDS)
        raise AssertionError("Zed's agent panel did not open")

    def _shows_panel(self):
        return self.screen.find("New Thread") or self.screen.find(REMOTE)

    def new_thread(self):
        """Returns once the server has its session, and Zed can take a prompt."""
        known = self._sessions()
        self.ask_for_thread()
        wait_until(lambda: self._sessions() - known, "the thread's session")
        self.screen.see(EMPTY_PROMPT)

    def _sessions(self):
        return {session["id"] for session in self._server.status()["sessions"]}

    def reopen(self, title):
        """Opens a thread from the history of the agent that is in use."""
        self.screen.press(HISTORY)
        self.screen.see("History")
        self.screen.click(title)
        self.screen.see(EMPTY_PROMPT)

    def say(self, prompt):
        """Pasted, since a typed `@` or `/` opens a menu."""
        self.screen.click(EMPTY_PROMPT)
        self.screen.copy(prompt)
        self.screen.press("ctrl+v")
        wait_until(lambda: not self.screen.find(EMPTY_PROMPT), "the prompt to be pasted")
        self.screen.press("Return")

    def allow(self):
        """Answers the open question with the option that allows it once."""
        self.screen.see(QUESTION)
        self.screen.press(ALLOW)

    def thread(self):
        """The whole thread, as Zed exports it in Markdown."""
        self.screen.copy("nothing yet")
        self.screen.press(AS_MARKDOWN)

        def copied():
            self.screen.press("ctrl+a", "ctrl+c")
            text = self.screen.clipboard()
            # If the tab opens between the two keys, only the cursor's line is copied.
            return text.startswith("## ") and text.count("\n") > 1

        wait_until(copied, "the thread's text")
        return self.screen.clipboard()
