"""A user's folder and a server's copy of it, joined by a socket pair."""

import os
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from actp.checkout.copy import Copy
from actp.checkout.local import Checkout
from actp.errors import StreamReset

LINES = "".join(f"line {number}\n" for number in range(20))
GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_AUTHOR_NAME": "Ann",
    "GIT_AUTHOR_EMAIL": "ann@example.org",
    "GIT_COMMITTER_NAME": "Ann",
    "GIT_COMMITTER_EMAIL": "ann@example.org",
}


def git(folder, *args, check=True):
    env = os.environ | GIT_ENVIRONMENT
    done = subprocess.run(["git", *map(str, args)], cwd=folder, env=env, capture_output=True)
    assert not check or done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace").rstrip("\n")


def write(folder, files):
    """None deletes a file."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def edit(folder, name, old, new):
    path = folder / name
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))


def commit(folder, files, message="A change"):
    write(folder, files)
    git(folder, "add", "--force", "--", *files)
    git(folder, "commit", "-qm", message)
    return git(folder, "rev-parse", "HEAD")


def contents(folder):
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (folder / parent / name for name in names if name != ".git"):
            data = f"-> {os.readlink(path)}" if path.is_symlink() else path.read_bytes()
            text = data if isinstance(data, str) else data.decode(errors="replace")
            found[path.relative_to(folder).as_posix()] = text
    return found


class SocketStream:
    """Counts its bytes and round trips, and breaks once `budget` bytes have passed."""

    def __init__(self, connection, budget=None):
        self.connection = connection
        self.budget = budget
        self.sent = 0
        self.received = 0
        self.round_trips = 0
        self._wrote = False

    def _allowed(self, size):
        if self.budget is None:
            return size
        if self.sent + self.received >= self.budget:
            raise StreamReset("closed", "cut")
        return min(size, self.budget - self.sent - self.received)

    def read(self, most):
        self.round_trips += self._wrote
        self._wrote = False
        data = self.connection.recv(self._allowed(most))
        self.received += len(data)
        return data

    def write(self, data):
        self._wrote = True
        while data:
            size = self._allowed(len(data))
            self.connection.sendall(data[:size])
            self.sent += size
            data = data[size:]


@contextmanager
def connected(serve, budget=None):
    near, far = socket.socketpair()

    def run():
        with far, suppress(StreamReset, ConnectionError):
            serve(SocketStream(far))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        with near:
            yield SocketStream(near, budget)
    finally:
        thread.join()


class Pair:
    def __init__(self, root, limits=None, folder=None):
        self.root = root
        self.here = folder or root / "project"
        self.here.mkdir(parents=True, exist_ok=True)
        self.checkout = Checkout(self.here, root / "store", limits)
        self.copy = Copy(root / "copy", limits)
        self.there = self.copy.folder

    def init(self, files):
        git(self.here, "init", "-qb", "main")
        commit(self.here, files, "The start")
        return self

    def call(self, method, budget=None, server=None, **options):
        with connected((server or self.copy).serve, budget) as self.stream:
            return getattr(self.checkout, method)(self.stream, **options)

    def sync(self, **options):
        return self.call("sync", **options)

    def push(self, **options):
        return self.sync(receive=False, **options)

    def pull(self, **options):
        return self.sync(send=False, **options)
