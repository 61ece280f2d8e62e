"""The test agent: the demo agent, plus every way in which an agent can be awkward.

Each line of a prompt is one command, so "echo a\\ngate go\\necho b" says a, waits, and says b.
The commands are the demo agent's and the `do_` methods below (write `-` for `_`). Those that
report something say it as JSON: read it with `Client.ask_json`. `--help` lists the variants.

Every line received is appended to `$ACTP_HOME/agent-log/`; see `Server.agent_received`.
A gate is a file in `$ACTP_HOME/gates/`; see `Server.open_gate`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time

from actp.agents.demo import (
    METHOD_NOT_FOUND,
    PERMISSION_OPTIONS,
    DemoAgent,
    RequestFailed,
    Session,
    text_update,
)
from actp.config.home import home

POLL_SECONDS = 0.01
LOGIN_REQUIRED = -32000
MODELS = ("small", "large")
NOISE = b'Welcome to the agent!\n\x1b[2J\x1b[32mready\x1b[0m\n"hi"\n42\n\n{"not": "rpc"}\n'
# Ignores TERM and never reads stdin. It gives up by itself, in case a test run is killed.
STUBBORN = (
    "import signal,time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(300)"
)
AUTH_METHODS = [
    {"id": "key", "name": "Key", "description": "Run `test-agent login`"},
    {"id": "terminal", "name": "Terminal", "type": "terminal", "args": ["login"]},
    {"id": "old", "name": "Old", "_meta": {"terminal-auth": {"command": "test-agent"}}},
]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--no-load", action="store_true", help="can neither load nor resume")
    add("--no-resume", action="store_true", help="can load, but not resume")
    add("--noisy", action="store_true", help="prints a banner at start")
    add("--stubborn", action="store_true", help="ignores TERM and the end of stdin")
    add("--needs-login", action="store_true", help="refuses sessions until `authenticate`")
    add("--start-mode", default="default", help="the mode in which sessions open")
    add("--crash-on", metavar="METHOD", help="dies on receiving METHOD, or at `start`")
    add("--hold", metavar="METHOD", help="handles METHOD only once the gate `hold` is open")
    return parser.parse_args()


def die(code=3):
    print("test agent: fatal error", file=sys.stderr, flush=True)
    os._exit(code)


def wait_for_gate(name, pause=time.sleep):
    while not os.path.exists(os.path.join(home(), "gates", name)):
        pause(POLL_SECONDS)


def report(session, value):
    session.say(json.dumps(value))


def chunk_line(session, text):
    params = {"sessionId": session.id, "update": text_update("agent_message_chunk", text)}
    message = {"jsonrpc": "2.0", "method": "session/update", "params": params}
    return json.dumps(message).encode() + b"\n"


def select(option_id, current, values):
    return {
        "id": option_id,
        "name": option_id.title(),
        "category": option_id,
        "type": "select",
        "currentValue": current,
        "options": [{"value": value, "name": value} for value in values],
    }


class AwkwardAgent(DemoAgent):
    MODES = (*DemoAgent.MODES, ("acceptEdits", "Accept edits"), ("bypassPermissions", "Bypass"))

    def __init__(self, options):
        super().__init__()
        self.options = options
        self.initialize = {}
        self.after_reply = []
        self.logged_in = not options.needs_login
        os.makedirs(folder := os.path.join(home(), "agent-log"), exist_ok=True)
        self.log_path = os.path.join(folder, f"{time.time_ns()}-{os.getpid()}")

    def receive(self, line):
        with open(self.log_path, "ab") as log:
            log.write(line)
        super().receive(line)
        while self.after_reply:
            threading.Thread(target=self.after_reply.pop(), daemon=True).start()

    def handle(self, method, params):
        if method == self.options.crash_on:
            die()
        if method == self.options.hold:
            return lambda: wait_for_gate("hold") or DemoAgent.handle(self, method, params)
        if method in self.missing_methods():
            raise RequestFailed(METHOD_NOT_FOUND, f"method not found: {method}")
        return super().handle(method, params)

    def missing_methods(self):
        if self.options.no_load:
            return ["session/load", "session/resume"]
        return ["session/resume"] if self.options.no_resume else []

    def speaks_v2(self):
        return self.initialize.get("protocolVersion") == 2

    # Methods

    def on_initialize(self, params):
        self.initialize = params
        info = {"name": "test-agent", "title": "Test agent", "version": "1.0"}
        if self.speaks_v2():
            return {"protocolVersion": 2, "info": info, "capabilities": {"session": {}}}
        result = super().on_initialize(params) | {"agentInfo": info, "authMethods": AUTH_METHODS}
        capabilities = result["agentCapabilities"]
        capabilities["loadSession"] = not self.options.no_load
        capabilities["mcpCapabilities"] = {"http": True, "sse": True}
        capabilities["sessionCapabilities"] |= {"fork": {}, "additionalDirectories": {}}
        if self.missing_methods():
            del capabilities["sessionCapabilities"]["resume"]
        return result

    def on_authenticate(self, params):
        self.logged_in = True
        return {}

    def on_logout(self, params):
        self.logged_in = False
        return {}

    def on__test_echo(self, params):
        """`_test/echo` answers with its params."""
        return params

    def on__test_ask(self, params):
        """`_test/ask` sends the client `{method, params}`, and answers with the whole reply."""
        return self.connection.start_request(params["method"], params.get("params", {}))[1].get

    def on_session_fork(self, params):
        parent = self.reopen(params)
        result = self.on_session_new(params)
        child = self.sessions[result["sessionId"]]
        for update in parent.history():
            if update["sessionUpdate"] == "user_message_chunk":
                child.record_prompt(update["content"]["text"])
            else:
                child.record(update)
        return result

    def on_session_set_model(self, params):
        self.live(params).model = params["modelId"]
        return {}

    def on_session_set_config_option(self, params):
        session = self.live(params)
        if params["configId"] == "mode":
            self.on_session_set_mode(params | {"modeId": params["value"]})
        else:
            session.model = params["value"]
        return {"configOptions": self.describe(session)["configOptions"]}

    def on_session_prompt(self, params):
        turn = super().on_session_prompt(params)
        session = self.live(params)
        session.blocks = params["prompt"]
        if not self.speaks_v2():
            return turn

        def run():
            session.notify({"sessionUpdate": "state_update", "state": "running"})
            session.notify({"sessionUpdate": "state_update", "state": "idle", **turn()})

        self.after_reply.append(run)
        return {"messageId": os.urandom(4).hex()}

    def open(self, session_id, params):
        if not self.logged_in:
            raise RequestFailed(LOGIN_REQUIRED, "Authentication required")
        session = super().open(session_id, params)
        session.setup, session.mode, session.model = params, self.options.start_mode, MODELS[0]
        return session

    def describe(self, session):
        mode = select("mode", session.mode, dict(self.MODES))
        model = select("model", session.model, MODELS)
        return super().describe(session) | {"configOptions": [mode, model]}

    def obey(self, session, text):
        for line in text.split("\n"):
            super().obey(session, line)

    def greet(self, session):
        session.say("ok")

    # Prompts that report what the agent was given

    def do_caps(self, session, _):
        report(session, self.initialize.get("clientCapabilities"))

    def do_cwd(self, session, _):
        report(session, session.cwd)

    def do_mcp(self, session, _):
        report(session, session.setup.get("mcpServers"))

    def do_setup(self, session, _):
        """The params that opened the session."""
        report(session, session.setup)

    def do_blocks(self, session, _):
        """This prompt's content blocks."""
        report(session, session.blocks)

    def do_size(self, session, _):
        """The length of each of this prompt's blocks' text or data."""
        report(session, [len(b.get("text") or b.get("data", "")) for b in session.blocks])

    def do_mode(self, session, _):
        report(session, {"mode": session.mode, "model": session.model})

    def do_pid(self, session, _):
        report(session, os.getpid())

    def do_env(self, session, _):
        report(session, dict(os.environ))

    # Prompts that shape the output

    def do_raw(self, session, text):
        """`raw "JSON STRING"` writes exactly that, with $SESSION replaced. Add your own newline."""
        data = json.loads(text).replace("$SESSION", session.id)
        self.connection.write(data.encode(errors="surrogateescape"))

    def do_update(self, session, update):
        """`update JSON` sends that session update."""
        session.update(json.loads(update))

    def do_noise(self, session, _):
        self.connection.write(NOISE)

    def do_stderr(self, session, text):
        print(text, file=sys.stderr, flush=True)

    def do_half(self, session, gate):
        """`half [GATE]`: half of the chunk "one ", a pause, then its rest and the chunk "two"."""
        data = chunk_line(session, "one ")
        self.connection.write(data[: len(data) // 2])
        self.do_gate(session, gate) if gate else session.pause(0.1)
        self.connection.write(data[len(data) // 2 :] + chunk_line(session, "two"))

    def do_big(self, session, size):
        """`big N`: one chunk of N times "x"."""
        session.say("x" * int(size))

    def do_flood(self, session, count, first=0):
        """`flood N`: like `stream N`, but much faster, and not kept in the agent's history."""
        before, after = chunk_line(session, "@").split(b"@")
        for number in range(first, first + int(count)):
            self.connection.write(b"%s%d %s" % (before, number, after))

    def do_bursts(self, session, argument):
        """`bursts N SIZE`: one flood in N parts, each behind its gate: burst-0, burst-1 and on."""
        count, size = map(int, argument.split())
        for burst in range(count):
            self.do_gate(session, f"burst-{burst}")
            self.do_flood(session, size, burst * size)

    def do_diff(self, session, path):
        """`diff PATH`: a tool call with PATH in its diff, its location and its title."""
        diff = {"type": "diff", "path": path, "oldText": "a", "newText": "b"}
        call = {"toolCallId": "diff", "title": f"Edit {path}", "kind": "edit", "content": [diff]}
        session.update({"sessionUpdate": "tool_call", **call, "locations": [{"path": path}]})

    def do_switch(self, session, mode):
        """`switch MODE`: the agent changes its own mode."""
        session.mode = mode
        session.notify({"sessionUpdate": "current_mode_update", "currentModeId": mode})

    def do_model(self, session, model):
        """`model NAME`: the agent changes its own model."""
        session.model = model
        options = self.describe(session)["configOptions"]
        session.notify({"sessionUpdate": "config_option_update", "configOptions": options})

    def do_subagent(self, session, command):
        """`subagent COMMAND`: announces a child session, which then runs COMMAND."""
        child = Session(self.connection, f"child-{os.urandom(8).hex()}", session.cwd)
        child.record, child.cancelled = lambda update: None, session.cancelled
        self.sessions[child.id] = child
        session.update({"sessionUpdate": "subagent_update", "sessionId": child.id, "name": "Child"})
        self.obey(child, command)

    def do_later(self, session, argument):
        """`later GATE TEXT`: says TEXT once GATE is open, outside any turn."""
        gate, _, text = argument.partition(" ")
        speak = lambda: wait_for_gate(gate) or session.say(text)  # noqa: E731
        threading.Thread(target=speak, daemon=True).start()

    # Prompts that ask the client, and report its whole reply

    def do_call(self, session, argument):
        """`call METHOD [JSON PARAMS]`"""
        method, _, params = argument.partition(" ")
        report(session, session.ask(method, **json.loads(params or "{}")))

    def do_fs(self, session, path):
        report(session, session.ask("fs/read_text_file", path=path or f"{session.cwd}/a.txt"))

    def do_terminal(self, session, _):
        report(session, session.ask("terminal/create", command="true"))

    def do_ask(self, session, message):
        """An elicitation."""
        schema = {"type": "object", "properties": {"name": {"type": "string"}}}
        form = {"mode": "form", "message": message or "Your name?", "requestedSchema": schema}
        report(session, session.ask("elicitation/create", **form))

    def do_withdraw(self, session, gate):
        """`withdraw GATE`: asks a permission, and takes the question back once GATE is open."""
        call = {"toolCallId": "withdrawn", "title": "Never mind"}
        params = {"sessionId": session.id, "toolCall": call, "options": PERMISSION_OPTIONS}
        request_id, _ = self.connection.start_request("session/request_permission", params)
        self.do_gate(session, gate)
        self.connection.send(method="$/cancel_request", params={"requestId": request_id})

    # Prompts that wait, run things and fail

    def do_gate(self, session, name):
        """`gate NAME`: silent until that gate is open, or the turn is cancelled."""
        wait_for_gate(name, session.pause)

    def do_hang(self, session, name):
        """`hang NAME`: the same, but deaf to a cancel."""
        wait_for_gate(name)

    def do_shell(self, session, command):
        """`shell COMMAND`: reports {code, output}."""
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        done = subprocess.run(command, shell=True, cwd=session.cwd, text=True, **pipes)
        report(session, {"code": done.returncode, "output": done.stdout})

    def do_orphan(self, session, _):
        """Leaves a stubborn grandchild, in its own session and with no parent. Reports its pid."""
        launcher = (
            "import subprocess as s, sys; p = s.Popen([sys.executable, '-c', sys.argv[1]], "
            "stdout=s.PIPE, start_new_session=True); p.stdout.readline(); print(p.pid)"
        )
        argv = [sys.executable, "-c", launcher, STUBBORN]
        report(session, int(subprocess.check_output(argv, stdin=subprocess.DEVNULL)))

    def do_fail(self, session, argument):
        """`fail CODE MESSAGE`: the prompt's error."""
        code, _, message = argument.partition(" ")
        raise RequestFailed(int(code), message)

    def do_exit(self, session, code):
        """`exit [CODE]`: dies with no last chunk, and "test agent: fatal error" on stderr."""
        die(int(code or 3))

    def do_kill(self, session, _):
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    options = parse_options()
    if options.crash_on == "start":
        die()
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    agent = AwkwardAgent(options)
    if options.noisy:
        agent.connection.write(NOISE)
    agent.serve()
    if options.stubborn:
        time.sleep(300)
    os._exit(0)


if __name__ == "__main__":
    main()
