"""The switchboard and the journal among simulated clients and agents, where any step can fail.

python tests/support/simulation.py 5000    runs that many seeds
"""

import io
import json
import random
import sys
from collections import Counter, defaultdict, deque
from contextlib import suppress

from actp.config.schema import Agent, ServerSettings, Token, Workspace
from actp.core import lifecycle
from actp.core.policy import Rules
from actp.server.engine import Engine
from actp.store.journal import Unwritable
from actp.store.steps import StepJournal
from actp.wire.channel import Channel, Gap

USERS = ("ann", "ann", "ann", "bob", "bob")
FAULTY_STEPS = 600
SETUP = {"cwd": "/w", "mcpServers": []}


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


class Crash(Exception):
    pass


class Peer:
    """The far end of a channel, and the frames on their way to and from it."""

    def __init__(self, world, id):
        self.world, self.id, self.channel = world, id, Channel()
        self.connected, self.up, self.down = False, deque(), deque()

    def write(self, **message):
        self.channel.queue(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def read(self):
        batch, ack = self.down.popleft()
        self.channel.acknowledge(ack)
        for line in self.channel.accept(*filter(None, [batch])).splitlines():
            self.handle(json.loads(line))
        self.channel.settle()


def transmit(channel, wire):
    wire.extend((batch, channel.ack()) for batch in iter(channel.take, None))
    if channel.owes_ack():
        wire.append((None, channel.ack()))


class Editor(Peer):
    def __init__(self, world, id, user):
        super().__init__(world, id)
        self.user, self.asked, self.open, self.questions = user, 0, {}, []
        self.seen = {}  # the number of the next chunk, for each session
        self.request("initialize", protocolVersion=1)

    def request(self, method, **params):
        self.asked += 1
        self.open[self.asked] = method, params
        self.write(id=self.asked, method=method, params=params)

    def act(self, rng):
        busy = {params.get("sessionId") for _, params in self.open.values()}
        mine = [name for name in self.seen if name not in busy]
        others = [name for name in self.world.announced if name not in {*self.seen, *busy}]
        choice = rng.random()
        if choice < 0.5 and mine:
            text = f"{self.id}/{self.asked}"
            self.request(
                "session/prompt",
                sessionId=rng.choice(mine),
                prompt=[{"type": "text", "text": text}],
            )
        elif choice < 0.8 and others:
            self.request("session/load", sessionId=rng.choice(others), **SETUP)
        elif choice < 0.85 and self.seen:
            self.write(method="session/cancel", params={"sessionId": rng.choice(list(self.seen))})
        elif len(self.seen) + len(self.open) < 3:
            self.request("session/new", **SETUP)

    def answer(self):
        self.write(
            id=self.questions.pop(0), result={"outcome": {"outcome": "selected", "optionId": "a"}}
        )

    def handle(self, message):
        world, params = self.world, message.get("params", {})
        if "method" not in message:
            assert message["id"] in self.open, "a request was answered twice"
            return self.answered(*self.open.pop(message["id"]), message.get("result"))
        if name := params.get("sessionId"):
            assert world.owners[name] == self.user, "a user saw another's traffic"
        if "id" in message:
            self.questions.append(message["id"])
        elif params.get("update", {}).get("sessionUpdate") == "agent_message_chunk":
            number = int(params["update"]["content"]["text"])
            assert number == self.seen.get(name, 0), "a chunk was lost, repeated or out of order"
            self.seen[name] = number + 1
        return None

    def answered(self, method, params, result):
        world = self.world
        if method == "session/new" and result:
            world.owners[result["sessionId"]] = self.user
            world.announced.append(result["sessionId"])
            self.seen[result["sessionId"]] = 0
        elif method == "session/load" and result is not None:
            assert world.owners[params["sessionId"]] == self.user, "a user loaded another's session"
            self.seen.setdefault(params["sessionId"], 0)
        elif method == "session/load":
            self.seen.pop(params["sessionId"], None)
        elif method == "session/prompt" and result and result["stopReason"] == "end_turn":
            assert world.prompts[params["prompt"][0]["text"]] == 1, "an answered prompt never ran"
        world.outcomes[method, result is not None] += 1


class Process(Peer):
    """An agent under its keeper."""

    def __init__(self, world, id):
        super().__init__(world, id)
        self.turns, self.questions, self.asked, self.dead = [], set(), 0, False

    def handle(self, message):
        world, method, params = self.world, message.get("method"), message.get("params", {})
        name = params.get("sessionId")
        if self.dead or method == "session/cancel":
            return
        if method is None:
            assert message["id"] in self.questions, "a question was answered twice"
            self.questions.remove(message["id"])
            world.outcomes["answer", True] += 1
        elif method == "session/prompt":
            text = params["prompt"][0]["text"]
            world.prompts[text] += 1
            assert world.prompts[text] == 1, "a prompt ran twice"
            self.turns.append(self.turn(name, message["id"]))
        else:
            self.write(id=message["id"], result=self.result(method, name))

    def result(self, method, name):
        world = self.world
        if method == "initialize":
            resume = {"sessionCapabilities": {"resume": {}}} if self.id % 2 else {}
            return {"protocolVersion": 1, "agentCapabilities": {"loadSession": True, **resume}}
        if method == "session/new":
            world.made += 1
            return {"sessionId": f"s{world.made}"}
        for number in range(world.chunks[name]) if method == "session/load" else ():
            self.say(name, number)
        return {}

    def say(self, name, number):
        update = {"sessionUpdate": "agent_message_chunk", "content": {"text": str(number)}}
        self.write(method="session/update", params={"sessionId": name, "update": update})

    def turn(self, name, id):
        for _ in range(self.world.rng.randrange(1, 5)):
            self.say(name, self.world.chunks[name])
            self.world.chunks[name] += 1
            yield
            if self.world.rng.random() < 0.3:
                self.asked = question = self.asked + 1
                self.questions.add(question)
                self.write(
                    id=question, method="session/request_permission", params={"sessionId": name}
                )
                while question in self.questions:
                    yield
        self.write(id=id, result={"stopReason": "end_turn"})

    def work(self):
        if not self.dead:
            self.turns = [turn for turn in self.turns if next(turn, "done") != "done"]


class World:
    def __init__(self, seed, commit_late=False):
        self.rng, self.now, self.faults = random.Random(seed), 1e9, True
        self.owners, self.announced, self.made = {}, [], 0
        self.chunks, self.prompts, self.outcomes = defaultdict(int), Counter(), Counter()
        agent = Agent(id="a", command="a", max_links=99, spare=seed % 2 == 0)
        server = ServerSettings(workspaces=[Workspace("w", "/w")], agents=[agent], reopen_grace=5)
        tokens = {
            u: Token(name=u, hash=u, agents=["*"], workspaces=["*"], max_links=99) for u in USERS
        }
        self.rules = Rules(server, tokens, real_path=str, is_folder=bool)
        self.journal, self.commit_late = BadJournal(self.disk_fails), commit_late
        self.editors, self.processes, self.committing = [], {}, False
        self.start_server()
        self.editors = [self.open_editor(user) for user in USERS]

    # The server

    def start_server(self):
        self.journal.finish("ROLLBACK")
        self.journal.late = False
        for peer in self.peers():
            peer.connected = False
        self.engine = Engine(self.journal, self.rules, self.now, "one boot")
        self.board = self.engine.board
        self.commit(safe=True)
        self.journal.late = self.commit_late

    def maybe_crash(self, safe):
        if self.faults and not safe and self.rng.random() < 0.02:
            self.outcomes["crash", True] += 1
            raise Crash

    def disk_fails(self, how, chance):
        failed = self.committing and self.faults and self.rng.random() < chance
        self.outcomes[how, True] += failed
        return failed

    def commit(self, safe=False):
        self.maybe_crash(safe)
        self.committing = True
        self.engine.commit()
        while self.engine.stalled:
            self.engine.commit()
        self.committing = False
        self.maybe_crash(safe)
        for run in self.board.runs.values():
            if run.id not in self.processes:
                self.processes[run.id] = Process(self, run.id)
            self.processes[run.id].dead |= run.state == "stopping"
        for peer in self.peers():
            if peer.connected:
                transmit(self.engine.channels[peer.id], peer.down)
            self.engine.sent(peer.id)
        self.maybe_crash(safe)
        self.journal.finish("COMMIT")

    def server_reads(self, peer):
        channel, source = self.engine.channels[peer.id], self.record(peer)
        frames = [peer.up.popleft() for _ in range(self.rng.randint(1, len(peer.up)))]
        channel.acknowledge(max(ack for _, ack in frames))
        if data := channel.accept(*(batch for batch, _ in frames if batch)):
            self.engine.receive(source, data)
        self.commit()

    def record(self, peer):
        record = self.board.links.get(peer.id) or self.board.runs.get(peer.id)
        assert record, "the server forgot a link or a run"
        return record

    # The peers

    def peers(self):
        return [*self.editors, *self.processes.values()]

    def open_editor(self, user):
        link = lifecycle.open_link(self.board, lifecycle.Caller(self.rules.tokens[user], "a", ""))
        self.commit(safe=True)
        return Editor(self, link.id, user)

    def connect(self, peer):
        record, ours = self.record(peer), self.engine.channels[peer.id]
        for one, other in ((ours, peer.channel), (peer.channel, ours)):
            assert one.can_resume_from(other.ack()), "acknowledged lines were lost"
            one.rewind(other.ack())
        peer.connected, peer.up, peer.down = True, deque(), deque()
        if isinstance(peer, Editor):
            lifecycle.attach(self.board, record)
        self.commit()

    def drop(self, peer):
        peer.connected = False
        if isinstance(peer, Editor):
            lifecycle.detach(self.board, self.record(peer))
            self.commit()

    def carry(self, peer):
        """Move some of one peer's traffic."""
        if not peer.connected:
            return self.connect(peer)
        try:
            for _ in range(self.rng.randint(0, len(peer.down))):
                peer.read()
            transmit(peer.channel, peer.up)
            if peer.up:
                self.server_reads(peer)
        except Gap:
            return self.drop(peer)
        if (
            getattr(peer, "dead", False)
            and self.engine.channels[peer.id].received == peer.channel.queued
        ):
            try:
                lifecycle.run_exited(self.board, self.record(peer), 1, "")
                peer.connected = False
                self.commit()
            finally:
                if not any(record.id == peer.id for record in self.journal.records()):
                    del self.processes[peer.id]
        return None

    def disturb(self, peer, choice):
        wire = self.rng.choice([peer.up, peer.down])
        if choice < 0.03:
            self.drop(peer)
        elif choice < 0.05 and wire:
            wire.popleft()
        elif choice < 0.09 and wire:
            wire.append(self.rng.choice(wire))
        elif choice < 0.10 and isinstance(peer, Process):
            peer.dead = True
        elif choice < 0.105 and isinstance(peer, Editor):
            lifecycle.leave(self.board, self.record(peer))
            self.editors.remove(peer)
            self.editors.append(self.open_editor(peer.user))
        elif choice < 0.4 and isinstance(peer, Editor):
            peer.act(self.rng)

    def step(self, peer):
        choice = self.rng.random()
        self.board.now = self.now = self.now + 0.05
        try:
            if self.faults:
                self.disturb(peer, choice)
            if peer not in self.peers():
                return
            if isinstance(peer, Process):
                peer.work()
            elif peer.questions and choice > 0.5:
                peer.answer()
            self.carry(peer)
            if choice > 0.95:
                self.engine.tick()
                self.commit()
        except Crash:
            for each in self.peers():  # what had been sent still arrives
                with suppress(Gap):
                    while each.connected and each.down:
                        each.read()
            self.start_server()

    def quiet(self):
        channels = [peer.channel for peer in self.peers()] + [
            self.engine.channels[p.id] for p in self.peers()
        ]
        idle = not any(editor.open for editor in self.editors)
        return idle and not self.board.requests and all(c.acked == c.queued for c in channels)

    def run(self):
        for _ in range(FAULTY_STEPS):
            self.step(self.rng.choice(self.peers()))
        self.faults = False
        for peer in self.peers():
            peer.connected = False  # a frame lost last of all shows only on a new socket
        for _ in range(300):
            for peer in self.peers():
                self.step(peer)
            if self.quiet():
                break
        assert self.quiet(), "a request was never answered"
        for editor in self.editors:
            for name, seen in editor.seen.items():
                assert seen == self.chunks[self.board.named("a", name).alias], "a chunk never came"
        self.journal.close()
        return self.outcomes


if __name__ == "__main__":
    totals = Counter()
    for seed in range(int(sys.argv[1])):
        print(f"seed {seed}", end="\r", file=sys.stderr)
        totals += World(seed).run()
    print(f"\nno violation in {sum(totals.values())} events: {dict(totals)}")
