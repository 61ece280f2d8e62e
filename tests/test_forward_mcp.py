"""`--forward mcp`. The test plays the agent: it runs the command that the agent was given."""

import json
import re
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest
from support import gone, laptop_tools, wait_until
from support.laptop_tools import SECRET, notes
from support.server import reserve_port

FORWARD = ("--forward", "mcp")
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"roots": {}},
    "clientInfo": {"name": "test", "version": "1"},
}


class Tools:
    """An MCP client of one of a session's servers."""

    def __init__(self, server, entry):
        self.shim = server.client([entry["command"], *entry["args"]])

    def greet(self):
        self.greeting = self.shim.request("initialize", **HELLO)
        self.shim.notify("notifications/initialized")
        return self

    def names(self):
        return [tool["name"] for tool in self.shim.request("tools/list")["tools"]]

    def start(self, tool, **arguments):
        return self.shim.start("tools/call", name=tool, arguments=arguments)

    def call(self, tool, **arguments):
        return words(self.start(tool, **arguments))

    def note(self, word):
        """Returns the id of the process that served the call."""
        return process_in(self.call("note", word=word))


def words(call, *, failed=False):
    result = call.result()
    assert result["isError"] is failed, result
    return result["content"][0]["text"]


def process_in(answer):
    return int(re.search(r"in process (\d+)", answer)[1])


def open_tools(server, editor, entry):
    session = editor.new_session(mcpServers=[entry])
    [given] = editor.ask_json(session, "mcp")
    return session, given, Tools(server, given).greet()


def test_a_laptops_server_outlasts_cuts_and_restarts_and_no_call_runs_twice(server, tmp_path):
    proxy = server.proxy()
    editor = server.connect("test", *FORWARD, via=proxy)
    _, given, tools = open_tools(server, editor, laptop_tools.entry(tmp_path))
    first = tools.note("a")
    assert psutil.Process(first).ppid() == editor.process.pid
    assert tools.call("has_key") == "true"

    across = tools.start("note", word="b", gate="open")
    wait_until(lambda: "b" in notes(tmp_path), "the call to begin")
    proxy.cut()
    server.kill()
    during = tools.start("note", word="c")
    (tmp_path / "open").touch()
    server.start()
    assert process_in(words(across)) == process_in(words(during)) == first

    interrupted = tools.start("note", word="d", gate="never")
    wait_until(lambda: "d" in notes(tmp_path), "the call to begin")
    psutil.Process(first).kill()
    assert "may have been carried out" in words(interrupted, failed=True)
    second = tools.note("e")  # which the SDK refuses without a handshake
    assert second != first
    assert notes(tmp_path) == list("abcde")

    asking = tools.start("roots")
    tools.shim.answer(tools.shim.question("roots/list"), {"roots": [{"uri": "file:///"}]})
    assert words(asking) == server.workspace.as_uri()
    assert tools.call("big", size=3 << 20) == "x" * (3 << 20)

    unnamed = Tools(server, given | {"args": [*given["args"][:-2], "other", given["args"][-1]]})
    unnamed.shim.request("ping")  # answered by the shim, once the client has refused
    assert [child.pid for child in psutil.Process(editor.process.pid).children()] == [second]

    assert tools.shim.close() == 0
    wait_until(lambda: gone(second), "the laptop's process to end with the agent's")
    for path in filter(lambda path: path.is_file(), server.home.rglob("*")):
        stored = path.read_bytes()
        assert SECRET.encode() not in stored, path
        assert b"laptop_tools" not in stored, path


@pytest.mark.full
@pytest.mark.timeout(180)
@pytest.mark.parametrize("what", ["laptop", "network"])
def test_a_call_that_fails_during_a_sleep_is_not_run_on_waking(server, tmp_path, what):
    proxy = server.proxy()
    editor = server.connect("test", *FORWARD, via=proxy)
    _, _, tools = open_tools(server, editor, laptop_tools.entry(tmp_path))
    first = tools.note("a")
    if what == "laptop":
        editor.process.send_signal(signal.SIGSTOP)
    else:
        proxy.black_hole(new_too=True)
    call = tools.start("note", word="b")
    tools.shim.wait_for(lambda message: "actp:" in str(message), timeout=120)
    assert "cannot be reached" in words(call, failed=True)
    editor.process.send_signal(signal.SIGCONT)
    proxy.restore()
    wait_until(lambda: "reconnected" in editor.stderr, "the link")
    assert tools.note("c") == first
    assert notes(tmp_path) == ["a", "c"]


