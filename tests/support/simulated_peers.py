"""The simulation's clients and agents. They check what reaches them."""

import json
from collections import defaultdict, deque
from contextlib import suppress

from actp.client.bridge_state import BridgeState, Dial
from actp.core import lifecycle
from actp.doors.link import Handshake, LinkPort, choose_codec
from actp.errors import Refused
from actp.server.streams import StreamLink
from actp.wire import codecs
from actp.wire.channel import Channel, Gap

from .memory_socket import MemorySocket
from .simulated_streams import StreamUser

SETUP = {"cwd": "/w", "mcpServers": []}
MODES = {"modes": {"currentModeId": "auto", "availableModes": [{"id": "auto"}, {"id": "default"}]}}


def line(message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def transmit(channel, wire):
    wire.extend((batch, channel.ack()) for batch in iter(channel.take, None))
    if channel.owes_ack():
        wire.append((None, channel.ack()))


class Editor:
    """A client with a real bridge. One that `refuses` is `-p --no`."""

    def __init__(self, world, user):
        self.world, self.user, self.id = world, user, next(world.numbers)
        self.our_streams = StreamUser(world.outcomes)
        self.their_streams = StreamUser(world.outcomes)  # the server's end
        self.bridge = BridgeState(
            "w",
            "editor",
            jitter=world.rng.random,
            services=["echo"],
            on_stream=self.our_streams.accept,
        )
        self.protocol = world.rng.choice([*codecs.CODECS, codecs.StreamsCodec.name])
        self.socket = self.port = self.streams = None
        self.asked, self.open, self.questions = 0, {}, []
        self.seen = {}  # the number of the next chunk, for each session
        self.refuses = world.rng.random() < 0.3
        capabilities = {"_meta": {"actp/refuses": self.refuses}}
        self.request("initialize", protocolVersion=1, clientCapabilities=capabilities)

    # The network

    def dial(self, hub):
        action = self.bridge.next_action(self.world.now)
        if not isinstance(action, Dial):
            return
        handshake, codec = Handshake(action.headers), choose_codec([self.protocol])
        token = hub.rules.tokens[self.user]
        try:
            if handshake.link_id:
                link = hub.resume_link(token, "a", handshake.link_id, handshake.their_ack)
            else:
                link = hub.open_link(handshake.caller(token, "a", codec))
        except Refused as refusal:
            assert refusal.code == "disk_full", f"the server forgot a link: {refusal}"
            return
        self.socket = MemorySocket(self.bridge, self.world.clock)
        self.socket.pause(not hub.writable.is_set())
        if isinstance(codec, codecs.StreamsCodec) and not self.streams:
            self.streams = StreamLink(token, link)
            self.streams.multiplexer.on_open = self.their_streams.accept
            self.streams.multiplexer.on_output = lambda: None  # `carry` flushes
        self.port = LinkPort(
            hub, link, self.socket, codec, handshake, self.world.clock, self.streams
        )
        self.socket.finish_handshake(codec, self.port)

    def read(self, most=None):
        data = self.socket.carry_down(most)
        assert self.bridge.loss is None, f"the link was lost: {self.bridge.loss}"
        for each in data.splitlines():
            self.handle(json.loads(each))

    def carry(self, hub, rng):
        if not self.bridge.online:
            self.cut()
            self.dial(hub)
            return
        if self.streams:
            self.use_streams(hub, rng)
        self.read(rng.randint(0, len(self.socket.down)))
        if self.bridge.online:
            self.socket.carry_up(rng.choice([None, None, 1, 2]))

    def use_streams(self, hub, rng):
        ends = {self.our_streams: self.bridge.streams, self.their_streams: self.streams.multiplexer}
        for user, multiplexer in ends.items():
            if self.world.faults and rng.random() < 0.05:
                user.open(multiplexer, rng)
            user.work()
        hub.flush(self.streams.record.id)

    def is_settled(self):
        busy = self.open or self.our_streams.jobs or self.their_streams.jobs
        return self.bridge.online and not busy and self.bridge._online.protocol.all_sent

    def cut(self):
        port, self.port, self.socket = self.port, None, None
        self.bridge.socket_lost("cut", self.world.now)
        if port:
            port.socket_lost()

    def server_died(self):
        if self.socket and self.bridge.online:
            self.read()  # what had been sent still arrives
        self.port = self.streams = None
        self.their_streams.jobs.clear()
        self.cut()

    def wires(self):
        """Single frames can be lost or repeated only where they share no compressor."""
        plain = self.socket and self.protocol == "actp.v1"
        return [self.socket.up, self.socket.down] if plain else [deque()]

    def quit(self):
        self.bridge.client_quit()
        self.world.editors.remove(self)
        self.world.editors.append(Editor(self.world, self.user))
        if self.socket:
            self.socket.carry_up()
        self.cut()

    # The client

    def write(self, **message):
        self.bridge.client_sent(line(message))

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
            text = f"{self.id}/{self.asked}/{self.refuses}"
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
            assert self.seen[params["sessionId"]] >= result["chunks"], "a reply passed its chunks"
        world.outcomes[method, result is not None] += 1


class Process:
    """An agent under its keeper, and the server's port to that."""

    def __init__(self, world, id):
        self.world, self.id, self.channel = world, id, Channel()
        self.connected, self.up, self.down = False, deque(), deque()
        self.turns, self.questions, self.asked, self.dead = [], set(), 0, False
        self.modes = defaultdict(lambda: "auto")

    # The port

    def flush(self):
        self.world.maybe_crash()
        if self.connected and self.world.hub.writable.is_set():
            transmit(self.world.hub.engine.channels[self.id], self.down)

    tick = flush

    def pause(self, paused):
        pass

    def end(self, code, message):
        self.dead = True

    # The keeper

    def write(self, **message):
        self.channel.queue(line(message))

    def read(self):
        batch, ack = self.down.popleft()
        self.channel.acknowledge(ack)
        for each in self.channel.accept(*filter(None, [batch])).splitlines():
            self.handle(json.loads(each))
        self.channel.settle()

    def carry(self, hub, rng):
        if not hub.writable.is_set():
            return
        run = hub.board.runs.get(self.id)
        if run is None:
            assert self.dead, "the server forgot a run"
            hub.ports.pop(self.id, None)
            del self.world.processes[self.id]
            return
        ours = hub.channel(run)
        if not self.connected:
            self.connect(ours)
        try:
            self.exchange(hub, run, rng)
        except Gap:
            self.cut()
        if self.dead and ours.received == self.channel.queued:
            self.cut()
            with hub.step() as board:
                lifecycle.run_exited(board, run, 1, "")

    def connect(self, ours):
        for one, other in ((ours, self.channel), (self.channel, ours)):
            assert one.can_resume_from(other.ack()), "acknowledged lines were lost"
            one.rewind(other.ack())
        self.connected, self.up, self.down = True, deque(), deque()

    def exchange(self, hub, run, rng):
        for _ in range(rng.randint(0, len(self.down))):
            self.read()
        transmit(self.channel, self.up)
        for _ in range(rng.randint(bool(self.up), len(self.up))):
            batch, ack = self.up.popleft()
            hub.channel(run).acknowledge(ack)
            if batch and (data := hub.channel(run).accept(batch)):
                hub.receive_soon(run, data)
        hub.flush(self.id)

    def cut(self):
        self.connected = False

    def server_died(self):
        with suppress(Gap):
            while self.connected and self.down:
                self.read()
        self.cut()

    def wires(self):
        return [self.up, self.down]

    # The agent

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
            self.turns.append(self.turn(name, message["id"], text.endswith("True")))
        else:
            if method == "session/set_mode":
                self.modes[name] = params["modeId"]
                world.outcomes["set_mode", True] += 1
            self.write(id=message["id"], result=self.result(method, name))

    def result(self, method, name):
        world = self.world
        if method == "initialize":
            resume = {"sessionCapabilities": {"resume": {}}} if self.id % 2 else {}
            return {"protocolVersion": 1, "agentCapabilities": {"loadSession": True, **resume}}
        if method == "session/new":
            world.made += 1
            return {"sessionId": f"s{world.made}", **MODES}
        for number in range(world.chunks[name]) if method == "session/load" else ():
            self.say(name, number)
        return MODES

    def say(self, name, number):
        update = {"sessionUpdate": "agent_message_chunk", "content": {"text": str(number)}}
        self.write(method="session/update", params={"sessionId": name, "update": update})

    def turn(self, name, id, refuses):
        for _ in range(self.world.rng.randrange(1, 5)):
            assert self.modes[name] == ("default" if refuses else "auto"), "a turn's mode is wrong"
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
        self.write(id=id, result={"stopReason": "end_turn", "chunks": self.world.chunks[name]})

    def work(self):
        if not self.dead:
            self.turns = [turn for turn in self.turns if next(turn, "done") != "done"]
