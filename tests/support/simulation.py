"""The real hub, journal and bridges among simulated clients and agents, where any step can fail.

cd tests; python -m support.simulation 5000    runs that many seeds
"""

import asyncio
import io
import itertools
import random
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

from actp.config.schema import Agent, ServerSettings, Token, Workspace
from actp.core import states
from actp.core.folders import Found
from actp.core.policy import Rules
from actp.core.tables import MAX_ID
from actp.server.engine import Engine
from actp.server.hub import Hub
from actp.store.journal import Unwritable, encode_record
from actp.store.steps import StepJournal, read_log

from .simulated_peers import Editor, Process
from .simulated_streams import small_limits

USERS = ("ann", "ann", "ann", "bob", "bob")
FAULTY_STEPS = 800


class BadLog(io.BytesIO):
    """Now and then a write is torn, or the file cannot be emptied."""

    def write(self, data):
        self.seek(0, io.SEEK_END)
        return super().write(data[: len(data) // 2] if self.fails("torn", 0.03) else data)

    def truncate(self, size):
        if self.fails("not emptied", 0.1):
            raise OSError
        return super().truncate(size)


class BadJournal(StepJournal):
    """On a disk that fails. With `late`, it makes the mistake that the simulation must catch: the
    commit comes after the send."""

    def __init__(self, fails):
        super().__init__(":memory:")
        self._log = BadLog()
        self._log.fails = self.fails = fails
        self.late = False
        self.committed = 0  # bytes of the log

    def _store(self, steps):
        super()._store(steps)
        if self.fails("full", 0.1):
            raise Unwritable("the disk is full")

    def finish(self, how):
        if how == "ROLLBACK" and self.late:
            io.BytesIO.truncate(self._log, self.committed)
        self.committed = self._log.tell()

    def what_a_restart_reads(self):
        rows = self._run("SELECT id, body FROM record UNION ALL SELECT id, body FROM session")
        stored = dict(rows)
        for step in read_log(self._log.getvalue(), self.facts()["log_key"]):
            stored |= step.records
        return {id: body for id, body in stored.items() if body}


class Crash(BaseException):
    pass


class CheckedHub(Hub):
    """Can crash around each commit, and compares memory with the disk after each."""

    def __init__(self, engine, world):
        super().__init__(engine, world.clock)
        self.world = world
        self.soon = []
        self._loop = SimpleNamespace(call_soon=self.soon.append)
        self.threads = []
        self.start_run = world.start_process

    def in_thread(self, work, done):
        looks_up = work.func is self.look_up
        result = {path: Found(path, True) for path in work.args[1]} if looks_up else []
        self.threads.append(lambda: done(result))

    def _commit(self):
        world = self.world
        world.maybe_crash()
        world.committing = True
        try:
            super()._commit()
        finally:
            world.committing = False
        assert not self.damage.done(), f"stored lines were lost: {self.damage.result()}"
        world.maybe_crash()
        world.journal.finish("COMMIT")
        if not self.engine.stalled:
            self.check_memory()

    def check_memory(self):
        board, stored = self.board, self.world.journal.what_a_restart_reads()
        for table in board._tables.values():
            for id, record in table.items():
                assert stored.pop(id, None) == encode_record(record), f"not stored: {record}"
        for id in stored:
            dormant = self.world.journal.by_id(id)
            assert dormant and not dormant.run and not dormant.watchers, "memory lacks a record"
            self.world.outcomes["dormant", True] += 1
        for session in board.sessions.values():
            assert bool(session.run) == (session.state != states.State.STOPPED)
            assert session.state not in states.OPEN or session.state == board.open_state(session)


class World:
    def __init__(self, seed, commit_late=False):
        self.rng, self.now, self.faults = random.Random(seed), 1e9, True
        self.owners, self.announced, self.made = {}, [], 0
        self.chunks, self.prompts, self.outcomes = defaultdict(int), Counter(), Counter()
        agent = Agent(id="a", command="a", max_links=99, spare=seed % 2 == 0)
        server = ServerSettings(
            workspaces=[Workspace("w", "/w")], agents=[agent], reopen_grace=2, prompt_timeout=10
        )
        tokens = {
            u: Token(name=u, hash=u, agents=["*"], workspaces=["*"], max_links=99) for u in USERS
        }
        self.rules = Rules(server, tokens, {"w": "/w"})
        self.journal, self.commit_late = BadJournal(self.disk_fails), commit_late
        if seed % 3 == 0:  # the ids start again from 1 on the way
            with self.journal:
                self.journal.put_fact("reserved_id", MAX_ID - self.rng.randrange(60))
        self.numbers, self.processes, self.committing = itertools.count(), {}, False
        self.editors = [Editor(self, user) for user in USERS]
        self.hub = None

    def clock(self):
        return self.now

    def peers(self):
        return [*self.editors, *self.processes.values()]

    # The server

    def start_server(self):
        self.journal.finish("ROLLBACK")
        self.journal.late = False
        self.hub = CheckedHub(Engine(self.journal, self.rules, self.now, "one boot"), self)
        self.journal.finish("COMMIT")
        self.journal.late = self.commit_late
        for run in self.hub.board.runs.values():
            self.start_process(run)
        self.hub.tick()

    def start_process(self, run):
        process = self.processes.setdefault(run.id, Process(self, run.id))
        process.dead |= run.state == "stopping"
        self.hub.ports[run.id] = process

    def maybe_crash(self):
        if self.faults and self.rng.random() < 0.007:
            self.outcomes["crash", True] += 1
            raise Crash

    def disk_fails(self, how, chance):
        failed = self.committing and self.faults and self.rng.random() < chance
        self.outcomes[how, True] += failed
        return failed

    def finish_loop_turn(self, choice):
        hub = self.hub
        while hub.soon:
            hub.soon.pop()()
        if hub.threads and self.rng.random() < 0.5:
            hub.threads.pop(self.rng.randrange(len(hub.threads)))()
        if choice > 0.95 or (hub.engine.stalled and choice > 0.5):
            hub.tick()
            for editor in self.editors:
                editor.bridge.tick(self.now)

    # The peers

    def disturb(self, peer, choice):
        wire = self.rng.choice(peer.wires())
        if choice < 0.03:
            peer.cut()
        elif choice < 0.05 and wire:
            wire.popleft()
        elif choice < 0.09 and wire:
            wire.append(self.rng.choice(wire))
        elif 0.09 <= choice < 0.10 and isinstance(peer, Process):
            peer.dead = True
        elif 0.09 <= choice < 0.10:
            peer.quit()
        elif choice < 0.4 and isinstance(peer, Editor):
            peer.act(self.rng)

    def step(self, peer):
        choice = self.rng.random()
        self.now += 0.02
        try:
            if self.hub is None:
                self.start_server()
            if self.faults:
                self.disturb(peer, choice)
            if peer in self.peers():
                if isinstance(peer, Process):
                    peer.work()
                elif peer.questions and choice > 0.5:
                    peer.answer()
                peer.carry(self.hub, self.rng)
            self.finish_loop_turn(choice)
        except Crash:
            self.hub = None
            for each in self.peers():
                each.server_died()

    def quiet(self):
        channels = self.hub.engine.channels
        ends = [channels[id] for id in self.hub.ports if id in channels]
        ends += [editor.bridge.channel for editor in self.editors]
        ends += [process.channel for process in self.processes.values()]
        idle = all(editor.is_settled() for editor in self.editors)
        return idle and not self.hub.board.requests and all(c.acked == c.queued for c in ends)

    async def _run(self):
        for _ in range(FAULTY_STEPS):
            self.step(self.rng.choice(self.peers()))
        self.faults = False
        self.step(self.editors[0])
        for peer in self.peers():
            peer.cut()  # a frame lost last of all shows only on a new socket
        for _ in range(500):
            for peer in self.peers():
                self.step(peer)
            if self.quiet():
                break
        assert self.quiet(), "a request was never answered"
        for editor in self.editors:
            for name, seen in editor.seen.items():
                alias = self.hub.board.named("a", name).agent_session_id
                assert seen == self.chunks[alias], "a chunk never came"

    def run(self):
        try:
            with small_limits():
                asyncio.run(self._run())  # the hub wants a loop, though nothing here awaits
        finally:
            self.journal.close()
        return self.outcomes


if __name__ == "__main__":
    totals = Counter()
    for seed in range(int(sys.argv[1])):
        print(f"seed {seed}", end="\r", file=sys.stderr)
        totals += World(seed).run()
    print(f"\nno violation in {sum(totals.values())} events: {dict(totals)}")
