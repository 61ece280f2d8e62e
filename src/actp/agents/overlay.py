"""Files that stand in for an agent's own settings, in a folder apart from them."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from actp.agents import homes
from actp.config.home import in_home
from actp.config.schema import Agent
from actp.config.writing import make_private_folder
from actp.system import bubblewrap
from actp.system.links import Untrusted, exactly, read_exactly, resolve


class Overlay:
    """For an agent with no sandbox. A path to its settings is absolute, or under its home.

    Methods return paths as the agent sees them, and raise OSError.
    """

    def __init__(self, agent: Agent, env: dict[str, str]) -> None:
        self._home = env.get("HOME") or homes.real_home()  # as the agent sees it
        self._root = in_home("agents", "offered")  # where we write
        self._root_for_agent = self._root
        self._folder = agent.id  # under the root

    def read(self, path: str) -> bytes:
        """One of the agent's own files. It is empty if it is missing."""
        with suppress(FileNotFoundError):
            return Path(self._home, path).read_bytes()
        return b""

    def write(self, name: str, content: bytes, executable: bool = False) -> str:
        """Puts a file in the overlay."""
        make_private_folder(self._root)
        mode = 0o700 if executable else 0o600
        homes.put_file(self._root, os.path.join(self._folder, name), content, mode)
        return os.path.join(self._root_for_agent, self._folder, name)

    def mirror(self, source: str, name: str, history: str, left_out: Collection[str]) -> str:
        """Makes a folder of links to the entries of `source`, but for those `left_out`.

        The folder `history` is first created in `source`, so that every run shares its sessions.
        """
        make_private_folder(self._root)
        for entry in set(self._entries(source, history)).difference(left_out):
            link = os.path.join(self._folder, name, entry)
            with suppress(IsADirectoryError):  # the agent has made its own
                homes.put_link(self._root, link, os.path.join(self._home, source, entry))
        return os.path.join(self._root_for_agent, self._folder, name)

    def _entries(self, source: str, history: str) -> list[str]:
        folder = os.path.join(self._home, source)
        os.makedirs(os.path.join(folder, history), exist_ok=True)
        return os.listdir(folder)


class SandboxOverlay(Overlay):
    """For a sandboxed agent. It lies in the agent's home, where no link can be trusted."""

    def __init__(self, agent: Agent, home: str, untrusted: Untrusted) -> None:
        self._home = bubblewrap.HOME
        self._root = home
        self._root_for_agent = bubblewrap.HOME
        self._folder = ".actp-offered"
        self._shown = agent.sandbox_read
        self._untrusted = untrusted

    def read(self, path: str) -> bytes:
        owners = os.path.join(homes.real_home(), path)
        if owners in self._shown and os.path.exists(owners):
            return read_exactly(resolve(owners, self._untrusted)) or b""
        return read_exactly(self._on_host(path)) or b""

    def _entries(self, source: str, history: str) -> list[str]:
        folder = self._on_host(source)
        homes.make_folder(self._root, os.path.relpath(os.path.join(folder, history), self._root))
        with exactly(folder) as found:
            return os.listdir(found)

    def _on_host(self, path: str) -> str:
        under_home = os.path.relpath(os.path.join(self._home, path), self._home)
        if under_home.startswith(os.pardir):
            raise OSError(f"{path} is outside the sandbox's home")
        return os.path.normpath(os.path.join(self._root, under_home))
