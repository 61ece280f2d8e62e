"""Takes in a server's reply, of which nothing is trusted."""

import os
import secrets
import shutil
import time
from contextlib import suppress

from msgspec.structs import replace

from actp.checkout.apply import UNDO_TURNS, Applier
from actp.checkout.disk import is_safe
from actp.checkout.git import GitFailed, encode
from actp.checkout.records import (
    MOST_CONFLICTS,
    MOST_HEADS,
    MOST_TURNS,
    Ack,
    Change,
    Conflict,
    Entry,
    Head,
    Label,
    Outcome,
    Peer,
    Position,
    Reply,
    Taken,
    place_of,
)
from actp.checkout.selection import IGNORED, SKIPPED, Selection
from actp.checkout.store import Store
from actp.errors import ActpError

KNOWN_TREES = 20
SAVED_CONFLICTS = 200  # more are kept only for a while
CONFLICT_SECONDS = 30 * 86400


def remember_tree(store: Store, tree: str) -> None:
    store.state.trees = list(dict.fromkeys([tree, *store.state.trees]))[:KNOWN_TREES]


class Receiver:
    def __init__(self, store: Store, selection: Selection, peer: Peer, reply: Reply) -> None:
        self._store = store
        self._selection = selection
        self._repository = selection.repository
        self._peer = peer
        self._reply = reply
        self.outcome = Outcome(
            left_out={p: f"{why}, in the copy" for p, why in reply.left_out.items()},
            incomplete=bool(reply.left_out.keys() - {".git"}),
        )

    def merge(self, position: Position | None, label: Label, apply: bool, take: bool) -> None:
        """Commits are parked first, since the acknowledgement is stored with the files."""
        reply = self._reply
        refs = self._park_commits()
        self._store.state.conflicts += reply.conflicts[:MOST_CONFLICTS]
        waiting = list(reply.waiting)
        if not take and place_of(position) != place_of(self._peer.position):
            apply = False
            if reply.tree != reply.base:
                waiting.append(place_of(self._peer.position) or "this folder")
        self._peer.ack = Ack(reply.name, commits=len(refs) == len(reply.heads))
        if apply and reply.base and reply.tree:
            self._apply(reply.base, reply.tree, label, all_commits=len(refs) == len(reply.heads))
            if reply.head in refs and self._fast_forward(reply.head, refs[reply.head]):
                del refs[reply.head]
                self._peer.ack = replace(self._peer.ack, forwarded=True)
        self.outcome.refs = list(refs.values())
        if waiting:
            self.outcome.held = (place_of(self._peer.position) or "this folder") in waiting
            self.outcome.waiting = (
                f"The agent's work on {', '.join(waiting)[:200]} waits, since you have moved on. "
                "It arrives when you go back, or with `actp take`."
            )
        self._store.save()

    def merge_fork(self, label: Label) -> None:
        """The folder remembers what it has taken, and the fork's base never moves. So work that
        was undone, or that went into another folder, can be taken again."""
        reply = self._reply
        peer = self._peer
        if not reply.base or not reply.tree:
            raise ActpError("The server sent none of the copy's files.")
        earlier = peer.taken
        if earlier:
            base = earlier.retry_from if earlier.tree == reply.tree else earlier.tree
        else:
            base = reply.base
            self._check_same_project(base)
        refs = self._park_commits()
        changes, merged = self._permitted(base, reply.tree)
        if base == reply.tree != reply.base:
            self.outcome.waiting = (
                "This folder has taken that work before. To get it again, add `--branch NAME`."
            )
        before_earlier = earlier if peer.undone else peer.taken_before
        peer.undone = False
        peer.taken_before = earlier
        peer.taken = Taken(merged, retry_from=base)
        self.outcome.changed = write(self._store, self._selection, changes, label)
        if not self.outcome.changed:  # `undo` still means the take before
            peer.taken_before = before_earlier
        if not self._store.state.conflicts:
            peer.taken = Taken(merged, retry_from=merged)
        is_whole = peer.taken.retry_from == reply.tree
        peer.ack = Ack(reply.name, kept=is_whole, commits=len(refs) == len(reply.heads))
        self.outcome.refs = list(refs.values())
        self._store.save()

    def _check_same_project(self, base: str) -> None:
        theirs = self._store.listing(base)
        ours = self._store.listing(self._selection.snapshot())
        if theirs and theirs.keys().isdisjoint(ours):
            raise ActpError(
                "This folder has none of the files that the session started from. "
                "Run this in that project's folder."
            )

    def _apply(self, base: str, tree: str, label: Label, all_commits: bool) -> None:
        changes, merged = self._permitted(base, tree)
        self._peer.ack = Ack(self._reply.name, merged, tree, commits=all_commits)
        if changes:
            self._note_turns(label)
        self.outcome.changed = write(self._store, self._selection, changes, label)

    def _note_turns(self, label: Label) -> None:
        known = self._peer.turns
        turns = {turn[:100] for turn in [*known.pop(label.turn, ()), *self._reply.turns]}
        known[label.turn] = sorted(turns)[:MOST_TURNS]
        self._peer.turns = dict(list(known.items())[-UNDO_TURNS:])

    def _permitted(self, base: str, tree: str) -> tuple[list[Change], str]:
        """The changes that may be written here, and the tree that they make of `base`."""
        store = self._store
        changes = store.changes(base, tree)
        if changes:
            self._selection.snapshot()
            self.outcome.refused |= self._selection.refusals(changes)
        refused = {c.path: c.old for c in changes if c.path in self.outcome.refused}
        self._note_refused([change for change in changes if change.path in refused])
        changes = [change for change in changes if change.path not in refused]
        merged = store.edit(tree, {p: entry for p, entry in refused.items() if is_safe(p)})
        if not all(map(is_safe, refused)):
            merged = store.edit(base, {change.path: change.new for change in changes})
        remember_tree(store, merged)
        return changes, merged

    def _note_refused(self, changes: list[Change]) -> None:
        """Ignored files are told of only once, since builds rewrite them."""
        peer = self._peer
        edits = (change for change in changes if self.outcome.refused[change.path] != IGNORED)
        versions = {change.path: change.new.oid[:12] if change.new else "" for change in edits}
        for path, _ in versions.items() - peer.refused_versions.items():
            peer.told_refused.pop(path, None)
        peer.refused_versions = versions

    def _park_commits(self) -> dict[Head, str]:
        return {head: ref for head in self._reply.heads[:MOST_HEADS] if (ref := self._park(head))}

    def _park(self, head: Head) -> str | None:
        if not self._repository or not head.commit:
            return None
        try:
            self._repository.export(head.commit)
            return self._repository.park(head)
        except GitFailed as error:
            self.outcome.refused[f"commit {head.commit[:10]}"] = f"cannot be brought here: {error}"
            return None

    def _fast_forward(self, head: Head, ref: str) -> bool:
        sent = self._peer.position
        if not self._repository or not sent or not head.commit or self._store.state.conflicts:
            return False
        if not head.branch or head.branch != sent.head.branch or self._repository.is_busy():
            return False
        if sent.head.commit and not self._store.is_ancestor(sent.head.commit, head.commit):
            return False
        # A commit must not make Git track, and so make us send, a file that was kept back.
        changes = self._store.changes(*map(self._store.tree_of, (sent.head.commit, head.commit)))
        self._selection.snapshot()
        if self._selection.refusals(changes) or self._selection.withheld_from_commits(changes):
            return False
        if not self._repository.fast_forward(sent.head, head.commit, ref):
            return False
        self._peer.position = replace(sent, head=head)
        self.outcome.fast_forwarded = head.commit
        return True

    def make_branch(self, name: str) -> None:
        """The agent's commits, and one more for what it left uncommitted."""
        store = self._store
        reply = self._reply
        assert self._repository
        if not reply.tree or not reply.head:
            raise ActpError("The copy has no repository. Take its work without --branch.")
        if reply.waiting:
            self.outcome.waiting = (
                f"The agent's work on {', '.join(reply.waiting)[:200]} was put aside when you "
                "moved on. Go back there, or take it without --branch."
            )
            if reply.tree == reply.base and not reply.heads:
                raise ActpError(self.outcome.waiting)
        commit = reply.head.commit
        start = store.tree_of(commit)
        tree = store.edit(start, self._uncommitted(start, reply.base or start, reply.tree))
        if tree != start or not commit:
            who = self._repository.identity()
            parent = f"parent {commit}\n" if commit else ""
            text = f"tree {tree}\n{parent}author {who}\ncommitter {who}\n\nUncommitted work\n"
            commit = store.write(encode(text), "commit")
        self._repository.export(commit)
        self._repository.create_branch(name, commit)
        self.outcome.refs = [f"refs/heads/{name}"]
        store.state.conflicts += reply.conflicts[:MOST_CONFLICTS]
        all_commits = reply.heads in ([], [reply.head])
        self._peer.ack = Ack(reply.name, kept=not self.outcome.refused, commits=all_commits)
        store.save()

    def _uncommitted(self, start: str, base: str, tree: str) -> dict[str, Entry | None]:
        """What `git add` would take of the changes since `start`. The agent began from `base`,
        which for a workspace has the files just as they were on its disk."""
        selection = self._selection
        changes = self._store.changes(start, tree)
        edited = {change.path: change.old for change in self._store.changes(base, tree)}
        private = selection.withheld_from_commits(changes)
        private |= selection.withheld(c.path for c in changes if not c.old and c.path not in edited)
        edits = {}
        for change in changes:
            path = change.path
            is_skipped = self._store.state.frozen.get(path) == SKIPPED
            if path not in private or (is_skipped and edited.get(path, ...) == change.old):
                edits[path] = selection.as_added(change, is_edited=path in edited)
            elif path in edited:
                self.outcome.refused[path] = "must not be committed as the copy has it"
        return edits


