"""The server's end: a copy of a client's folder.

`state.base` is the newest tree that both sides have merged, and each side merges the other's
changes since then. It moves in the same write that records a merge here, and when the client
acknowledges a reply. So a request or a reply may be lost, and nothing is applied twice.
"""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from msgspec.structs import replace

from actp.checkout import packs, pruning, transfer
from actp.checkout.git import GitFailed
from actp.checkout.merge import merge_into_tree
from actp.checkout.packs import PackBuilder
from actp.checkout.records import (
    FORMAT,
    MOST_CONFLICTS,
    MOST_HEADS,
    MOST_TURNS,
    Change,
    Failure,
    Head,
    Limits,
    Offset,
    Parked,
    Position,
    Reply,
    Request,
    State,
    Unknown,
    Upload,
    place_of,
)
from actp.checkout.store import to_json
from actp.checkout.transfer import Stream
from actp.checkout.workspace import NAMED_OMISSIONS, Workspace, remove_tree
from actp.errors import ActpError, StreamReset

RETURNED_COMMITS = 100
NO_REPOSITORY = "until you run `git init` here, the agent's commits stay"
RECENT_OBJECTS = 200
PARTIAL_UPLOADS = 3  # that are kept to be resumed


class Copy(Workspace):
    """`path` is a directory of its own. `folder` must be on the same file system.

    Only `folder` and `objects` may be shown to an agent.
    """

    def __init__(
        self, path: Path, limits: Limits | None = None, folder: Path | None = None
    ) -> None:
        self.path = Path(os.path.abspath(path))
        super().__init__(folder or self.path / "work", self.path / "store", limits)
        self.objects = self._store.objects
        # Names the turns that have run here since it was last called.
        self.new_turns: Callable[[], list[str]] = list

    def serve(self, stream: Stream) -> None:
        """Returns when the stream ends, or once the client has been told of a failure.

        The lock is never held while waiting for the client.
        """
        try:
            while (message := transfer.receive(stream)) is not None:
                if isinstance(message, Upload):
                    self._receive_upload(stream, message)
                elif isinstance(message, Request):
                    self._answer(stream, message)
                else:
                    raise ActpError("The client sent a message out of turn.")
        except (StreamReset, ConnectionError, TimeoutError):
            raise
        except (ActpError, OSError) as error:
            transfer.send(stream, Failure(str(error)))

    def exists(self) -> bool:
        """Whether the first copy is complete, so that an agent may start in it."""
        state = self._store.load("state.json", State)
        return bool(state and state.base) and self.folder.exists()

    def size(self) -> int:
        """Bytes on disk. A file that forks share counts for each in part."""
        total = 0
        for folder, _, names in chain(os.walk(self._store.path), os.walk(self.folder)):
            for name in names:
                with suppress(OSError):
                    found = os.lstat(os.path.join(folder, name))
                    total += found.st_size // max(found.st_nlink, 1)
        return total

    def has_work(self) -> bool:
        """Whether it has edits or commits that no client is known to have."""
        with self._locked(build=False):
            return self._has_work()

    def note_undone(self) -> None:
        """A client has undone its `take`, so the work waits again."""
        with self._locked(build=False):
            self._store.state.kept = None
            self._store.save()

    def remove(self, force: bool = False) -> None:
        with self._locked(build=False):
            if not force and self._has_work():
                raise ActpError("This copy has work that was never brought back.")
            remove_tree(self.folder)
            (self._store.path / "state.json").unlink(missing_ok=True)
        remove_tree(self.path)

    def _has_work(self) -> bool:
        state = self._store.state
        if not state.base or not self.folder.exists():
            return False
        if state.parked or state.heads or state.conflicts:
            return True
        if self._snapshot() not in (state.base, state.kept) or self._left_out:
            return True
        return bool(self._unreturned_tips())

    def _unreturned_tips(self) -> list[Head]:
        tips = filter(None, [self._dot_git.head(), *self._dot_git.tips()])
        return [tip for tip in tips if tip.commit and not self._client_has(tip.commit)]

    def _other_branches(self, offered: list[Head]) -> list[Head]:
        """Those with commits that the agent made and then left, and its stash."""
        commits = {head.commit for head in offered}
        return self._new_tips([tip for tip in self._dot_git.tips() if tip.commit not in commits])

    def _new_tips(self, tips: list[Head]) -> list[Head]:
        others = [tip for tip in tips if tip.commit and not self._client_has(tip.commit)]
        if others:
            self._dot_git.import_objects()
        is_commit = partial(self._store.git.succeeds, "cat-file", "-e")
        return [tip for tip in others[:MOST_HEADS] if is_commit(f"{tip.commit}^{{commit}}")]

    def _is_news(self, head: Head) -> bool:
        """The user's branch may have moved to commits that the client had from another."""
        state = self._store.state
        if not head.commit or not self._client_has(head.commit):
            return bool(head.commit)
        sent = state.shown.head if state.shown else Head()
        if head in (sent, state.offered) or head.branch != sent.branch or not sent.commit:
            return False
        return self._store.is_ancestor(sent.commit, head.commit)

    def _client_has(self, commit: str) -> bool:
        state = self._store.state
        known = [*state.returned, *_commits(state.position), *_commits(state.shown)]
        if commit in known:
            return True
        try:
            return not self._store.git.run("rev-list", "-1", commit, "--not", *known)
        except GitFailed:
            return False

    def _receive_upload(self, stream: Stream, upload: Upload) -> None:
        self._store.create()
        folder = self._store.path / "transfers"
        path = folder / f"upload-{upload.name}"
        _remove_abandoned(folder, spare=path)
        offset = min(path.stat().st_size, upload.size) if path.exists() else 0
        self._check_room(upload.size, upload.size - offset)
        transfer.send(stream, Offset(offset))
        transfer.receive_file(stream, path, upload.size - offset, offset)
        with self._locked():
            self._store.state.uploaded = True
            self._store.save()
            taken = self._take_in(path, upload.parts)
            if taken and upload.shallow is not None:
                self._set_shallow(upload.shallow)
        transfer.send(stream, Offset(upload.size) if taken else Unknown())

    def _check_room(self, size: int, growth: int) -> None:
        limits = self.limits
        if size > limits.folder_bytes + limits.history_bytes:
            raise ActpError(f"{size >> 20:,} MiB is more than a copy takes at once.")
        if limits.copy_bytes is not None and self.size() + growth > limits.copy_bytes:
            raise ActpError(
                f"This copy may use {limits.copy_bytes >> 20:,} MiB, and has no room for "
                f"{size >> 20:,} MiB more. Remove some copies with `actp copies`."
            )

    def _check_growth(self, changes: list[Change]) -> None:
        """A small pack can hold large files."""
        if self.limits.copy_bytes is not None:
            sizes = self._store.sizes(e.oid for c in changes for e in (c.old, c.new) if e)
            growth = sum(sizes.get(change.new.oid, 0) for change in changes if change.new)
            growth -= sum(sizes.get(change.old.oid, 0) for change in changes if change.old)
            if growth > transfer.INLINE_BYTES:
                self._check_room(growth, growth)

    def _set_shallow(self, commits: list[str]) -> None:
        self._store.update_shallow(commits)
        if self._store.state.position:
            self._dot_git.set_shallow()

    def _answer(self, stream: Stream, request: Request) -> None:
        if request.format != FORMAT or request.size > transfer.INLINE_BYTES:
            raise ActpError("The two machines' versions of actp differ too much. Upgrade both.")
        data = transfer.read_exactly(stream, request.size)
        outgoing = None
        with self._locked():
            reply = self._handle(request, data)
            if isinstance(reply, Reply):
                outgoing = self._pack_reply(request, reply)
                reply = replace(reply, size=outgoing.stat().st_size if outgoing else 0)
        try:
            transfer.send(stream, reply, outgoing)
        finally:
            if outgoing:
                outgoing.unlink(missing_ok=True)
        if request.receive and isinstance(reply, Reply):  # no prompt waits for this request
            with self._locked():
                self._prune_if_due()

    def _pack_reply(self, request: Request, reply: Reply) -> Path | None:
        """Writes the reply's pack outside the scratch folder, which the next call empties."""
        pack = packs.spool(self._store, self._pack_builder(request, reply))
        return pack and pack.rename(self._store.path / "transfers" / f"reply-{reply.name}")

    def _handle(self, request: Request, data: bytes) -> Reply | Unknown:
        state = self._store.state
        if state.base and not self.folder.exists():
            state.base = None
            state.name = secrets.token_hex(8)
        if request.copy not in ("", state.name) or not (state.base or request.tree):
            return Unknown()
        if request.client == state.client and request.serial <= state.serial:
            raise ActpError("A newer request has overtaken this one.")
        state.client = request.client
        state.serial = request.serial
        if data:
            pack = self._store.scratch / "incoming"
            pack.write_bytes(data)
            if not self._take_in(pack, []):
                return Unknown()
        if request.tree and not self._store.holds(request.tree):
            return Unknown()
        self._acknowledge(request)
        if request.tree and not state.base:
            self._store.update_shallow([*request.shallow, *_commits(request.position)])
            self._create(request.tree, request.position)
            request = replace(request, receive=request.take)  # no agent has been here yet
        elif request.tree:
            self._merge(request, request.tree)
        return self._reply(request)

    def _take_in(self, pack: Path, parts: list[int]) -> bool:
        try:
            packs.import_parts(self._store, pack, parts)
        except (GitFailed, FileNotFoundError):
            return False
        return True

    def _acknowledge(self, request: Request) -> None:
        state = self._store.state
        if not request.ack or not state.reply or request.ack.reply != state.reply.name:
            return
        if request.ack.base and state.reply.tree and self._store.holds(request.ack.base):
            state.base = request.ack.base
            state.turns = []
        reported = set(state.reply.conflicts)
        state.conflicts = [conflict for conflict in state.conflicts if conflict not in reported]
        if request.ack.forwarded and state.shown and state.reply.head:
            state.shown = self._fast_forwarded(state.shown, state.reply.head)
        if request.ack.kept:
            state.kept = state.reply.tree
        if request.ack.commits:
            state.heads = [head for head in state.heads if head not in state.reply.heads]
            self._note_returned(*state.reply.heads)
            state.offered = state.reply.head or state.offered
        state.reply = None

    def _fast_forwarded(self, old: Position, head: Head) -> Position:
        """The position after the user's branch has been fast-forwarded to `head`.

        The user's index moved with the branch. That must not reset what the agent has staged.
        """
        store = self._store
        changes = store.changes(store.tree_of(old.head.commit), store.tree_of(head.commit))
        staged = store.edit(old.staged, {change.path: change.new for change in changes})
        return replace(old, head=head, staged=staged)

    def _note_returned(self, *heads: Head) -> None:
        state = self._store.state
        commits = [head.commit for head in heads if head.commit not in (None, *state.returned)]
        state.returned = [*state.returned, *filter(None, commits)][-RETURNED_COMMITS:]

    def _merge(self, request: Request, tree: str) -> None:
        """Merges the client's tree into the folder. If the user has moved to another branch, the
        agent's work is put aside, and work that was put aside there is brought out again."""
        store = self._store
        state = store.state
        assert state.base
        start = state.base
        old_place = place_of(state.position)
        new_place = place_of(request.position)
        moved = old_place != new_place and state.position and request.position
        if moved and (start := self._snapshot()) != state.base:
            state.parked[old_place] = Parked(state.base, start)
        target = tree
        for place in [p for p in state.parked if request.take or p == new_place]:
            parked = state.parked.pop(place)
            changes = store.changes(parked.base, target)
            target = merge_into_tree(store, parked.tree, changes, state.conflicts)
        changes = store.changes(start, target)
        self._check_growth(changes)
        pushed = (state.base, tree)
        state.base = tree
        state.reply = None
        state.position = request.position
        self._applier.apply(changes)
        self._marks.note_push(*pushed)
        if state.position and state.position != state.shown:
            self._reposition(state.shown, state.position, request.shallow)

    def _reposition(self, old: Position | None, new: Position, shallow: list[str]) -> None:
        """Makes the agent's Git show what the user's shows. Its own commits are kept first."""
        state = self._store.state
        head = self._head()
        if not head:
            self._dot_git.create()
        self._dot_git.set_author(new.author)
        moved = not old or old.head != new.head or not head
        if moved:
            self._set_shallow([*shallow, *_commits(new)])
            self._note_returned(*([old.head] if old else []))
            replaced = Head(self._dot_git.branch(new.head.branch), new.head.branch)
            for own in filter(None, (head, replaced)):
                if own.commit and own not in state.heads and not self._client_has(own.commit):
                    self._dot_git.import_objects()
                    state.heads += [own] if self._store.holds(own.commit) else []
            self._store.save()
            self._dot_git.set_head(new.head)
            head = new.head
        if head == new.head and (moved or not old or old.staged != new.staged):
            assert state.base
            self._stage(self._dot_git, new.staged, state.base)
        state.shown = new

    def _reply(self, request: Request) -> Reply:
        state = self._store.state
        reply = Reply(state.name, secrets.token_hex(8), waiting=list(state.parked))
        if request.receive:
            state.turns = list(dict.fromkeys([*state.turns, *self.new_turns()]))[-MOST_TURNS:]
            reply.turns = state.turns
            tree = self._snapshot()
            if request.take or place_of(request.position) == place_of(state.position):
                reply.base = state.base
                reply.tree = tree
            elif tree != state.base:
                reply.waiting.append(place_of(state.position))
            reply.left_out = dict(islice(self._left_out.items(), NAMED_OMISSIONS))
            if request.position:
                reply.head = self._head()
            elif self._dot_git.head():
                reply.left_out[".git"] = NO_REPOSITORY
            if reply.head and self._is_news(reply.head):
                reply.heads.append(reply.head)
            if request.position and (stash := self._dot_git.stash()):
                reply.heads += self._new_tips([stash])  # it may hold the user's uncommitted edits
        reply.heads += [head for head in state.heads if head not in reply.heads]
        if request.take and request.position:
            reply.heads += self._other_branches(reply.heads)
        reply.heads = reply.heads[:MOST_HEADS]
        reply.conflicts = state.conflicts[:MOST_CONFLICTS]
        state.reply = reply
        named = pruning.names_in(to_json([request.holds, request.ack, request.tree, reply]))
        state.recent = list(dict.fromkeys([*named, *state.recent]))[:RECENT_OBJECTS]
        state.uploaded = False
        self._store.save()
        packs.repack_if_due(self._store)
        return reply

    def _pack_builder(self, request: Request, reply: Reply) -> PackBuilder:
        store = self._store
        builder = PackBuilder(store, partial=bool(reply.heads))
        if reply.base and reply.tree:
            if reply.base not in request.trees:
                held = store.present(request.trees)
                builder.add_tree(reply.base, next((t for t in request.trees if t in held), None))
            builder.add_tree(reply.tree, reply.base)
        wanted = [*reply.heads, *([reply.head] if request.take and reply.head else [])]
        if commits := [head.commit for head in wanted if head.commit]:
            builder.add_commits(commits, [*store.present(request.commits), reply.tree])
        for conflict in reply.conflicts:
            if conflict.agent:
                builder.add_object(conflict.agent.oid)
        return builder


def _commits(position: Position | None) -> list[str]:
    return [position.head.commit] if position and position.head.commit else []


def _remove_abandoned(folder: Path, spare: Path) -> None:
    with suppress(OSError):
        others = sorted(set(folder.iterdir()) - {spare}, key=os.path.getmtime, reverse=True)
        for path in others[PARTIAL_UPLOADS:]:
            path.unlink()
