"""The user's repository. It is only read, except to bring the agent's commits back."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from actp.checkout.git import NOWHERE, Git, GitFailed, decode, join, split
from actp.checkout.packs import PackBuilder, new_commits
from actp.checkout.records import EMPTY_TREE, Author, Head
from actp.checkout.store import Store
from actp.errors import ActpError

RECENT_COMMITS = 100  # more new ones than this do not hold up a prompt, and follow as history
KNOWN_COMMITS = 20
# The settings that say how files on disk relate to objects. None of them names a program.
_BORROWED = "autocrlf eol filemode symlinks ignorecase precomposeunicode trustctime checkstat"
_ON_BRANCH = re.compile(r"ref: refs/heads/(\w[\w-]*(?:[./][\w-]+)*)\n", re.ASCII)


def find_root(folder: Path | str) -> Path:
    """The top of the repository that holds the folder, or else the folder.

    A repository of the whole home folder does not count, since its projects are their own.
    """
    start = Path(os.path.realpath(folder))
    home = Path(os.path.realpath(Path.home()))
    for candidate in (start, *start.parents):
        if candidate == home:
            break
        if is_repository(candidate):
            return candidate
    return start


def is_repository(folder: Path) -> bool:
    return (folder / ".git").is_file() or (folder / ".git" / "HEAD").exists()


class Settings:
    """What the user's Git would use in this folder."""

    def __init__(self, folder: Path) -> None:
        # Elsewhere, Git would take files named HEAD, objects, refs and config for a repository.
        git = Git(folder) if is_repository(folder) else Git(folder).using(GIT_DIR=NOWHERE)
        listed = split(git.run("config", "-z", "--list"))
        self._values = dict(f"{item}\ntrue".split("\n")[:2] for item in listed)
        self.partial = any(re.search(r"\.(promisor|partialclone)$", key) for key in self._values)
        if self._values.get("extensions.objectformat", "sha1") != "sha1":
            raise ActpError("This repository uses SHA-256, which copies do not support. Use --map.")

    def author(self) -> Author | None:
        name = self._values.get("user.name")
        email = self._values.get("user.email")
        return Author(name, email) if name and email else None

    def is_off(self, name: str) -> bool:
        return self._values.get(f"core.{name}", "true").lower() in ("false", "no", "off", "0", "")

    def is_on(self, name: str) -> bool:
        return f"core.{name}" in self._values and not self.is_off(name)

    def file(self, name: str, default: str) -> str:
        base = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return os.path.expanduser(self._values.get(f"core.{name}", Path(base, "git", default)))

    def rule_files(self) -> tuple[str, str]:
        """The user's global ignore rules and attributes."""
        return self.file("excludesfile", "ignore"), self.file("attributesfile", "attributes")

    def variables(self) -> dict[str, str]:
        keys = [f"core.{name}" for name in _BORROWED.split()]
        values = {key: self._values[key] for key in keys if key in self._values}
        values["core.excludesfile"], values["core.attributesfile"] = self.rule_files()
        values["core.safecrlf"] = "false"
        return _as_variables(values)

    def without_filters(self) -> dict[str, str]:
        """Variables that turn filters off. Git runs them when it writes a racily clean index."""
        return _as_variables({key: "" for key in self._values if key.startswith("filter.")})


def _as_variables(settings: dict[str, str]) -> dict[str, str]:
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        variables[f"GIT_CONFIG_KEY_{number}"] = key
        variables[f"GIT_CONFIG_VALUE_{number}"] = value
    return variables


