"""The .git in a folder that an agent can write.

Git never runs on it, since its settings could name programs. It is read and written as files.
"""

import re

from actp.checkout import packs
from actp.checkout.disk import Blocked, Disk, is_safe
from actp.checkout.git import GitFailed, decode, encode, join
from actp.checkout.records import Author, Head
from actp.checkout.store import Store, read_loose

REF_BYTES = 16 << 20
INDEX_BYTES = 128 << 20
_OID = re.compile(r"[0-9a-f]{40}")
_AUTHOR_FILE = "actp-author"
_CONFIG = f"""[core]
\trepositoryformatversion = 0
\tlogAllRefUpdates = true
[include]
\tpath = {_AUTHOR_FILE}
""".encode()


class CopyGit:
    def __init__(self, disk: Disk, store: Store) -> None:
        self._disk = disk
        self._store = store

    def _text(self, name: str) -> str:
        if not is_safe(name) or not (file := self._disk.open(f".git/{name}")):
            return ""
        with file:
            return decode(file.read(REF_BYTES)).strip()

    def _put(self, name: str, data: bytes) -> None:
        try:
            self._disk.put(f".git/{name}", data)
        except Blocked:
            return  # the agent has broken its own repository, and the files still travel

    def head(self) -> Head | None:
        text = self._text("HEAD")
        if not text.startswith("ref: refs/heads/"):
            return Head(text) if _OID.fullmatch(text) else None
        ref = text.removeprefix("ref: ")[:300]
        commit = self._text(ref) or self._packed().get(ref, "")
        return Head(commit if _OID.fullmatch(commit) else None, ref.removeprefix("refs/heads/"))

    def _packed(self) -> dict[str, str]:
        rows = re.findall(r"^([0-9a-f]{40}) (\S+)$", self._text("packed-refs"), re.MULTILINE)
        return {ref: oid for oid, ref in rows}

    def branch(self, name: str) -> str | None:
        ref = f"refs/heads/{name}"
        commit = self._text(ref) or self._packed().get(ref, "")
        return commit if _OID.fullmatch(commit) else None

    def stash(self) -> Head | None:
        commit = self._text("refs/stash")
        return Head(commit, "stash") if _OID.fullmatch(commit) else None

    def tips(self) -> list[Head]:
        """The commits at the tips of every branch and of the stash."""
        refs = self._packed()
        folders = ["refs"]
        while folders:
            folder = folders.pop()
            for ref in (f"{folder}/{name}" for name in self._disk.names(f".git/{folder}")):
                if text := self._text(ref):
                    refs[ref] = text
                elif is_safe(ref):
                    folders.append(ref)
        return [
            Head(oid, ref.removeprefix("refs/").removeprefix("heads/")[:200])
            for ref, oid in sorted(refs.items())
            if ref.startswith(("refs/heads/", "refs/stash")) and _OID.fullmatch(oid)
        ]

    def shallow(self) -> list[str]:
        return _OID.findall(self._text("shallow"))

    def create(self) -> None:
        self._put("config", _CONFIG)
        self._put("objects/info/alternates", encode(f"{self._store.objects.as_posix()}\n"))
        self._put("refs/heads/.keep", b"")
        self._disk.unlink(".git/refs/heads/.keep")

    def set_author(self, author: Author | None) -> None:
        """The agent's commits land on the user's branch, and the server may know no name at all."""
        text = ""
        if author:
            text = f"[user]\n\tname = {_quoted(author.name)}\n\temail = {_quoted(author.email)}\n"
        self._put(_AUTHOR_FILE, encode(text))

    def allow_missing_objects(self) -> None:
        """As in a partial clone. Without this, Git would not commit."""
        if "partialClone" not in (config := self._text("config")):
            self._put("config", encode(f"{config}\n[extensions]\n\tpartialClone = laptop\n"))

    def set_head(self, head: Head) -> None:
        ref = f"refs/heads/{head.branch}"
        if head.branch and is_safe(ref):
            if head.commit:
                self._put(ref, f"{head.commit}\n".encode())
            self._put("HEAD", encode(f"ref: {ref}\n"))
        elif head.commit:
            self._put("HEAD", f"{head.commit}\n".encode())

    def set_index(self, data: bytes) -> None:
        self._put("index", data)

    def set_shallow(self) -> None:
        if not (commits := self._store.shallow):
            self._disk.unlink(".git/shallow")
        elif commits != self.shallow():
            self._put("shallow", join(commits, "\n"))

    def import_objects(self) -> None:
        """Copies what the agent's Git has stored. Each object gets its name from its content."""
        state = self._store.state
        for name in self._disk.names(".git/objects/pack"):
            path = f".git/objects/pack/{name}"
            if (
                name.endswith(".pack")
                and name not in state.imported
                and (file := self._disk.open(path))
            ):
                with file:
                    try:
                        packs.import_pack(self._store, file)
                    except GitFailed:
                        continue
                state.imported.append(name)
        folders = [name for name in self._disk.names(".git/objects") if len(name) == 2]
        loose = [f + name for f in folders for name in self._disk.names(f".git/objects/{f}")]
        oids = set(filter(_OID.fullmatch, loose))
        for oid in oids - self._store.present(oids):
            self._import_loose(oid)

    def borrowed(self) -> list[str]:
        """What the agent's Git may need of our objects, apart from its commits, which are imported.

        Raises GitFailed if that cannot be told.
        """
        if self._disk.stat(".git/index.lock"):
            raise GitFailed("The agent's Git is running.")
        self.import_objects()
        texts = []
        worktrees = (f".git/worktrees/{name}" for name in self._disk.names(".git/worktrees"))
        index = self._store.scratch / "borrowed"
        for folder in (".git", *worktrees):
            if file := self._disk.open(f"{folder}/index"):
                with file:
                    index.write_bytes(file.read(INDEX_BYTES))
                texts.append(self._store.git.using(GIT_INDEX_FILE=index).run("ls-files", "--stage"))
        for name in self._disk.names(".git/objects/pack"):  # each pack is imported only once
            if name.endswith(".idx") and (file := self._disk.open(f".git/objects/pack/{name}")):
                with file:
                    texts.append(self._store.git.run("show-index", feed=file))
        return [oid for text in texts for oid in _OID.findall(decode(text))]

    def _import_loose(self, oid: str) -> None:
        if not (file := self._disk.open(f".git/objects/{oid[:2]}/{oid[2:]}")):
            return
        with file:
            found = read_loose(file, self._store.limits.file_bytes + (1 << 20))
        if found:
            kind, data = found
            self._store.write(data, kind)


def _quoted(value: str) -> str:
    """For a Git configuration file."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ") + '"'
