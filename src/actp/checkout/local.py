"""The client's end: the user's folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from actp.checkout import packs, pruning, transfer
from actp.checkout.apply import Applier, undo_log
from actp.checkout.merge import merge_into_tree, reverse
from actp.checkout.packs import PackBuilder
from actp.checkout.receiving import (
    Receiver,
    forget_old_conflicts,
    remember_tree,
    report_conflicts,
    write,
)
from actp.checkout.records import (
    EMPTY_TREE,
    FORMAT,
    Applied,
    Change,
    Holdings,
    Label,
    Limits,
    Offset,
    Outcome,
    Peer,
    Position,
    Reply,
    Request,
    Unknown,
    Upload,
)
from actp.checkout.repository import KNOWN_COMMITS, RECENT_COMMITS
from actp.checkout.selection import Selection
from actp.checkout.store import Store
from actp.checkout.transfer import Progress, Stream
from actp.errors import ActpError

SHARED = "here"  # the name of the copy that the folder's sessions share
KNOWN_FORKS = 50
TOLD_PATHS = 50_000  # that are remembered, so as to name each once


class _Call(NamedTuple):
    stream: Stream
    copy: str
    send: bool
    receive: bool
    take: bool = False
    progress: Progress | None = None


class Checkout:
    """`store` is a directory outside the folder, for this folder and one server. `pins` is a file
    that all of the folder's stores share."""

    def __init__(
        self, folder: Path, store: Path, limits: Limits | None = None, pins: Path | None = None
    ) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._store = Store(Path(os.path.realpath(store)), limits or Limits())
        self._pins = pins or self._store.path / "pins.json"
        self._cached: Selection | None = None
        if Path(os.path.realpath(Path.home())).is_relative_to(self.folder):
            raise ActpError(f"{self.folder} holds all your files. Change to a project's folder.")
        if self._store.path.is_relative_to(self.folder):
            raise ActpError(f"{self.folder} holds actp's own files. Change to a project's folder.")

    @contextmanager
    def _locked(self) -> Iterator[Selection]:
        with self._store.locked():
            if not self._cached or self._cached.is_stale():
                self._cached = Selection(self.folder, self._store, self._pins)
            Applier(self._store, self._cached.disk, incoming_wins=False).recover()
            yield self._cached

    def check(self) -> dict[str, str]:
        """Takes a snapshot. Returns all that would be left out, with why."""
        with self._locked() as selection:
            selection.snapshot()
            return selection.left_out

    def keep_folder(self, path: str) -> None:
        """Keeps a subfolder in which a session starts, even when its last file goes."""
        with self._locked():
            self._store.keep_folder(path)

    def sync(
        self,
        stream: Stream,
        *,
        send: bool = True,
        receive: bool = True,
        label: Label | None = None,
        copy: str = SHARED,
        progress: Progress | None = None,
    ) -> Outcome:
        """After any failure it can be called again, on a new stream."""
        return self._sync(_Call(stream, copy, send, receive, progress=progress), label or Label())

    def take(
        self, stream: Stream, *, session: str = "", copy: str = SHARED, branch: str | None = None
    ) -> Outcome:
        """Applies a copy's work, whichever branch it was done on. With `branch`, makes that
        branch instead, and leaves the folder as it is."""
        if branch is None:
            call = _Call(stream, copy, send=copy == SHARED, receive=True, take=True)
            return self._sync(call, Label(session, f"take {secrets.token_hex(4)}"))
        call = _Call(stream, copy, send=False, receive=True, take=True)
        with self._locked() as selection:
            if not selection.repository:
                raise ActpError(f"{self.folder} is no Git repository, so it has no branches.")
            selection.repository.check_new_branch(branch)
            reply = self._exchange(call, selection)[0]
            receiver = Receiver(self._store, selection, self._peer(copy), reply)
            receiver.make_branch(branch)
            self._confirm(call, selection)
            return self._finish(call, selection, receiver.outcome)

    def _sync(self, call: _Call, label: Label) -> Outcome:
        with self._locked() as selection:
            reply, position = self._exchange(call, selection)
            receiver = Receiver(self._store, selection, self._peer(call.copy), reply)
            if call.take and call.copy != SHARED:
                receiver.merge_fork(label)
            else:
                if reply.tree != reply.base:  # the user may have moved while we waited
                    moved = self._position(selection)
                    call = call._replace(take=call.take and moved == position)
                    position = moved
                receiver.merge(position, label, apply=call.receive, take=call.take)
            if call.take:
                self._confirm(call, selection)
            return self._finish(call, selection, receiver.outcome)

    def confirm(self, stream: Stream) -> None:
        """For a client that quits. Otherwise the next `sync` does this."""
        with self._locked() as selection:
            self._confirm(_Call(stream, SHARED, send=False, receive=False), selection)

    def _confirm(self, call: _Call, selection: Selection) -> None:
        """Tells the server at once that its work has arrived, so that the copy may be removed."""
        peer = self._peer(call.copy)
        with suppress(ActpError, ConnectionError):
            self._ask(call._replace(receive=False, take=False), selection, None, peer.position)

    def _finish(self, call: _Call, selection: Selection, outcome: Outcome) -> Outcome:
        state = self._store.state
        peer = self._peer(call.copy)
        outcome.left_out |= selection.left_out if call.send else {}
        if not call.take:
            outcome.left_out = _news(outcome.left_out, peer.told_left_out)
            outcome.refused = _news(outcome.refused, peer.told_refused)
        outcome.conflicts = report_conflicts(self._store)
        outcome.history_wanted = call.send and (state.history_cut or peer.lacks_history)
        self._store.save()
        packs.repack_if_due(self._store)
        if call.receive and pruning.is_due(self._store):  # no prompt waits for this call
            self._prune()
        return outcome

    def _prune(self) -> None:
        peers = self._store.state.peers
        for name in [name for name in peers if name != SHARED][:-KNOWN_FORKS]:
            del peers[name]
        self._store.save()
        forget_old_conflicts(self._store)
        pruning.prune(self._store)

    def _peer(self, copy: str) -> Peer:
        return self._store.state.peers.setdefault(copy, Peer())

    def _position(self, selection: Selection) -> Position | None:
        if not (repository := selection.repository):
            return None
        staged = self._store.state.staged or EMPTY_TREE
        return Position(repository.head(), staged, repository.is_rebasing(), repository.author)

    def _exchange(self, call: _Call, selection: Selection) -> tuple[Reply, Position | None]:
        tree = selection.snapshot() if call.send or call.take else None
        position = self._position(selection)
        if tree and selection.repository and position and position.head.commit:
            selection.repository.import_commit(position.head.commit)
        if tree:
            remember_tree(self._store, tree)
        for _ in range(2):
            if reply := self._ask(call, selection, tree if call.send else None, position):
                return reply, position
            self._store.state.peers[call.copy] = Peer(ack=self._peer(call.copy).ack)
            if not call.send and call.copy == SHARED:  # a fork may have been made anew
                break
        self._store.save()
        raise ActpError("The server no longer has this copy.")

    def _ask(
        self, call: _Call, selection: Selection, tree: str | None, position: Position | None
    ) -> Reply | None:
        """Returns None if the server lacks what the request builds on."""
        store = self._store
        peer = self._peer(call.copy)
        if tree and peer.upload and not self._resume_upload(call, peer):
            return None
        builder, holds = self._pack_builder(peer, tree, position, selection.partial)
        pack, parts = packs.spool_in_parts(store, builder)
        if pack and (parts or pack.stat().st_size > transfer.INLINE_BYTES):
            peer.upload = Upload(secrets.token_hex(8), pack.stat().st_size, parts=parts)
            peer.will_hold = holds
            pack.replace(self._upload_file(call.copy))
            store.save()
            pack = None
            if not self._resume_upload(call, peer):
                return None
        store.state.serial += 1
        store.save()
        transfer.send(call.stream, self._request(call, tree, position, pack), pack)
        reply = transfer.answer(call.stream)
        if not isinstance(reply, Reply):
            return None
        self._take_in(call.stream, reply.size)
        peer.copy = reply.copy
        peer.holds = holds
        if tree:
            peer.position = position
        return reply

    def _request(
        self, call: _Call, tree: str | None, position: Position | None, pack: Path | None
    ) -> Request:
        state = self._store.state
        peer = self._peer(call.copy)
        return Request(
            format=FORMAT,
            copy=peer.copy,
            client=state.name,
            serial=state.serial,
            ack=peer.ack,
            tree=tree,
            position=position,
            shallow=self._store.shallow,
            receive=call.receive,
            take=call.take,
            trees=state.trees if call.take else state.trees[:3],
            commits=state.commits if call.take else state.commits[:3],
            size=pack.stat().st_size if pack else 0,
            holds=peer.holds,
        )

    def _pack_builder(
        self, peer: Peer, tree: str | None, position: Position | None, partial: bool
    ) -> tuple[PackBuilder, Holdings]:
        ack = peer.ack
        # The server chose the entries that stand in for refused changes, so some may be absent.
        builder = PackBuilder(self._store, partial or bool(ack and ack.base != ack.tree))
        holds = peer.holds
        if ack and ack.base and peer.copy:
            builder.add_tree(ack.base, ack.tree)
            holds = replace(holds, tree=ack.base)
        if not tree:
            return builder, holds
        builder.add_tree(tree, holds.tree)
        holds = replace(holds, tree=tree)
        if ack and ack.base and not peer.copy:
            builder.add_tree(ack.base, tree)
        if position:
            builder.add_tree(position.staged, holds.staged or tree)
            holds = replace(holds, staged=position.staged)
        if position and (commit := position.head.commit) and commit not in holds.commits:
            self._add_commits(builder, peer, commit, [tree, position.staged])
            holds = replace(holds, commits=(commit, *holds.commits)[:KNOWN_COMMITS])
        return builder, holds

    def _add_commits(self, builder: PackBuilder, peer: Peer, commit: str, trees: list[str]) -> None:
        """Adds the new commits if they build on what the copy has. Otherwise, only the newest."""
        held = peer.holds.commits
        new, edges = packs.new_commits(self._store.git, commit, held, RECENT_COMMITS + 1)
        if held and len(new) <= RECENT_COMMITS and (not peer.lacks_history or edges <= set(held)):
            builder.add_commits([commit], [*held, *trees])
        else:
            builder.add_commits([commit], trees, "--max-count=1")
            peer.lacks_history |= self._store.has_parents(commit)

    def _upload_file(self, copy: str) -> Path:
        return self._store.path / "transfers" / copy.encode().hex()[:200]

    def _resume_upload(self, call: _Call, peer: Peer) -> bool:
        assert peer.upload
        path = self._upload_file(call.copy)
        try:
            done = not path.exists() or _upload(call.stream, peer.upload, path, call.progress)
        except transfer.Declined:
            path.unlink()  # the user may make the folder smaller, so it is not offered again
            raise
        if done and path.exists():
            peer.holds = peer.will_hold
        peer.upload = None
        self._store.save()
        path.unlink(missing_ok=True)
        return done

    def _take_in(self, stream: Stream, size: int) -> None:
        limits = self._store.limits
        if size > limits.folder_bytes:
            raise ActpError(f"The server offers {size >> 20:,} MiB, which is past the limit.")
        if size:
            path = self._store.scratch / "incoming"
            transfer.receive_file(stream, path, size)
            with path.open("rb") as file:
                packs.import_pack(self._store, file)

    def send_history(
        self, stream: Stream, *, copy: str = SHARED, progress: Progress | None = None
    ) -> None:
        """Sends the branch's older commits. Other calls can go on while they travel."""
        store = self._store
        with self._locked() as selection:
            peer = self._peer(copy)
            commit = peer.position.head.commit if peer.position else None
            if not commit or not (store.state.history_cut or peer.lacks_history):
                return
            path = self._pack_history(selection, peer, commit)
            upload = Upload(_checksum(path), path.stat().st_size, store.shallow)
            before = (peer.copy, peer.holds.commits)
        try:
            done = _upload(stream, upload, path, progress)
        except FileNotFoundError:  # another window has finished sending it
            return
        with self._locked():
            peer = self._peer(copy)
            if done and before == (peer.copy, peer.holds.commits):
                peer.lacks_history = False
            whole = done and before[0] == peer.copy and commit == store.state.whole_history
            peer.whole_history = commit if whole else None
            store.save()
            path.unlink(missing_ok=True)

    def _pack_history(self, selection: Selection, peer: Peer, commit: str) -> Path:
        store = self._store
        if store.state.history_cut and selection.repository:
            selection.repository.import_history(commit)
            peer.lacks_history = True
            store.save()
        path = store.path / "transfers" / f"history-{peer.copy}-{commit}"
        for stale in set(path.parent.glob("history-*")) - {path}:
            with suppress(OSError):
                stale.unlink()
        if not path.exists():
            builder = PackBuilder(store, selection.partial)
            builder.add_commits([commit], [peer.holds.staged, peer.whole_history])
            builder.add_object(commit)
            pack = packs.spool(store, builder)
            assert pack
            pack.replace(path)
        return path

    def undo(self, session: str = "", copy: str = SHARED) -> Outcome:
        """Takes back the session's last turn, `take` or `undo`. Later edits are kept."""
        with self._locked() as selection:
            records = [r for r in undo_log(self._store) if r.label.session == session]
            if not records:
                raise ActpError("This session has changed nothing here that can be undone.")
            last = [record for record in records if record.label == records[-1].label]
            changes = reverse(self._combine(last))
            turn = last[0].label.turn
            is_redo = turn.startswith("undo ")
            label = Label(session, f"{'redo' if is_redo else 'undo'} {secrets.token_hex(4)}")
            peer = self._peer(copy)
            peer.set_undone(True)  # until the folder is known to have all of the work again
            if copy != SHARED:
                peer.ack = None  # it says that this folder has the work
            outcome = Outcome(changed=write(self._store, selection, changes, label))
            outcome.conflicts = report_conflicts(self._store)
            outcome.turns = len(peer.turns.get(turn, ()))
            outcome.redone = is_redo
            peer.set_undone(not is_redo or bool(outcome.conflicts))
            self._store.save()
            return outcome

    def diff(self, session: str = "", stat: bool = False) -> bytes:
        """What the session has changed in this folder. It needs no server."""
        with self._locked():
            store = self._store
            changes = self._combine([r for r in undo_log(store) if r.label.session == session])
            before = store.edit(None, {change.path: change.old for change in changes})
            after = store.edit(None, {change.path: change.new for change in changes})
            return store.patch(before, after, stat)

    def _combine(self, records: list[Applied]) -> list[Change]:
        """One change for each file. What others changed between the records is on both sides."""
        combined: dict[str, Change] = {}
        for change in (change for record in records for change in record.changes):
            first = combined.get(change.path, Change(change.path, change.old, change.old))
            old = first.old
            if first.new != change.old:
                tree = self._store.edit(None, {"file": old})
                between = [Change("file", first.new, change.old)]
                tree = merge_into_tree(self._store, tree, between, [])
                old = self._store.find(tree, ["file"]).get("file")
            combined[change.path] = Change(change.path, old, change.new)
        return [change for change in combined.values() if change.old != change.new]


def _news(reasons: dict[str, str], told: dict[str, str]) -> dict[str, str]:
    news = {path: why for path, why in reasons.items() if told.get(path) != why}
    if len(told) < TOLD_PATHS:
        told |= news
    return news


def _checksum(pack: Path) -> str:
    with pack.open("rb") as file:
        file.seek(-20, os.SEEK_END)
        return file.read().hex()


def _upload(stream: Stream, upload: Upload, path: Path, progress: Progress | None) -> bool:
    transfer.send(stream, upload)
    start = transfer.answer(stream)
    if not isinstance(start, Offset):
        return False
    transfer.send_file(stream, path, min(start.offset, upload.size), progress)
    return not isinstance(transfer.answer(stream), Unknown)
