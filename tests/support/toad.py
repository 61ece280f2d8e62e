"""Unmodified Toad on the clients' machine, in a terminal that tmux draws."""

import json
import os
import subprocess

from .programs import TOOLS, missing, need
from .waiting import PATIENCE_SECONDS, wait_until

PROGRAM = TOOLS / "conda/toad/bin/toad"


class Toad:
    """Runs what `actp setup toad ADDRESS FLAGS` prints, in a folder that the server lacks."""

    def __init__(self, server, address, *flags):
        if not PROGRAM.exists():
            missing("Toad is not installed: run `make editors`")
        self._tmux = [need("tmux"), "-S", str(server.root / "tmux")]
        path = os.pathsep.join([str(PROGRAM.parent), server.client_env["PATH"]])
        self._env = server.client_env | {
            "PATH": path,
            "SHELL": "/bin/sh",
            "ACTP_TOKEN": server.token,
            "HTTPS_PROXY": "http://127.0.0.1:1",  # it would look for a newer version
        }
        settings = {"statistics": {"allow_collect": False}}
        (server.folder("laptop/.config/toad") / "toad.json").write_text(json.dumps(settings))
        command = server.client_actp("setup", "toad", address, *flags, check=True).stdout
        size = ["-x", "200", "-y", "60"]
        self._run("new-session", "-d", *size, "-c", server.folder("laptop/app"), command)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen())  # pytest shows it when the test has failed
        self._run("kill-server")

    def _run(self, *args):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}
        return subprocess.run([*self._tmux, *map(str, args)], env=self._env, **options).stdout

    def screen(self):
        return self._run("capture-pane", "-p")

    def see(self, text):
        __tracebackhide__ = True
        wait_until(lambda: text in self.screen(), f"{text!r} in Toad")

    def press(self, key):
        self._run("send-keys", key)

    def say(self, prompt):
        self._run("send-keys", "-l", prompt)
        self.see(prompt)
        self.press("Enter")
