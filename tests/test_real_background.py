"""When Claude Code and Codex, as they come, are stopped: never with work left, and soon without."""

import json
import time
from contextlib import suppress

import psutil
import pytest
from support import counted, stock_agents, wait_until
from support.mcp_server import STDIO_ENTRY
from support.real_agents import KEY, write
from support.stock_agents import claude, codex
from support.watched_model import WatchedModel

from actp.core.idling import SETTLE_SECONDS

pytestmark = pytest.mark.full

# A dev server. It gives up by itself, in case a test run is killed.
SERVE = "timeout 100 sh -c 'touch started; until test -e gate; do sleep 0.2; done; touch finished'"


class Host:
    def __init__(self, server, agent, token):
        self.server = server
        self.agent = agent
        self.token = token

    def run(self, prompt):
        address = f"{self.agent.__name__}@{self.server.url}"
        flags = ("--cwd", "actp://project", "--yes", "-p", prompt)
        return self.server.client_actp(address, *flags, token=self.token, check=True)

    def wait_for_file(self, name):
        wait_until((self.server.workspace / name).exists, f"the file {name}")

    def outlive_a_stop(self):
        """Only time can show that a stop does not come."""
        time.sleep(SETTLE_SECONDS + 4)
        assert [run["state"] for run in self.server.status()["runs"]] == ["live"]
        (self.server.workspace / "gate").touch()

    def commands(self):
        found = []
        for process in self.server.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def wait_until_nothing_is_left(self):
        with suppress(AssertionError):
            wait_until(lambda: not self.commands())
        assert self.commands() == []


@pytest.fixture(params=["plain", "mcp", "sandbox", "sandbox-mcp"])
def start(request, make_server):
    def make(agent, **settings):
        server = make_server(start=False, **settings)
        home = server.home.parent
        # In both agents' first modes a model reviews commands, and the script is no reviewer.
        write(home / ".claude/settings.json", '{"permissions": {"defaultMode": "default"}}')
        env = {"ANTHROPIC_API_KEY": KEY, "INITIAL_AGENT_MODE": "read-only"}
        entry = stock_agents.set_up(server, agent, model, env=env)
        write(home / ".codex/auth.json", json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}))
        if "mcp" in request.param:
            add_mcp_server(server)
            readable = [*entry["sandbox_read"], *STDIO_ENTRY["args"]]
            server.configure(agents=[entry | {"sandbox_read": readable}])
        token = server.create_token("user", sandbox="sandbox" in request.param)
        host = Host(stock_agents.start(server), agent, token)
        host.has_mcp = "mcp" in request.param
        host.model = model
        return host

    with WatchedModel() as model:
        yield make


def add_mcp_server(server):
    """In the agents' own settings, since `-p` names none."""
    program = {key: STDIO_ENTRY[key] for key in ("command", "args")}
    write(server.workspace / ".mcp.json", json.dumps({"mcpServers": {"stdio": program}}))
    write(server.workspace / ".claude/settings.local.json", '{"enableAllProjectMcpServers": true}')
    with (server.home.parent / ".codex/config.toml").open("a") as settings:
        settings.write("[mcp_servers.stdio]\n")
        settings.writelines(f"{key} = {json.dumps(item)}\n" for key, item in program.items())


def tool(name, **arguments):
    return f"do:tool {name} {json.dumps(arguments)}"


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_ordinary_turn_leaves_no_process(start, agent):
    host = start(agent)
    assert "42" in host.run("do:shell echo $((6 * 7))").stdout
    assert any("mcp_server.py" in command for command in host.commands()) == host.has_mcp
    host.wait_until_nothing_is_left()


ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "A server"}
DEV_SERVERS = {
    "claude-tool": (claude, tool("Bash", command=SERVE, run_in_background=True)),
    "claude-shell": (claude, f"do:shell {SERVE} &"),
    "codex-tool": (codex, tool("exec_command", cmd=SERVE, yield_time_ms=300, **ESCALATED)),
    "codex-shell": (codex, f"do:shell nohup setsid {SERVE} >/dev/null 2>&1 & sleep 1"),
}


@pytest.mark.parametrize("way", DEV_SERVERS)
def test_a_dev_server_outlives_the_command(start, way):
    agent, prompt = DEV_SERVERS[way]
    host = start(agent, idle_close="2s")
    host.run(prompt)
    host.wait_for_file("started")
    host.outlive_a_stop()
    host.wait_for_file("finished")
    host.wait_until_nothing_is_left()


def test_a_background_subagent_finishes_after_the_editor_has_quit(start):
    """It only waits for its model, so no process and no update shows that it is at work."""
    host = start(claude)
    task = tool("Agent", description="Count", prompt="TASK", run_in_background=True)
    editor = host.server.connect("claude", token=host.token)
    session = editor.new_session()
    # The escape keeps the script from taking the subagent's command for the parent's.
    editor.prompt(session, task.replace("TASK", "d\\u006f:stream 10 1000"))
    editor.wait_for_text("tool result")
    editor.close()
    wait_until(lambda: host.model.has_seen(counted(9)), "the parent to get its subagent's answer")
