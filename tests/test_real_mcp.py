"""Claude Code and Codex, as they come, use MCP servers on the client's machine."""

import json
from contextlib import suppress

import psutil
import pytest
from support import ACTP, laptop_tools, stock_agents, wait_until
from support.laptop_tools import notes
from support.nodes import Node
from support.real_agents import KEY, write
from support.scripted_model import ScriptedModel
from support.stock_agents import claude, codex

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]


@pytest.fixture
def start(make_server):
    def make(agent):
        server = make_server(start=False)
        home = server.home.parent
        # In both agents' first modes a model reviews tool calls, and the script is no reviewer.
        write(home / ".claude/settings.json", '{"permissions": {"defaultMode": "default"}}')
        write(home / ".codex/auth.json", json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}))
        env = {"ANTHROPIC_API_KEY": KEY, "INITIAL_AGENT_MODE": "read-only"}
        stock_agents.set_up(server, agent, model, env=env, permissions="auto_allow")
        return stock_agents.start(server)

    with ScriptedModel() as model:
        yield make


def use(server_name, tool, **arguments):
    return f"do:tool mcp__{server_name}__{tool} {json.dumps(arguments)}"


def kill_agent(server):
    [run] = server.status()["runs"]
    for process in psutil.Process(run["keeperPid"]).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    wait_until(lambda: not server.status()["runs"], "the agent to exit")


@pytest.mark.parametrize("sandbox", [False, True], ids=["plain", "sandbox"])
@pytest.mark.parametrize("agent", [claude, codex])
def test_a_tool_works_through_a_cut_a_kill_a_revival_and_a_new_editor(
    start, tmp_path, agent, sandbox
):
    server = start(agent)
    token = server.create_token("user", sandbox=sandbox)
    proxy = server.proxy()
    servers = [laptop_tools.entry(tmp_path)]
    editor = server.connect(agent.__name__, "--forward", "mcp", via=proxy, token=token)
    session = editor.new_session(mcpServers=servers)

    def note(word):
        answer = editor.ask(session, use("laptop", "note", word=word))
        assert f"noted {word}" in answer
        return int(answer.partition("in process ")[2].partition(".")[0])

    first = note("first")
    assert psutil.Process(first).ppid() == editor.process.pid
    proxy.cut()
    assert note("cut") == first

    turn = editor.prompt(session, use("laptop", "note", word="during", gate="open"))
    wait_until(lambda: "during" in notes(tmp_path), "the call to begin")
    server.kill()
    (tmp_path / "open").touch()
    server.start()
    assert "noted during" in turn.text()
    assert note("killed") == first

    psutil.Process(first).kill()
    wait_until(lambda: "exited with code" in editor.stderr, "the bridge to notice")
    assert note("restarted") != first
    kill_agent(server)
    note("revived")

    editor.kill()
    editor = server.connect(agent.__name__, "--forward", "mcp", token=token)
    editor.load(session, mcpServers=servers)
    assert psutil.Process(note("reopened")).ppid() == editor.process.pid
    assert notes(tmp_path) == [
        "first",
        "cut",
        "during",
        "killed",
        "restarted",
        "revived",
        "reopened",
    ]


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_agent_that_is_revived_while_the_laptop_sleeps_gets_its_tools_back(
    start, tmp_path, agent
):
    server = start(agent)
    proxy = server.proxy()
    editor = server.connect(agent.__name__, "--forward", "mcp", via=proxy)
    session = editor.new_session(mcpServers=[laptop_tools.entry(tmp_path)])
    assert "noted awake" in editor.ask(session, use("laptop", "note", word="awake"))
    proxy.refuse()
    proxy.cut()
    kill_agent(server)

    phone = server.connect(agent.__name__)
    turn = phone.prompt(session, use("laptop", "note", word="asleep"))
    phone.wait_for_text("cannot be reached at present. This request was not run", timeout=120)
    assert turn.result()["stopReason"] == "end_turn"
    proxy.restore()
    assert "noted woken" in editor.ask(session, use("laptop", "note", word="woken"))
    assert notes(tmp_path) == ["awake", "woken"]


@pytest.mark.parametrize("where", ["server", "sandbox"])
def test_claude_code_asks_codex(start, tmp_path, where):
    asking = start(claude)
    answering = start(codex)
    agent = ["--agent", f"codex@{answering.url}", "--cwd", "actp://project"]
    peers = {"ACTP_TOKEN": answering.create_token("peers", sandbox=True)}
    nodes = [Node(tmp_path, "Codex", *agent, env=peers).start()]
    try:
        nodes.append(Node(tmp_path, "Claude", "--join", nodes[0].link).start())
        command, *args = [*ACTP, "peer", "mcp", "--name", "Claude"]
        entry = {"command": command, "args": args, "env": {"ACTP_HOME": nodes[1].env["ACTP_HOME"]}}
        config = {"mcpServers": {"peers": entry}}
        flags = ["--cwd", "actp://project"]
        if where == "sandbox":
            write(tmp_path / "mcp.json", json.dumps(config))
            flags += ["--mcp-config", str(tmp_path / "mcp.json")]
        else:
            write(asking.workspace / ".mcp.json", json.dumps(config))
            enabled = '{"enableAllProjectMcpServers": true}'
            write(asking.workspace / ".claude/settings.local.json", enabled)
        token = asking.create_token("user", sandbox=where == "sandbox")
        # Only a shell that Codex runs can turn this question into its answer.
        prompt = use("peers", "ask_peer", peer="Codex", text="do:run echo $((6 * 7))x")
        address = f"claude@{asking.url}"
        answer = asking.client_actp(address, *flags, "-p", prompt, token=token)
        assert "42x" in answer.stdout, answer
    finally:
        for node in reversed(nodes):
            node.close()
