"""Clients, agents, the clock and the rules do anything in any order, and the engine stays sound."""

import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest
from support.script import Script

from actp.core import idling, lifecycle, sessions, states, turns
from actp.core.effects import InspectRun, LookUpFolders
from actp.errors import Refused
from actp.server import paths

STEPS = 200
PERMISSION = "session/request_permission"
MODES = ("default", "plan", "acceptEdits", "bypassPermissions")
OPTIONS = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
METHODS = (
    *("prompt",) * 5,
    *("cancel", "load", "set_mode") * 2,
    *("new", "resume", "close", "delete", "fork", "list"),
)


class Chaos(Script):
    def __init__(self, folder, seed):
        self.slow = False
        self.lookups = []
        super().__init__(folder, prompt_timeout=50, idle_close=60)
        self.slow = seed % 2 == 1
        self.rng = random.Random(seed)
        self.left_running = ["a server"] if seed % 4 == 0 else []
        self.version = 2 if seed % 3 == 0 else 1
        self.names = {"s": "ann"}  # each session's user
        self.unanswered = {}  # the link of each client's request
        self.inbox = defaultdict(list)  # the requests that each run has read
        self.count = 100
        self.reached = Counter()
        self.deliver()

    def number(self):
        self.count += 1
        return self.count

    def request(self, link, method, **params):
        id = self.number()
        self.unanswered[id] = link.id
        self.write(link, id=id, method=method, params=params)

    def pick(self, records):
        return self.rng.choice(records) if records else None

    def attached(self):
        return self.pick([k for k in self.board.links.values() if k.state == "attached"])

    # Clients

    def open(self):
        token = self.tokens[self.rng.choice(["ann", "ann", "ann", "bob"])]
        with suppress(Refused):
            caller = lifecycle.Caller(token, "a", "", private=self.rng.random() < 0.1)
            link = lifecycle.open_link(self.board, caller)
            self.commit()
            offered = {"_meta": {"actp/refuses": self.rng.random() < 0.3}}
            self.request(link, "initialize", protocolVersion=1, clientCapabilities=offered)

    def speak(self):
        link = self.attached()
        if link is None:
            return
        method = self.rng.choice(METHODS)
        params = {"sessionId": self.rng.choice(list(self.names)[-3:])}
        if method == "cancel":
            self.write(link, method="session/cancel", params=params)
        elif method in ("new", "list"):
            self.request(link, f"session/{method}", cwd=self.folder)
        elif method in ("load", "resume", "fork"):
            self.request(link, f"session/{method}", cwd=self.folder, **params)
        elif method == "set_mode":
            self.request(link, "session/set_mode", modeId=self.rng.choice(MODES), **params)
        else:
            self.request(link, f"session/{method}", prompt=[], **params)

    def answer_question(self):
        question = self.pick([q for q in self.board.questions.values() if q.asked])
        if question:
            id, link = self.pick(list(question.asked.items()))
            outcome = {"outcome": "selected", "optionId": "reject_once"}
            self.write(self.board.links[link], id=id, result={"outcome": outcome})

    def come_or_go(self):
        if link := self.pick([k for k in self.board.links.values() if k.state != "left"]):
            if link.state == "detached":
                lifecycle.attach(self.board, link)
            else:
                self.rng.choice([lifecycle.detach, lifecycle.leave])(self.board, link)

    # Agents

    def answer_request(self):
        run = self.pick([run for run in self.board.runs.values() if self.inbox[run.id]])
        if run:
            inbox = self.inbox[run.id]
            self.respond(run, inbox.pop(self.rng.randrange(len(inbox))), self.rng.random() < 0.1)

    def respond(self, run, request, fails):
        method = request["method"]
        result = {"stopReason": "end_turn"}
        if fails:
            error = {"code": self.rng.choice([-32002, -32603]), "message": "no"}
            self.write(run, id=request["id"], error=error)
            return
        if method == "initialize":
            able = {"loadSession": True, "sessionCapabilities": {"close": run.id % 2 == 0}}
            result = {"protocolVersion": self.version, "agentCapabilities": able}
        elif method in ("session/new", "session/fork", "session/load", "session/resume"):
            offered = [{"id": mode} for mode in MODES]
            result = {"modes": {"currentModeId": self.pick(MODES), "availableModes": offered}}
            if method in ("session/new", "session/fork"):
                result["sessionId"] = f"s{self.number()}"
                self.names[result["sessionId"]] = run.user
        self.write(run, id=request["id"], result=result)

    def tell(self, run, alias, **update):
        self.write(run, method="session/update", params={"sessionId": alias, "update": update})

    def work(self):
        run = self.pick([run for run in self.board.runs.values() if run.sessions])
        if run is None:
            return
        alias = self.pick(list(run.sessions))
        kind = self.rng.choice(["ask", "current_mode", "state", "state", "subagent"])
        state = self.rng.choice(["idle", "running"])
        if kind == "ask":
            params = {"sessionId": alias, "options": OPTIONS}
            self.write(run, id=self.number(), method=PERMISSION, params=params)
        elif kind == "subagent":
            child = {"sessionId": f"{alias}/child", "state": {"state": state}}
            self.names[child["sessionId"]] = run.user
            self.tell(run, alias, sessionUpdate="subagent_update", **child)
        else:
            fields = {"currentModeId": self.pick(MODES), "background": self.rng.random() < 0.3}
            self.tell(run, alias, sessionUpdate=f"{kind}_update", state=state, **fields)

    def exit(self):
        for run in list(self.board.runs.values()):
            if run.state == "stopping" or self.rng.random() < 0.1:
                lifecycle.run_exited(self.board, run, 1, "")

    # The owner and the machine

    def change_rules(self):
        token = self.tokens["ann"]
        token.permissions = self.rng.choice(["", "", "auto_allow", "auto_deny"])
        token.workspaces = [] if self.rng.random() < 0.2 else ["*"]
        if self.rng.random() < 0.15:
            token.hash = str(self.number())
        self.settings.agents[0].on_client_exit = self.rng.choice(["finish", "finish", "cancel"])
        self.settings.agents[0].max_unattended = self.rng.choice([0, 5])
        lifecycle.apply_rules(self.board, self.rules())

    def manage(self):
        session = self.board.named("a", self.pick(list(self.names)))
        if session is None or session.parent or turns.cancel(self.board, session):
            return
        if not session.in_transition and self.rng.random() < 0.3:
            sessions.remove(self.board, session, tell_agent=True)

    def pass_time(self):
        self.wait(self.rng.choice([0.5, 0.5, 4, 40, 2000]))

    def finish_lookups(self):
        self.rng.shuffle(self.lookups)
        while self.lookups:
            self.carry_out(self.lookups.pop())

    def carry_out(self, command):
        if isinstance(command, LookUpFolders):
            lifecycle.folders_found(self.board, command.waiter, paths.look_up(command.paths))
            self.commit()
        elif isinstance(command, InspectRun):
            idling.inspected(self.board, command.run, self.left_running, self.board.now)
            self.commit()

    def restart(self):
        self.lookups = []
        self.start("a boot", self.board.now)
        for link in self.board.links.values():
            if link.state == "detached":
                lifecycle.attach(self.board, link)

    # Checks

    def commit(self):
        """Look-ups take a while, as they do in a thread."""
        for command in self.engine.commit()[1]:
            if isinstance(command, LookUpFolders) and self.slow:
                self.lookups.append(command)
            else:
                self.carry_out(command)

    def deliver(self):
        self.commit()
        for run in self.board.runs.values():
            for message in self.read(run):
                if "id" in message and "method" in message:
                    self.inbox[run.id].append(message)
        for link in self.board.links.values():
            for message in self.read(link) if link.state != "left" else ():
                if "method" not in message:
                    assert self.unanswered.pop(message["id"]) == link.id
        self.engine.tick()  # stores what has been read
        self.commit()

    def check(self):
        board = self.board
        for session in board.sessions.values():
            self.reached[session.state] += 1
            assert not session.cancelled_at or session.working
            assert session.state not in states.OPEN or session.state == board.open_state(session)
            assert all(link.user == session.user for link in board.watchers(session))
            if session.run:
                assert board.runs[session.run].sessions[session.agent_session_id] == session.id
            if session.in_transition:
                assert any(r.session == session.id for r in board.requests.values())
            elif any(turn.refuses and not turn.outcome for turn in session.turns):
                assert session.choices.mode in ("", "default", "plan")
        assert board.watches.keys() <= board.runs.keys()

    def settle(self):
        """Agents answer everything, so nothing may be left waiting."""
        for _ in range(100):
            self.finish_lookups()
            for run in list(self.board.runs.values()):
                while self.inbox[run.id]:
                    self.respond(run, self.inbox[run.id].pop(0), fails=False)
                for alias in run.sessions:
                    self.tell(run, alias, sessionUpdate="state_update", state="idle")
                if run.state == "stopping":
                    lifecycle.run_exited(self.board, run, 0, "")
            self.deliver()
            if not (self.board.held or self.board.requests):
                break
        assert not self.board.held
        waiting = filter(None, map(self.board.links.get, self.unanswered.values()))
        assert all(link.state == "left" for link in waiting)

    def play(self):
        acts = [self.speak] * 8 + [self.answer_request] * 10 + [self.work, self.finish_lookups] * 4
        acts += [self.open, self.answer_question, self.come_or_go, self.exit]
        acts += [self.change_rules, self.manage, self.pass_time, self.restart]
        for _ in range(STEPS):
            self.rng.choice(acts)()
            self.deliver()
            self.check()
        self.settle()
        return self.reached


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.full)])
def test_every_request_is_answered_once_and_nothing_escapes(tmp_path, caplog, seeds):
    reached = Counter()
    for seed in seeds:
        print("seed", seed)
        reached += Chaos(tmp_path.resolve(), seed).play()
        assert not [record for record in caplog.records if record.exc_info]
    assert set(reached) >= states.OPEN | states.IN_TRANSITION - {states.State.PREPARING}
