"""A machine with an empty home, on which a person starts the dashboard or the tray."""

import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from actp.config.catalog import PRESETS

from .programs import ACTP
from .server import Server
from .waiting import wait_until

# If the developer has one of these, actp would start it, and it would go to the internet.
_ONLINE = {"cloudflared", *(name for p in PRESETS.values() for name in (p.command, p.cli))}


def harmless_path(scratch, path="/usr/bin:/bin"):
    """A PATH with the programs of `path`, but for real agents and cloudflared."""
    folders = []
    for folder in map(Path, path.split(":")):
        if folder.is_dir() and _ONLINE.intersection(os.listdir(folder)):
            programs, folder = list(folder.iterdir()), Path(tempfile.mkdtemp(dir=scratch))
            for program in programs:
                if program.name not in _ONLINE:
                    (folder / program.name).symlink_to(program)
        folders.append(str(folder))
    return ":".join(folders)


class Desktop(Server):
    """A Server that is neither set up nor started. `opened()` lists what its browser was given."""

    def __init__(self, env=None):
        super().__init__(env)
        for name in ("actp.yaml", "tokens.yaml"):
            (self.home / name).unlink()
        self.home.rmdir()
        self.user_home = self.home.parent
        self.env["PATH"] = harmless_path(self.root)
        # The login shell reads no profile, which would put the system's folders back on the PATH.
        scripts = {
            "BROWSER": f'echo "$1" >> {self.root}/opened',
            "SHELL": 'shift; exec /bin/sh "$@"',
        }
        for name, script in scripts.items():
            (path := self.root / name.lower()).write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
            self.env[name] = str(path)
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
