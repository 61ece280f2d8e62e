"""What may leave the user's folder, and what may enter it."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import astuple

from actp.checkout import snapshot
from actp.checkout.disk import TEMPORARY_PREFIX, Disk, File, fold, is_safe, parents
from actp.checkout.git import GitFailed, join, split
from actp.checkout.pins import Pins
from actp.checkout.records import EMPTY_TREE, FILE, LINK, SUBMODULE, TREE, Change, Entry
from actp.checkout.repository import Repository, Settings
from actp.checkout.snapshot import LIST_FILE
from actp.checkout.store import Store, object_id, replace_file
from actp.errors import ActpError

ATTEMPTS = 3  # Git gives up on a file that changes while it is read
SETTINGS_SECONDS = 60.0
PEEK_BYTES = 4096

IGNORED = "is ignored"
CREDENTIAL = f"looks like a credential; list it in {LIST_FILE} to let it travel"
PINNED = f"was ignored until the agent changed the rules; git add it, or list it in {LIST_FILE}"
FILTERED = "needs a Git filter such as LFS, so the copy has only what Git stores for it"
SKIPPED = "is not checked out or not watched by Git here, so the copy has Git's version"
UNFETCHED = "was never fetched into this partial clone"
IS_SUBMODULE = "is a submodule"

_CREDENTIAL_NAME = re.compile(
    r"""(^|/)( \.env(\.(?!(.*\.)?(example|sample|template|dist)$)[^/]*)? | \.envrc | [^/]+\.env
    | [._]netrc | \.npmrc | \.pypirc | \.pgpass | \.htpasswd | \.git-credentials | \.dev\.vars
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | kubeconfig
    | (\.?credentials|secrets?|client_secret[^/]*|service[-_]?account[^/]*)\.(json|ya?ml|toml)
    | [^/]+\.(pem|key|p12|pfx|jks|keystore|ppk|kdbx|tfvars|tfstate|tfstate\.backup)
    | \.(ssh|aws|gnupg|kube)/.* | \.docker/config\.json )$""",
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[A-Za-z0-9+/]{20}")


class Selection:
    """Takes snapshots of the user's folder, and judges the changes that come back."""

    def __init__(self, folder: Path, store: Store, pins: Path) -> None:
        self._store = store
        self._pins = pins
        self._dirty = store.path / "dirty"  # exists while our index is ahead of our snapshot
        self._browse = lru_cache(maxsize=1)(store.browse)  # what is staged seldom changes
        self._settings = Settings(folder)
        self._git = store.git.inside(folder).using(**self._settings.variables())
        self.partial = self._settings.partial
        self.repository = Repository.of(folder, store, self._settings)
        self.left_out: dict[str, str] = {}
        self.disk = Disk(folder, store.limits.file_bytes)
        self.disk.has_modes &= not self._settings.is_off("filemode")
        self.disk.has_links &= not self._settings.is_off("symlinks")
        self.disk.folds_names |= self._settings.is_on("ignorecase")
        self._made = time.monotonic()
        self._stamped = self._stamp()

    def is_stale(self) -> bool:
        """Whether the user's settings should be read again."""
        return time.monotonic() > self._made + SETTINGS_SECONDS or self._stamp() != self._stamped

    def _stamp(self) -> tuple[bool, bytes]:
        config = _contents(self.repository.common / "config") if self.repository else b""
        return (self.disk.root / ".git").exists(), config

    def snapshot(self) -> str:
        """Raises ActpError for a folder past the limits, before anything is hashed."""
        for _ in range(ATTEMPTS - 1):
            with suppress(GitFailed):
                return self._snapshot()
        return self._snapshot()

    def _snapshot(self) -> str:
        state = self._store.state
        self._borrow_rules()
        first = state.tree is None
        self._follow_index(first)
        self._restore_modes()
        changed, new = snapshot.scan(self._store, self._git, self.disk)
        self.left_out = {path[:-1]: snapshot.NESTED for path in new if path.endswith("/")}
        listed = snapshot.listed(self._git, self.disk, "--others")
        paths = [p for p in {*changed, *new, *listed, *state.touched, *state.lagging} if is_safe(p)]
        sizes = snapshot.file_sizes(self.disk, paths)
        gone = {*changed, *state.touched, *state.lagging} - sizes.keys() - state.frozen.keys()
        withheld = self._withheld(list(sizes), unignored=set(new), present=sizes)
        self.left_out |= {p: why for p, why in withheld.items() if why != IGNORED}
        self.left_out |= _omissions(state.frozen)
        sizes = {path: size for path, size in sizes.items() if path not in withheld}
        self._check_sizes(sizes)
        if state.tree and not (sizes or gone or self._dirty.exists()):
            return state.tree
        if state.tree and not self._dirty.exists() and snapshot.may_lag(self._store, sizes, gone):
            return snapshot.record_apart(self._store, self._git, list(sizes), gone)
        self._open_index()
        snapshot.set_entries(self._git, dict.fromkeys(gone))
        snapshot.add_files(self._git, list(sizes))
        return self._record()

    def _open_index(self) -> None:
        """Marks the index dirty and brings it up to date. Call this before any change to it."""
        self._dirty.touch()
        snapshot.catch_up(self._store, self._git)

    def _record(self) -> str:
        tree = snapshot.record(self._store, self._git)
        self._store.save()
        self._dirty.unlink()
        return tree

    def _borrow_rules(self) -> None:
        for name in ("exclude", "attributes"):
            rules = _contents(self.repository.common / "info" / name) if self.repository else b""
            if name == "exclude":
                rules += f"\n{TEMPORARY_PREFIX}*\n".encode()
            if rules != _contents(self._store.path / "info" / name):
                replace_file(self._store.path / "info" / name, rules)

    def _follow_index(self, first: bool) -> None:
        """Takes in what the user has staged."""
        state = self._store.state
        if not self.repository:
            return
        stamp = self.repository.index_stamp()
        if stamp == state.index_stamp and not first:
            return
        copied = self._store.scratch / "index"
        index = self.repository.copy_index(copied)
        rows = split(index.run("ls-files", "-z", "-v", "--stage"))
        if first:
            self.repository.copy_index(self._store.path / "index")
            tracked = [row.partition("\t")[2] for row in rows]
            self._check_folder(tracked)
        staged = self.repository.staged_tree(index)
        self.repository.import_tree(staged, state.staged)
        if first:  # expands a sparse index
            self.repository.staged_tree(self.repository.reader)
        else:
            changes = self._store.changes(state.staged or EMPTY_TREE, staged)
            tracked = [change.path for change in changes if change.new]
            state.touched += [change.path for change in changes]
        self._freeze(rows, tracked, staged)
        state.staged = staged
        state.index_stamp = stamp
        self._store.save()

    def _check_folder(self, tracked: list[str]) -> None:
        assert self.repository
        git = self.repository.reader.using(**self._settings.variables())
        paths = tracked + split(git.run("ls-files", "-z", "--others", "--exclude-standard"))
        self._check_sizes(_quick_sizes(self.disk.root, {*paths} - self._filtered(paths)))

    def remember_modes(self, changes: list[Change]) -> None:
        if not self.disk.has_modes or not self.disk.has_links:
            for path, old, new in map(astuple, changes):
                if new and new.mode != (old.mode if old else FILE):
                    self._store.state.modes[path] = new

    def _restore_modes(self) -> None:
        """Where files have no modes, Git keeps those that the index has."""
        if modes := self._store.state.modes:
            self._open_index()
            snapshot.set_entries(self._git, modes)
            modes.clear()

    def _freeze(self, rows: list[str], new: list[str], staged: str) -> None:
        """A frozen path follows the user's index instead of the disk."""
        state = self._store.state
        filtered = self._filtered(
            [*new, *(p for p, why in state.frozen.items() if why == FILTERED)]
        )
        frozen = {}
        for row in rows:
            path = row.partition("\t")[2]
            if row.startswith(SUBMODULE, 2):
                frozen[path] = IS_SUBMODULE
            elif path in filtered:
                frozen[path] = FILTERED
            elif row[0] == "S" or row[0].islower():
                frozen[path] = SKIPPED
        if not frozen and not state.frozen:
            return
        entries = self._store.find(staged, {*frozen, *state.frozen})
        if self.partial:
            held = self._store.present(entry.oid for entry in entries.values())
            for path, entry in list(entries.items()):
                if entry.oid not in held and entry.mode != SUBMODULE:
                    frozen[path] = UNFETCHED
                    del entries[path]
        self._open_index()
        snapshot.set_entries(self._git, {p: entries.get(p) for p in {*frozen, *state.frozen}})
        skipped = join(path for path in frozen if path in entries)
        self._git.run("update-index", "--skip-worktree", "-z", "--stdin", feed=skipped)
        state.frozen = frozen

    def _check_sizes(self, sizes: dict[str, int]) -> None:
        limits = self._store.limits
        advice = "Name what the agent does not need in .gitignore, or open a smaller folder."
        for path, size in sizes.items():
            if size > limits.file_bytes:
                raise ActpError(
                    f"{path!r} has {size >> 20:,} MiB, and the limit for one file is "
                    f"{limits.file_bytes >> 20:,} MiB. Move it, or have Git ignore it."
                )
        if problem := snapshot.past_limits(sizes, limits):
            raise ActpError(f"{self.disk.root} has {problem}. {advice}")

    def _listed(self, paths: Iterable[str]) -> set[str]:
        """Git matches only what is on disk or in an index, so the paths get one of their own."""
        if not self.disk.stat(LIST_FILE):
            return set()
        index = self._store.scratch / "listed"
        index.unlink(missing_ok=True)
        git = self._git.using(GIT_INDEX_FILE=index)
        snapshot.set_entries(git, dict.fromkeys(paths, Entry(FILE, EMPTY_TREE)))
        return set(snapshot.listed(git, self.disk, "--cached"))

    def _withheld(
        self, paths: list[str], unignored: set[str], present: Iterable[str]
    ) -> dict[str, str]:
        state = self._store.state
        withheld = dict.fromkeys(self._filtered(paths), FILTERED)
        if state.frozen:
            for path in paths:
                for name in state.frozen.keys() & {path, *parents(path)}:
                    if name == path or state.frozen[name] == IS_SUBMODULE:
                        withheld[path] = state.frozen[name]
        loose = {path for path in paths if not self._is_tracked(path) and path not in withheld}
        if not loose:
            return withheld
        loose -= self._listed(loose)
        pinned = Pins.load(self._pins).ignored
        readable = set(present)
        for path in loose:
            if _CREDENTIAL_NAME.search(path) or (path in readable and self._holds_key(path)):
                withheld[path] = CREDENTIAL
            elif pinned and not pinned.isdisjoint((path, *parents(path))):
                withheld[path] = PINNED
        return withheld | dict.fromkeys(self._ignored(loose - unignored), IGNORED)

    def _is_tracked(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        entry = self._browse(self._store.state.staged or EMPTY_TREE)(folder).get(name)
        return entry is not None and entry.mode != TREE

    def _holds_key(self, path: str) -> bool:
        if not (file := self.disk.open(path)):
            return False
        with file:
            return bool(_PRIVATE_KEY.search(file.read(PEEK_BYTES)))

    def _ignored(self, paths: Iterable[str]) -> set[str]:
        """The paths that Git ignores. It refuses a path below a link, so we ask about the link."""
        asked = {}
        for path in paths:
            links = (p for p in parents(path) if os.path.islink(self.disk.root / p))
            asked[path] = "./" + next(links, path)
        if not asked:
            return set()
        options = ("--no-index", "-z", "--stdin")
        output = self._git.run("check-ignore", *options, feed=join(asked.values()), ok=(0, 1))
        ignored = set(split(output))
        return {path for path in asked if asked[path] in ignored}

    def _filtered(self, paths: list[str]) -> set[str]:
        """Those whose bytes only a program of the user's could convert."""
        if pinned := Pins.load(self._pins).filtered.intersection(paths):
            pinned -= self._listed(pinned)
        return pinned | self._filtered_by_rules(paths)

    def _filtered_by_rules(self, paths: list[str]) -> set[str]:
        leaves = {path.rpartition("/")[0] + "/" for path in paths}
        folders = {"", *(folder for leaf in leaves for folder in parents(leaf))}
        files = [os.path.join(self.disk.root, folder, ".gitattributes") for folder in folders]
        files += [str(self._store.path / "info/attributes")]
        files += [self._settings.file("attributesfile", "attributes")]
        if not paths or not any(re.search(b"filter|encoding", _contents(f)) for f in files):
            return set()
        options = ("-z", "--stdin", "filter", "working-tree-encoding")
        fields = split(self._git.run("check-attr", *options, feed=join(paths)))
        values = zip(fields[::3], fields[2::3], strict=True)
        return {path for path, value in values if value not in ("unspecified", "unset")}

    def refusals(self, changes: list[Change]) -> dict[str, str]:
        """The changes that may not be written, with why. Call it after `snapshot`."""
        refused = {c.path: "cannot be written here" for c in changes if not is_safe(c.path)}
        paths = [change.path for change in changes if change.path not in refused]
        present = snapshot.file_sizes(self.disk, paths)
        refused |= self._withheld(paths, unignored=set(), present=present)
        known = self._store.find(self._store.state.tree or EMPTY_TREE, paths)
        nested = {path for path, why in self.left_out.items() if why == snapshot.NESTED}
        for path in paths:
            if fold(path) == LIST_FILE:
                refused[path] = "says what is sent, so only you may change it"
            elif not nested.isdisjoint(parents(path)):
                refused[path] = "is inside another repository"
            elif path in present and path not in known:
                refused.setdefault(path, "would replace a file that was not sent")
        if self.disk.folds_names:
            collisions = self._name_collisions(
                [change for change in changes if change.path not in refused]
            )
            refused |= dict.fromkeys(
                collisions, "differs from another name only by case or accents"
            )
        return refused

    def _name_collisions(self, changes: list[Change]) -> set[str]:
        """New paths that this file system would take for others."""
        tree = self._store.state.tree or EMPTY_TREE
        before = self._store.browse(tree)
        after = self._store.browse(self._store.edit(tree, {c.path: c.new for c in changes}))
        spellings = cache(lambda folder: Counter(map(fold, after(folder))))
        collisions = set()
        for path in (change.path for change in changes if change.new):
            for step in (*parents(path), path):
                folder, _, name = step.rpartition("/")
                if name not in before(folder) and spellings(folder)[fold(name)] > 1:
                    collisions.add(path)
        return collisions

    def withheld_from_commits(self, changes: list[Change]) -> set[str]:
        """Listed files travel, but are not for Git's history."""
        paths = {change.path for change in changes if is_safe(change.path)}
        return self._listed(paths) | (paths & self._store.state.frozen.keys())

    def withheld(self, paths: Iterable[str]) -> set[str]:
        """Those that this folder would not send."""
        safe = list(filter(is_safe, paths))
        return set(self._withheld(safe, set(), snapshot.file_sizes(self.disk, safe)))

    def as_added(self, change: Change, is_edited: bool) -> Entry | None:
        """The new file, with the line ends that the user's Git would store."""
        old = change.old
        new = change.new
        if not new or new.mode in (LINK, SUBMODULE) or not is_safe(change.path):
            return new
        if b"\r\n" not in (data := self._store.read(new.oid)):
            return new
        if old and not is_edited and object_id(data.replace(b"\r\n", b"\n")) == old.oid:
            return Entry(new.mode, old.oid)  # needs no process, and may be true of every file
        if old and self._store.present([old.oid]) and b"\r\n" in self._store.read(old.oid):
            return new
        options = ("-w", "--stdin", f"--path={change.path}")
        return Entry(new.mode, self._git.text("hash-object", *options, feed=data))

    def pin(self, changes: list[Change]) -> bool:
        """Before the server's change to the rules, notes what they keep back."""
        names = {fold(change.path.rpartition("/")[2]) for change in changes}
        # In a repository of dotfiles, the user's global rules may be files of the folder.
        own = (Path(file).resolve().name for file in self._settings.rule_files())
        if names.isdisjoint((".gitignore", ".gitattributes", *map(fold, own))):
            return False
        options = ("--others", "--ignored", "--exclude-standard", "--directory")
        ignored = {path.rstrip("/") for path in split(self._git.run("ls-files", "-z", *options))}
        # A folder is listed also if it merely holds nothing but ignored files.
        ignored = self._ignored(ignored)
        state = self._store.state
        sent = [
            change.path
            for change in self._store.changes(state.staged or EMPTY_TREE, state.tree or EMPTY_TREE)
            if change.new and not change.old
        ]
        pins = Pins.load(self._pins)
        pins.ignored |= ignored | self._ignored(sent)
        pins.filtered |= {path for path, why in self.left_out.items() if why == FILTERED}
        pins.save(self._pins)
        return True

    def unpin(self) -> None:
        """Forgets the pins that the rules still cover."""
        pins = Pins.load(self._pins)
        pins.ignored -= self._ignored(pins.ignored)
        pins.filtered -= self._filtered_by_rules(list(pins.filtered))
        pins.save(self._pins)

    def convert(self, path: str, file: File) -> File:
        """A new file, as the user's Git would check it out."""
        if file.mode == LINK or not self._may_convert(path):
            return file
        oid = self._store.write(file.data)
        return File(file.mode, self._git.run("cat-file", "--filters", f"--path={path}", oid))

    def _may_convert(self, path: str) -> bool:
        files = [self.disk.root / folder / ".gitattributes" for folder in ("", *parents(path))]
        files += [self._store.path / "info/attributes"]
        files += [Path(self._settings.file("attributesfile", "attributes"))]
        native = (
            os.linesep != "\n" or self._settings.is_on("autocrlf") or self._settings.is_on("eol")
        )
        return native or any(b"crlf" in _contents(file) for file in files)


def _contents(path: Path | str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(1 << 20)


def _quick_sizes(root: Path, paths: set[str]) -> dict[str, int]:
    sizes = {}
    prefix = f"{root}{os.sep}"
    for path in paths:
        try:
            sizes[path] = os.lstat(prefix + path).st_size
        except OSError:
            continue
    return sizes


def _omissions(frozen: dict[str, str]) -> dict[str, str]:
    """The frozen paths to report as left out. The copy has a skipped file whole."""
    return {path: why for path, why in frozen.items() if why != SKIPPED}