class Repository:
    def __init__(self, folder: Path, store: Store, settings: Settings) -> None:
        self._git = Git(folder).using(**settings.without_filters())
        self._store = store
        self._partial = settings.partial
        found = self._git.text("rev-parse", "--git-dir", "--git-common-dir").split("\n")
        self._own = folder / found[0]
        self.common = folder / found[1]
        for data in map(Path.resolve, (self._own, self.common)):
            if data.is_relative_to(folder) and data.relative_to(folder).parts[:1] != (".git",):
                raise ActpError(
                    f"{folder} holds Git's own data in {data}, which must not be sent or changed. "
                    "Open one of its worktrees instead."
                )
        self.author = settings.author()
        self._own_objects = store.git.using(GIT_OBJECT_DIRECTORY=self.common / "objects")
        # Our Git, with the user's objects in view. Nothing from the server may reach it.
        objects = str(self.common / "objects").replace("\\", "\\\\").replace('"', '\\"')
        self.reader = store.git.inside(folder).using(
            GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{objects}"',
            GIT_SHALLOW_FILE=self.common / "shallow",
        )

    @classmethod
    def of(cls, folder: Path, store: Store, settings: Settings) -> "Repository | None":
        return cls(folder, store, settings) if is_repository(folder) else None

    def head(self) -> Head:
        return self._head_from_files() or self._head_from_git()

    def _head_from_files(self) -> Head | None:
        """The usual case, a branch with a file of its own, needs no process."""
        with suppress(OSError):
            if branch := _ON_BRANCH.fullmatch(decode((self._own / "HEAD").read_bytes())):
                tip = decode((self.common / "refs/heads" / branch[1]).read_bytes())
                if re.fullmatch(r"[0-9a-f]{40}\n", tip):
                    return Head(tip.rstrip(), branch[1])
        return None

    def _head_from_git(self) -> Head:
        try:
            commit, ref = self._git.text(
                "rev-parse", "HEAD", "--symbolic-full-name", "HEAD"
            ).split()
        except GitFailed:  # it has no commit yet
            return Head(None, self._git.text("symbolic-ref", "HEAD").removeprefix("refs/heads/"))
        return Head(commit, "" if ref == "HEAD" else ref.removeprefix("refs/heads/"))

    def is_rebasing(self) -> bool:
        return (self._own / "rebase-merge").exists() or (self._own / "rebase-apply").exists()

    def is_busy(self) -> bool:
        marks = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
        return self.is_rebasing() or any((self._own / name).exists() for name in marks)

    def index_stamp(self) -> list[int]:
        try:
            found = (self._own / "index").stat()
        except FileNotFoundError:
            return [0]
        return [found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino]

    def copy_index(self, target: Path) -> Git:
        """Returns a Git that uses the copy. Its time is kept, which tells Git what to distrust."""
        git = self.reader.using(GIT_INDEX_FILE=target)
        target.unlink(missing_ok=True)
        if (self._own / "index").exists():
            shutil.copy2(self._own / "index", target)
        if shared := list(self._own.glob("sharedindex.*")):
            for path in shared:
                shutil.copy2(path, self._store.path)
            git.run("update-index", "--no-split-index")
            for path in shared:
                (self._store.path / path.name).unlink()
        return git

    def staged_tree(self, index: Git) -> str:
        try:
            return index.text("write-tree", "--missing-ok")
        except GitFailed:  # a merge has conflicts
            commit = self.head().commit
            return self.reader.text("rev-parse", f"{commit}^{{tree}}") if commit else EMPTY_TREE

    def import_tree(self, tree: str, held: str | None) -> None:
        builder = PackBuilder(self._store, self._partial, self.reader)
        builder.add_tree(tree, held)
        builder.keep_in_parts()

    def import_commit(self, commit: str) -> None:
        """Copies a commit into the store, with its history if little of that is new."""
        state = self._store.state
        if commit in state.commits:
            return
        known = self._known(state.commits)
        new, edges = new_commits(self.reader, commit, known, RECENT_COMMITS + 1)
        if known and len(new) <= RECENT_COMMITS and self._store.present(edges) == edges:
            self._import(commit, known, RECENT_COMMITS)
            self._store.update_shallow(new)
        else:
            self._import(commit, [], 1)
            self._store.update_shallow([commit])
            state.history_cut |= commit in self._store.shallow
        state.commits = [commit, *state.commits][:KNOWN_COMMITS]

    def import_history(self, commit: str) -> None:
        """The newest commits that fit the limit."""
        state = self._store.state
        known = self._known(filter(None, [state.whole_history]))
        listed = self.reader.text("rev-list", "--parents", commit, "--not", *known)
        rows = [line.split() for line in listed.splitlines()]
        count = len(rows)
        while (
            count > 1 and self._disk_usage(commit, known, count) > self._store.limits.history_bytes
        ):
            count //= 4
        count = max(count, 1)
        self._import(commit, known, count)
        taken = {row[0] for row in rows[:count]}
        edges = (row[0] for row in rows[:count] if len(row) == 1 or not taken.issuperset(row))
        self._store.update_shallow(edges)
        state.history_cut = False
        if count >= len(rows):
            state.whole_history = commit

    def _known(self, commits: Iterable[str]) -> list[str]:
        """Those that the user's repository still has."""
        feed = join(commits, "\n")
        lines = (
            self._own_objects.text("cat-file", "--batch-check", feed=feed).splitlines()
            if feed
            else []
        )
        return [line[:40] for line in lines if " commit " in line]

    def _disk_usage(self, commit: str, known: list[str], count: int) -> int:
        options = ("--objects", "--missing=allow-any", "--disk-usage", f"--max-count={count}")
        return int(self.reader.text("rev-list", *options, commit, "--not", *known))

    def _import(self, commit: str, known: list[str], count: int) -> None:
        builder = PackBuilder(self._store, self._partial, self.reader)
        builder.add_commits([commit], [*known, self._store.state.staged], f"--max-count={count}")
        builder.keep()

    def export(self, commit: str) -> None:
        """Puts the agent's commits into the repository. Git checks them as it would a fetch."""
        builder = PackBuilder(self._store)  # so a commit cannot name an object that was never sent
        builder.add_commits([commit], self._known(self._store.state.commits))
        if builder:
            with (self._store.scratch / "export").open("w+b") as file:
                builder.write(file)
                file.seek(0)
                self._git.run("index-pack", "--stdin", "--strict", feed=file)

    def park(self, head: Head) -> str:
        """Returns the ref. One that names other work is never moved."""
        assert head.commit
        name = re.sub(r"[^\w-]+", "-", head.branch, flags=re.ASCII)[:60] or "detached"
        ref = f"refs/actp/{name}"
        old = self._git.text("rev-parse", "-q", "--verify", ref, ok=(0, 1))
        if old and not self._git.succeeds("merge-base", "--is-ancestor", old, head.commit):
            ref += f"-{head.commit[:10]}"
        self._git.run("update-ref", ref, head.commit)
        return ref

    def fast_forward(self, old: Head, commit: str, ref: str) -> bool:
        """Moves the branch, and the index's entries for what the commits change, as Git would.

        Does neither if the user has staged something else for one of those files.
        """
        start = old.commit or EMPTY_TREE
        if self.head() != old or not self._git.succeeds("read-tree", "-m", "-i", start, commit):
            return False
        move = ("-m", "actp: fast-forward", f"refs/heads/{old.branch}", commit, old.commit or "")
        if not self._git.succeeds("update-ref", *move):
            self._git.succeeds("read-tree", "-m", "-i", commit, start)
            return False
        self._git.run("update-ref", "-d", ref, commit)
        return True

    def check_new_branch(self, name: str) -> None:
        if name.startswith("-") or not self._git.succeeds("check-ref-format", f"refs/heads/{name}"):
            raise ActpError(f"{name!r} cannot be the name of a branch.")
        has_commit = self._git.succeeds("rev-parse", "-q", "--verify", f"refs/heads/{name}")
        if has_commit or name == self.head().branch:
            raise ActpError(f"The branch {name} exists. Choose another name.")

    def create_branch(self, name: str, commit: str) -> None:
        self._git.run("update-ref", "-m", "actp: take", f"refs/heads/{name}", commit, "")

    def identity(self) -> str:
        """The user's name, address and the time, as in a commit's author line."""
        fallback = ("-c", "user.name=actp", "-c", "user.email=actp@actp.invalid")
        try:
            return self._git.text("var", "GIT_AUTHOR_IDENT")
        except GitFailed:
            return decode(self._git.run(*fallback, "var", "GIT_AUTHOR_IDENT")).strip()
