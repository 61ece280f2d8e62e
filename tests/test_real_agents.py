"""Unmodified acpx, Claude Code and Codex, through the bridge. Only the model is scripted."""

import json
import shlex
from contextlib import suppress

import psutil
import pytest
from support import ACTP, counted, need, real_agents, wait_until
from support.scripted_model import ScriptedModel

ACPX_QUESTION = "(y/N)"
ACPX_ALLOWED_NOTHING = 5  # its exit code when it was asked and did not say yes itself


class Workstation:
    """A server with one real agent, and the network between it and the laptop."""

    def __init__(self, server, agent):
        self.server = server
        self.agent = agent
        self.network = server.proxy()
        self.command = [*ACTP, f"{agent}@{self.network.url}"]

    def acpx(self, *args, terminal=False):
        """Start acpx. It prints the ACP traffic, so a Client can read it like an agent's."""
        argv = [need("acpx"), "--agent", shlex.join(self.command), "--format", "json"]
        argv += ["--cwd", str(self.server.workspace), "--ttl", "1", *args]
        return self.server.client(argv, {"ACTP_TOKEN": self.server.token}, terminal=terminal)

    def wait_for_acpx_to_go(self):
        """Its background process refuses a command that comes while it is shutting down."""

        def is_acpx(process):
            with suppress(psutil.Error):
                return any("acpx" in word for word in process.cmdline())

        wait_until(lambda: not any(map(is_acpx, self.server.processes())), "acpx to exit")

    def agent_processes(self):
        """The processes under the keepers of the runs in use."""
        runs = [run for run in self.server.status()["runs"] if not run["spare"]]
        return [p for run in runs for p in psutil.Process(run["keeperPid"]).children(True)]


@pytest.fixture(params=[real_agents.claude, real_agents.codex], ids=["claude", "codex"])
def host(request, make_server):
    with ScriptedModel() as model:
        server = make_server(start=False)
        entry = request.param(server.home.parent, model.url)
        server.configure(agents=[entry])
        yield Workstation(server.start(), entry["id"])


def finish(acpx, exit_code=0):
    """Wait for acpx to exit, and return its turn's stop reason."""
    assert acpx.wait() == exit_code, acpx.stderr
    [reason] = [m["result"]["stopReason"] for m in acpx.messages if ends_turn(m)]
    return reason


def ends_turn(message):
    return "stopReason" in (message.get("result") or {})


def prompted_session(acpx):
    return acpx.wait_for(lambda m: m.get("method") == "session/prompt")["params"]["sessionId"]


def recalled(text):
    return json.loads(text.rpartition("recall: ")[2])


def test_a_cut_while_a_permission_waits(host):
    file = host.server.workspace / "hello.txt"
    acpx = host.acpx("exec", f"do:write {file} hello", terminal=True)
    wait_until(lambda: ACPX_QUESTION in acpx.stderr, "acpx to ask")
    host.network.refuse()
    acpx.write(b"y\n")
    acpx.wait_for(lambda m: "outcome" in (m.get("result") or {}), "the answer")
    wait_until(lambda: host.network.refused, "the bridge to redial")
    assert not file.exists()

    host.network.restore()
    assert finish(acpx) == "end_turn"
    assert file.read_text() == "hello\n"
    assert len(acpx.received("session/request_permission")) == 1


def test_a_session_through_a_cut_a_cancel_and_a_fresh_process(host):
    assert host.acpx("sessions", "new").wait() == 0
    first = host.acpx("prompt", "do:stream 100 20")
    first.wait_for_text("10 ")
    host.network.cut_and_wait()
    assert finish(first) == "end_turn"
    assert first.text() == counted(100)
    host.wait_for_acpx_to_go()

    second = host.acpx("prompt", "do:stream 5000 20")
    second.wait_for_text("10 ")
    old_processes = host.agent_processes()
    assert host.acpx("cancel").wait() == 0
    assert finish(second) == "cancelled"
    wait_until(lambda: not any(p.is_running() for p in old_processes), "the agent to stop")
    host.wait_for_acpx_to_go()

    # When a resume fails, acpx silently starts a new session. Only the history shows it.
    third = host.acpx("prompt", "do:recall")
    assert finish(third) == "end_turn"
    assert recalled(third.text()) == ["stream 100 20", "stream 5000 20"]
    assert prompted_session(third) == prompted_session(first)
    host.wait_for_acpx_to_go()
    assert host.acpx("sessions", "close").wait() == 0


def test_the_server_is_killed_during_a_tool_call(host):
    runs, gate = host.server.workspace / "runs", host.server.workspace / "gate"
    command = f"echo ran >> {runs}; until test -e {gate}; do sleep 0.1; done; echo $((6 * 7))!"
    acpx = host.acpx("--approve-all", "exec", f"do:shell {command}")
    wait_until(runs.exists, "the tool to start")
    host.server.kill()
    gate.touch()
    host.server.start()

    assert finish(acpx) == "end_turn"
    assert acpx.text().count("42!") == 1
    assert runs.read_text() == "ran\n"


def test_a_second_client_joins_and_answers_the_open_question(host):
    file = host.server.workspace / "hello.txt"
    acpx = host.acpx("exec", f"do:write {file} hello", terminal=True)
    wait_until(lambda: ACPX_QUESTION in acpx.stderr, "acpx to ask")
    session = prompted_session(acpx)

    phone = host.server.connect(host.agent, token=host.server.create_token("phone", user="laptop"))
    phone.load(session)
    assert phone.text(kind="user_message_chunk") == f"do:write {file} hello"
    phone.choose(phone.question())

    assert finish(acpx, ACPX_ALLOWED_NOTHING) == "end_turn"
    [question] = acpx.received("session/request_permission")
    [withdrawal] = acpx.received("$/cancel_request")
    assert withdrawal["params"]["requestId"] == question["id"]
    assert file.read_text() == "hello\n"
    assert acpx.text().startswith("tool result")
    phone.wait_for_text(acpx.text())


def test_a_killed_agent_is_revived_with_its_history(host):
    editor = host.server.connect(host.agent)
    session = editor.new_session()
    assert editor.ask(session, "do:echo first") == "first"
    interrupted = editor.prompt(session, "do:stream 5000 20")
    editor.wait_for_text("10 ")
    for process in host.agent_processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert interrupted.error()["code"] == -32603

    answer = editor.ask(session, "do:recall")
    assert answer.startswith("recall: "), "the replay must be swallowed"
    assert recalled(answer) == ["echo first", "stream 5000 20"]
