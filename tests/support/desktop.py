"""A machine with an empty home, on which a person starts the dashboard or the tray."""

import subprocess

import psutil

from .programs import ACTP
from .server import Server
from .waiting import wait_until


class Desktop(Server):
    """A Server that is neither set up nor started. `opened()` lists what its browser was given."""

    def __init__(self, env=None):
        super().__init__(env)
        for name in ("actp.yaml", "tokens.yaml"):
            (self.home / name).unlink()
        self.home.rmdir()
        self.user_home = self.home.parent
        browser = self.root / "browser"
        browser.write_text(f'#!/bin/sh\necho "$1" >> {self.root}/opened\n')
        browser.chmod(0o755)
        self.env["BROWSER"] = str(browser)
        self.apps = []

    def launch(self, *args, program=ACTP):
        with open(self.root / "server.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.apps.append(
                subprocess.Popen([*program, *args], env=self.env, cwd=self.root, **streams)
            )
        return self.apps[-1]

    def opened(self):
        return ((path := self.root / "opened").exists() and path.read_text().split()) or []

    def open(self, *args, **options):
        """Start a command, and give the link that it opens."""
        before = len(self.opened())
        self.launch(*args, **options)
        return wait_until(lambda: self.opened()[before:], "the browser to open")[0]

    def log(self):
        path = self.home / "logs/actp.log"
        return super().log() + (path.read_text() if path.exists() else "")

    def _stop_everything(self):
        for app in self.apps:
            app.kill()
            app.wait()
        if (pid := self.info().get("pid")) and not self.running() and psutil.pid_exists(pid):
            self.admin("POST", "/stop")
        super()._stop_everything()
