"""The engine with no processes: the test is client, agent and clock."""

import json

from actp.config.schema import Agent, ServerSettings, Token, Workspace
from actp.core import idling, lifecycle
from actp.core.effects import InspectRun, LookUpFolders
from actp.core.policy import Rules
from actp.server import paths
from actp.server.engine import Engine
from actp.store.steps import StepJournal

CAN_LOAD = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}


class Script:
    """Ann's `link` has session `s` open on `run`."""

    def __init__(self, folder, **settings):
        self.folder = str(folder)
        spaces, agents = [Workspace("w", self.folder)], [Agent(id="a", command="a", spare=False)]
        self.settings = ServerSettings(workspaces=spaces, agents=agents, **settings)
        everything = {"hash": "h", "agents": ["*"], "workspaces": ["*"]}
        self.tokens = {name: Token(name=name, **everything) for name in ("ann", "bob")}
        self.left_running = []  # what an inspection of any run finds
        self.journal = StepJournal(":memory:")
        self.start("a boot", 1e9)
        self.link = self.connect()
        self.call(self.link, "session/new", cwd=self.folder)
        self.reply({"sessionId": "s", "modes": {"currentModeId": "default"}})
        self.read(self.link)

    def rules(self):
        return Rules(self.settings, self.tokens, paths.real_workspaces(self.settings))

    def commit(self):
        """Answers the engine's commands at once, as the hub does from a thread."""
        while commands := self.engine.commit()[1]:
            for command in commands:
                if isinstance(command, LookUpFolders):
                    found = paths.look_up(command.paths)
                    lifecycle.folders_found(self.board, command.waiter, found)
                elif isinstance(command, InspectRun):
                    idling.inspected(self.board, command.run, self.left_running, self.board.now)

    def start(self, boot, now):
        self.engine = Engine(self.journal, self.rules(), now, boot)
        self.board = self.engine.board
        self.commit()

    @property
    def run(self):
        return self.board.runs[self.link.home]

    def connect(self, user="ann"):
        link = lifecycle.open_link(self.board, lifecycle.Caller(self.tokens[user], "a", ""))
        self.call(link, "initialize", protocolVersion=1)
        self.reply(CAN_LOAD, self.board.runs[link.home])
        self.read(link)
        return link

    def write(self, source, commit=True, **message):
        self.engine.receive(source, json.dumps(message).encode() + b"\n")
        if commit:
            self.commit()

    def call(self, source, method, /, **params):
        self.write(source, id=7, method=method, params=params)

    def update(self, kind, session="s", **fields):
        params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
        self.write(self.run, method="session/update", params=params)

    def read(self, end):
        channel, data = self.engine.channels[end.id], b""
        while batch := channel.take():
            channel.acknowledge(batch.last)
            data += batch.data
        return [json.loads(line) for line in data.splitlines()]

    def methods(self, end):
        return [message.get("method") for message in self.read(end)]

    def reply(self, result, run=None, **options):
        run = run or self.run
        self.write(run, id=self.read(run)[-1]["id"], result=result, **options)

    def prompt(self):
        self.call(self.link, "session/prompt", sessionId="s", prompt=[])

    def join(self):
        other = self.connect()
        self.call(other, "session/load", sessionId="s", cwd=self.folder)
        return other

    def crash_after_a_turn(self):
        self.prompt()
        self.reply({"stopReason": "end_turn"})
        lifecycle.run_exited(self.board, self.run, 1, "")
        self.read(self.link)

    def wait(self, seconds=0.5):
        for _ in range(2):
            self.board.now += seconds
            self.engine.tick()
            self.commit()
