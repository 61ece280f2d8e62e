"""A person at a real terminal: a tmux server of its own, whose screen can be read."""

import os
import shlex
import subprocess

from .programs import need
from .waiting import PATIENCE_SECONDS, wait_until


class Tmux:
    """Runs `argv` in one pane, which stays after it has ended. `folder` takes the socket."""

    def __init__(self, argv, env, folder, columns=80, rows=24):
        socket = folder / f"tmux-{os.urandom(4).hex()}"  # an earlier server may still be exiting
        self._tmux = [need("tmux"), "-u", "-f", "/dev/null", "-S", str(socket)]
        self._env = env | {"SHELL": "/bin/sh", "LANG": "C.UTF-8"}
        command = f'{shlex.join(map(str, argv))}; echo "exit status $?"; exec cat'
        self._run("new-session", "-d", "-x", columns, "-y", rows, "-c", folder, command)

    def _run(self, *words, input=None):
        argv = [*self._tmux, *map(str, words)]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}
        return subprocess.run(argv, env=self._env, input=input, check=True, **options).stdout

    @property
    def lines(self):
        """The screen and what has scrolled off it."""
        shown = self._run("capture-pane", "-p", "-J", "-S", "-")
        return [line.rstrip() for line in shown.rstrip().splitlines()]

    def type(self, text):
        self._run("send-keys", "-l", "--", text)

    def press(self, *keys):
        self._run("send-keys", *keys)

    def enter(self, text):
        self.type(text)
        self.press("Enter")

    def paste(self, text):
        self._run("load-buffer", "-", input=text)
        self._run("paste-buffer", "-p")

    def see(self, text):
        self._wait(lambda: text in "\n".join(self.lines), text)

    def see_last(self, *lines):
        """Wait until the screen ends with these lines."""
        self._wait(lambda: tuple(self.lines[-len(lines) :]) == lines, lines)

    def _wait(self, condition, wanted):
        try:
            wait_until(condition)
        except AssertionError:
            screen = "\n".join(self.lines)
            raise AssertionError(f"{wanted!r} never appeared on:\n{screen}") from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run("kill-server")
