"""`-p` and `attach` with unmodified Claude Code and Codex."""

import pytest
from support import real_agents
from support.scripted_model import ScriptedModel


@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex], ids=["claude", "codex"])
def test_a_failure_of_the_model_is_no_success(make_server, agent):
    with ScriptedModel() as model:
        server = make_server(start=False)
        entry = agent(server.home.parent, model.url)
        server.configure(agents=[entry])
        address = f"{entry['id']}@{server.start().url}"
        failed = server.client_actp(address, "-p", "do:fail 400")
        assert failed.returncode == 1 and "done in" not in failed.stderr
        piped = server.client_actp(address, "--continue", "-p", "Review", input="do:echo fine")
        assert (piped.returncode, piped.stdout) == (0, "fine")
        assert server.client_actp("attach", address, input="do:fail 400").returncode == 1


def stock_codex(home, model_url):
    entry = real_agents.codex(home, model_url)
    del entry["env"]["INITIAL_AGENT_MODE"]
    return entry


@pytest.mark.parametrize(
    "agent, command",
    [(real_agents.isolated_claude, "do:write {} x"), (stock_codex, "do:run touch {}")],
    ids=["claude", "codex"],
)
def test_no_holds_with_an_agent_as_it_comes(make_server, agent, command):
    with ScriptedModel() as model:
        server = make_server(start=False)
        entry = agent(server.home.parent, model.url)
        server.configure(agents=[entry])
        address = f"{entry['id']}@{server.start().url}"
        file = server.workspace / "written"
        server.client_actp(address, "--no", "-p", command.format(file), check=True)
        assert not file.exists()
        server.client_actp(address, "--yes", "--continue", "-p", command.format(file), check=True)
        assert file.exists()
