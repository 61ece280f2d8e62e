"""The copies that this server keeps: finds, makes, measures and removes them."""

import os
import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from actp.checkout.copy import Copy
from actp.checkout.disk import Blocked, Disk, is_safe
from actp.checkout.records import Limits, ListedCopy
from actp.checkout.repository import is_repository
from actp.checkout.workspace import Workspace
from actp.config import copies as layout
from actp.config.tokens import Token
from actp.config.writing import make_private_folder, write_private
from actp.core.records import Session
from actp.errors import ActpError
from actp.server.hub import Hub
from actp.server.sessions import Sessions
from actp.system.background import off_loop
from actp.system.links import inside

MAX_COPIES = 500  # of one user
ORIGIN_CHARACTERS = 300
_ABOUT = "about.json"
_WORKSPACE_STORES = ".workspaces"


class About(msgspec.Struct):
    """A `here` copy follows a client's folder. A `fork` goes its own way until it is taken."""

    kind: Literal["here", "fork"] = "here"
    origin: str = ""


class Copies:
    """A copy is known by its folder's real path. Methods raise ActpError."""

    def __init__(self, hub: Hub, sessions: Sessions) -> None:
        self._hub = hub
        self._sessions = sessions

    # Paths

    def area(self, token: Token) -> str:
        """The folder of the token's copies."""
        rules = self._hub.rules
        grants = (rules.find_grant(token.name, agent.id) for agent in rules.server.agents)
        if not any(grant and grant.may_copy for grant in grants):
            raise ActpError(
                f"token {token.name} may not keep copies of folders on {rules.host}. "
                "To allow that, give it `copies: true` there."
            )
        return layout.area(rules.copies, token.user, sandboxed=token.sandboxed)

    def folder(self, token: Token, name: str) -> str:
        """Where the token's copy of that name is, or would be."""
        if not layout.is_name(name):
            raise ActpError("that is not the name of a copy; `actp copies` lists them")
        return os.path.join(self.area(token), name)

    def workspace_behind(self, token: Token, folder: str) -> str:
        """The token's narrowest workspace that holds the folder, or that it is a copy of, or ""."""
        originals = self._hub.rules.originals_of(token).values()
        if copy := self.holding(folder):
            found = [p for p in originals if layout.digest(p) == layout.workspace_digest(copy)]
        else:
            found = [path for path in originals if inside(folder, path)]
        return max(found, key=len, default="")

    def holding(self, path: str) -> str:
        """The copy that a real path lies in, or ""."""
        return layout.holding(self._hub.rules.copies, path)

    # These block

    def open(self, folder: str, limits: Limits | None = None) -> Copy:
        return Copy(Path(layout.store_of(folder)), limits, Path(folder))

    def checkout_at(self, token: str, cwd: str) -> Workspace | None:
        """The copy or the Git checkout that holds `cwd`, as far as the token's workspaces reach."""
        if folder := self.holding(cwd):
            return self.open(folder) if os.path.isdir(folder) else None
        rules = self._hub.rules
        holder = rules.tokens.get(token)
        granted = rules.originals_of(holder).values() if holder else ()
        folder = _checkout_root(cwd, [each for each in granted if inside(cwd, each)])
        return self.workspace(folder) if folder else None

    def workspace(self, folder: str) -> Workspace | None:
        """A folder that is no copy. None if it holds actp's own files."""
        rules = self._hub.rules
        if inside(rules.copies, folder) or inside(rules.server.state_dir, folder):
            return None
        make_private_folder(rules.copies)
        name = layout.name_for(os.path.basename(folder), folder)
        return Workspace(Path(folder), Path(rules.copies, _WORKSPACE_STORES, name))

    def identity(self, area: str) -> str:
        """Tells a client which server this is, whatever address it has come by."""
        return layout.identity(Path(area, layout.STORES, ".identity"))

    def folders_in(self, area: str) -> list[str]:
        """Also copies whose first transfer has not finished."""
        with suppress(FileNotFoundError):
            names = sorted(os.listdir(os.path.join(area, layout.STORES)))
            return [os.path.join(area, name) for name in names if layout.is_name(name)]
        return []

    def every_folder(self) -> list[str]:
        """Those of a revoked token are here too."""
        areas = sorted(Path(self._hub.rules.copies).glob("[!.]*/"))
        return [folder for area in areas for folder in self.folders_in(str(area))]

    def used_at(self, folder: str) -> float:
        with suppress(FileNotFoundError):
            return _about_path(folder).stat().st_mtime
        return time.time()

    def about(self, folder: str) -> About | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(_about_path(folder).read_bytes(), type=About)
        return None

    def note_use(self, folder: str, origin: str) -> None:
        """Makes the record of a client's copy, if there is none."""
        if self.about(folder):
            _about_path(folder).touch()
            return
        self._check_count(os.path.dirname(folder))
        os.makedirs(layout.store_of(folder), exist_ok=True)
        _write_about(folder, About("here", origin))

    def make_subfolder(self, folder: str, path: str) -> None:
        """A session may start in a folder that is empty or ignored, and so was not sent."""
        placeholder = f"{path}/.actp-{secrets.token_hex(4)}"
        disk = Disk(Path(folder), file_bytes=0)
        try:
            if not is_safe(placeholder):
                raise Blocked(path)
            if not disk.stat(path):
                disk.put(placeholder, b"")
                disk.unlink(placeholder)
        except Blocked:
            raise ActpError(f"a session cannot start in {path!r} of the copy") from None
        self.open(folder).keep_folder(path)

    def _check_count(self, area: str) -> None:
        if len(self.folders_in(area)) >= MAX_COPIES:
            raise ActpError(f"you have {MAX_COPIES} copies. Remove some with `actp copies`.")

    def describe(self, folder: str) -> ListedCopy:
        copy = self.open(folder)
        about = self.about(folder)
        used_at = self.used_at(folder)
        origin = about.origin if about else ""
        return ListedCopy(os.path.basename(folder), origin, copy.size(), copy.has_work(), used_at)

    def fork(self, token: Token, source: Workspace, folder: str, as_sent: bool = False) -> None:
        """Takes the snapshot from which `build` makes a new copy at `folder`."""
        area = os.path.dirname(folder)
        self.identity(area)
        self._check_count(area)
        self.open(folder).remove(force=True)  # what a crash has left of an earlier attempt
        source.fork(Path(layout.store_of(folder)), Path(folder), build=False, as_sent=as_sent)
        origin = self.about(str(source.folder)) if self.holding(str(source.folder)) else None
        _write_about(folder, About("fork", origin.origin if origin else str(source.folder)))

    def build(self, token: Token, cwd: str) -> None:
        """Writes the files of the fork that holds `cwd`, unless that has been done."""
        folder = self.holding(cwd)
        if not self.about(folder):
            raise ActpError("its copy has been removed")
        if not os.path.isdir(folder):
            self.check_space(token, os.path.dirname(folder))
        self.open(folder).build()
        if below := Path(cwd).relative_to(folder).parts:
            self.make_subfolder(folder, "/".join(below))

    def check_space(self, token: Token, area: str) -> None:
        folders = self.folders_in(area) if token.copy_bytes else []
        if folders and sum(self.open(each).size() for each in folders) >= token.copy_bytes:
            raise no_space(token)

    # On the event loop

    async def listed(self, token: Token) -> list[ListedCopy]:
        area = self.area(token)
        return await off_loop(lambda: [self.describe(each) for each in self.folders_in(area)])

    def sessions_in(self, folder: str) -> list[Session]:
        """Those that are live, or have an unfinished job."""
        active = [*self._sessions.live(None), *self._sessions.with_jobs()]
        return [s for s in active if folder in map(self.holding, (s.cwd, *s.folders))]

    async def remove(self, folder: str, *, force: bool = False) -> None:
        """Without `force`, a copy that has work which no client has taken stays."""
        name = os.path.basename(folder)
        for session in self.sessions_in(folder):
            if self._sessions.is_busy(session) or self._sessions.watchers(session):
                raise ActpError(
                    f"session {session.client_session_id} is open in {name}. Close it first."
                )
        copy = self.open(folder)
        if not await off_loop(copy.path.exists):
            raise ActpError(f"there is no copy {name}; `actp copies` lists them")
        if not force and await off_loop(copy.has_work):
            raise ActpError(
                f"{name} has work that was never brought back. Fetch it with `actp take`, "
                "or add --force to lose it."
            )
        await off_loop(partial(copy.remove, force))
        self._sessions.stop_sandboxes_of(folder)

    def of_job(self, session: Session) -> str:
        """The copy that was made for the session's job, or ""."""
        folder = self.holding(session.cwd) if session.job else ""
        return "" if layout.is_own_copy(folder) else folder

    async def remove_if_spent(self, folder: str) -> bool:
        """False if it stays, being in use or having work that no client has taken."""
        with suppress(ActpError, OSError):
            await self.remove(folder)
        return not await off_loop(self.open(folder).path.exists)


def no_space(token: Token) -> ActpError:
    return ActpError(
        f"your copies have filled the {token.copy_bytes / 2**20:,.0f} MiB that token {token.name} "
        "may use. Remove some with `actp copies`, or raise its `copy_space`."
    )


def _about_path(folder: str) -> Path:
    return Path(layout.store_of(folder), _ABOUT)


def _write_about(folder: str, about: About) -> None:
    about.origin = about.origin[:ORIGIN_CHARACTERS].encode(errors="replace").decode()
    write_private(str(_about_path(folder)), msgspec.json.encode(about))


def _checkout_root(cwd: str, workspaces: list[str]) -> str:
    """The top of the repository, or of the workspace if that is only a part of one."""
    if not workspaces:
        return ""
    widest = min(workspaces, key=len)
    for folder in map(str, (Path(cwd), *Path(cwd).parents)):
        if is_repository(Path(folder)):
            return max(folder, widest, key=len)
    return ""