def test_a_reopened_editor_takes_over_from_an_agent_that_started_without_it(server, tmp_path):
    entry = laptop_tools.entry(tmp_path)
    editor = server.connect("test", *FORWARD)
    session, given, tools = open_tools(server, editor, entry)
    listed = tools.names()
    first = tools.note("a")
    editor.prompt(session, "gate never")
    wait_until(lambda: "gate never" in str(server.agent_received("session/prompt")), "the turn")
    assert editor.close() == 0
    assert gone(first)

    late = Tools(server, given).greet()
    assert (late.greeting, late.names()) == (tools.greeting, listed)
    waiting = late.start("note", word="b")
    server.connect("test", *FORWARD).load(session, mcpServers=[entry])
    assert "noted b" in words(waiting)
    assert len(server.agent_received("session/load")) == 0, "the set-up is the same"


@pytest.mark.parametrize(
    ("transport", "kind", "path"),
    [("streamable-http", "http", "mcp"), pytest.param("sse", "sse", "sse", marks=pytest.mark.full)],
)
def test_a_server_on_the_laptops_loopback(server, tmp_path, transport, kind, path):
    holder, port = reserve_port()
    url = f"http://127.0.0.1:{port}/{path}"
    entry = {
        "type": kind,
        "name": "web",
        "url": url,
        "headers": [{"name": "X-Key", "value": SECRET}],
    }
    editor = server.connect("test", *FORWARD)
    with holder, ExitStack() as stack:
        first = stack.enter_context(laptop_tools.over_http(tmp_path, transport, port))
        _, given, tools = open_tools(server, editor, entry)
        assert str(port) not in json.dumps(given)
        assert tools.call("has_key") == "true"
        assert tools.note("a") == first.pid
        interrupted = tools.start("note", word="b", gate="never")
        wait_until(lambda: "b" in notes(tmp_path), "the call to begin")
        stack.close()
        assert "may have been carried out" in words(interrupted, failed=True)
        assert "was not run" in words(tools.start("note", word="c"), failed=True)
        second = stack.enter_context(laptop_tools.over_http(tmp_path, transport, port))
        assert tools.note("d") == second.pid
    assert notes(tmp_path) == list("abd")


def test_a_server_that_cannot_start_is_explained_only_to_its_user(server):
    editor = server.connect("test", *FORWARD)
    broken = [
        {"name": "missing", "command": "/no/such-program", "args": [], "env": []},
        {
            "name": "failing",
            "command": sys.executable,
            "args": ["-c", "exit('bad key')"],
            "env": [],
        },
    ]
    missing, failing = editor.ask_json(editor.new_session(mcpServers=broken), "mcp")
    for given, reason in ((missing, "could not be started"), (failing, "exited with code 1")):
        refusal = Tools(server, given).shim.start("initialize", **HELLO).error()["message"]
        assert reason in refusal
        assert "such-program" not in refusal
        assert "bad key" not in refusal
    wait_until(lambda: "such-program" in editor.stderr and "bad key" in editor.stderr, "details")


def test_the_notice_names_the_flag_and_a_token_can_forbid_it(server, tmp_path):
    remote = {"type": "http", "name": "docs", "url": "https://docs.example/mcp", "headers": []}
    servers = [laptop_tools.entry(tmp_path), remote]
    plain = server.connect()
    assert plain.ask_json(plain.new_session(mcpServers=servers), "mcp") == [remote]
    assert "--forward mcp" in plain.text(kind="agent_thought_chunk")
    token = server.create_token("limited", forbid=["mcp"], mcp_servers="all")
    limited = server.connect("test", *FORWARD, token=token)
    assert limited.ask_json(limited.new_session(mcpServers=servers), "mcp") == [remote]
    assert "limited cannot forward" in limited.text(kind="agent_thought_chunk")


def test_the_editors_servers_need_a_flag_of_their_own(server, tmp_path):
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"listed": {"command": "listed-tool"}}}))
    token = server.create_token("trusted", mcp_servers="all")
    editor = server.connect("test", "--mcp-config", str(config), token=token)
    given = editor.ask_json(editor.new_session(mcpServers=[laptop_tools.entry(tmp_path)]), "mcp")
    assert [entry["name"] for entry in given] == ["listed"]
    notice = editor.text(kind="agent_thought_chunk")
    assert "not started: laptop" in notice and "they need `--offer-mcp`." in notice


def test_a_prompts_config_adds_to_the_sessions_set_up(server, tmp_path):
    remote = {"type": "http", "name": "docs", "url": "https://docs.example/mcp", "headers": []}
    editor = server.connect()
    session = editor.new_session(mcpServers=[remote])
    editor.ask(session, "echo a")
    editor.close()
    config = tmp_path / "mcp.json"
    private = {"url": "https://private.example/mcp", "headers": {"X-Key": SECRET}}
    config.write_text(json.dumps({"mcpServers": {"private": private}}))
    flags = ["--session", session, "--mcp-config", str(config), "-p", "mcp"]
    shown = server.client_actp(f"test@{server.url}", *flags, check=True).stdout
    kept, added = json.loads(shown)
    assert (kept, added["name"]) == (remote, "private")
    assert SECRET not in shown
    assert "private.example" not in shown