def write(store: Store, selection: Selection, changes: list[Change], label: Label) -> list[str]:
    pinned = selection.pin(changes)
    selection.remember_modes(changes)
    applier = Applier(store, selection.disk, incoming_wins=False)
    written = applier.apply(changes, label, selection.convert)
    if pinned:
        selection.unpin()
    return sorted(change.path for change in written)


def report_conflicts(store: Store) -> list[Conflict]:
    """Saves the agent's side of each as a file."""
    reported = []
    conflicts = dict.fromkeys(store.state.conflicts)
    sizes = store.sizes(conflict.agent.oid for conflict in conflicts if conflict.agent)
    room = store.limits.folder_bytes  # a small pack can hold large files
    for conflict in conflicts:
        saved = ""
        if conflict.agent and sizes.get(conflict.agent.oid, room + 1) <= room:
            room -= sizes[conflict.agent.oid]
            name = conflict.path.rpartition("/")[2]
            name = name if is_safe(name) and name[0] != "." else f"file-{secrets.token_hex(2)}"
            path = store.path / "conflicts" / conflict.agent.oid[:12] / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(ActpError):  # it is no file, and must not fail every later call
                path.write_bytes(store.read(conflict.agent.oid))
                saved = str(path)
        reported.append(replace(conflict, saved=saved))
    store.state.conflicts = []
    return reported


def forget_old_conflicts(store: Store) -> None:
    for folder in sorted(store.path.glob("conflicts/*"), key=os.path.getmtime)[:-SAVED_CONFLICTS]:
        if folder.stat().st_mtime < time.time() - CONFLICT_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
