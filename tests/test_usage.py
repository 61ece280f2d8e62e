"""Usage counts exactly once, outlasts transcripts, and is limited by a token's budget."""

import json

import pytest
from support import ROOT, agent_entry, real_agents, wait_until
from support.scripted_model import ScriptedModel

SPENDING_AGENT = agent_entry(args=[ROOT / "tests/support/spending_agent.py"])


@pytest.fixture
def server(make_server):
    return make_server(agents=[SPENDING_AGENT])


def report(server, *words):
    return json.loads(server.actp("usage", "--json", *words, check=True).stdout)


def spend(client, session, tokens, *before):
    """A turn whose answer states its usage."""
    usage = {"inputTokens": tokens - 3, "outputTokens": 2, "cachedReadTokens": 1}
    return client.prompt(session, "\n".join([*before, f"usage {json.dumps(usage)}"]))


def cost(amount, currency="USD"):
    update = {"sessionUpdate": "usage_update", "used": 1, "size": 2}
    return f"update {json.dumps(update | {'cost': {'amount': amount, 'currency': currency}})}"


def test_it_counts_once_through_kills_and_outlasts_the_session(server):
    client = server.connect()
    session = client.new_session()
    spend(client, session, 10, cost(0.25)).result()
    server.kill()  # before its log is folded
    server.start()
    turn = spend(client, session, 100, "echo waiting", "gate go", cost(1))
    client.wait_for_text("waiting")
    server.kill()
    server.open_gate("go")  # the turn ends with no server
    server.start()
    turn.result()
    client.ask(session, "\n".join([cost(0.5), cost("much"), cost(-1)]))  # as after /clear

    counts = {"turns": 3, "inputTokens": 104, "outputTokens": 4, "cachedTokens": 2}
    counts |= {"totalTokens": 110, "cost": {"USD": 1.5}}
    assert server.http(f"/api/v1/agents/test/sessions/{session}/usage").json() == counts
    server.actp("sessions", "rm", session, check=True)
    row = {"session": session, "agent": "test", "user": "laptop"} | counts
    assert report(server, "--by", "session", "--since", "1h") == {"usage": [row], "total": counts}
    assert report(server, "--since", "1ms")["usage"] == []


def test_a_budget_ends_a_tokens_day_and_a_remote_shows_only_its_user(server):
    made = server.actp("token", "create", "--name", "bot", "--budget", "1k", check=True)
    token = made.stdout.strip()
    bot = server.connect(token=token)
    session = bot.new_session()
    spend(bot, session, 600).result()
    spend(bot, session, 600).result()
    server.kill()
    server.start()
    refusal = bot.prompt(session, "echo more").error()["message"]
    assert "budget of 1,000 tokens a day is used up (1,200 today)" in refusal
    owner = server.connect()
    spend(owner, owner.new_session(), 5000).result()

    assert [row["user"] for row in report(server)["usage"]] == ["laptop", "bot"]
    table = server.client_actp("usage", server.url, token=token, check=True).stdout
    assert [line.split() for line in table.splitlines()] == [
        ["USER", "TURNS", "INPUT", "OUTPUT", "CACHED", "TOKENS", "COST"],
        ["bot", "2", "1,194", "4", "2", "1,200", "-"],
    ]
    assert server.http(f"/api/v1/agents/test/sessions/{session}/usage").status == 404
    assert server.http("/api/v1/usage?by=colour").status == 400
    assert "like 50000" in server.actp("token", "create", "--name", "x", "--budget", "0").stderr


@pytest.mark.full
@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex])
def test_it_matches_the_models_counts_after_a_kill(make_server, tmp_path, agent):
    server = make_server(start=False)
    log = tmp_path / "requests"
    with ScriptedModel(log=log) as model:
        entry = agent(server.home.parent, model.url) | {"permissions": "auto_allow"}
        server.configure(agents=[entry])
        editor = server.start().connect(entry["id"])
        session = editor.new_session()
        editor.ask(session, "do:echo hello")
        turn = editor.prompt(session, "do:shell touch ran; until test -e gate; do sleep 0.1; done")
        wait_until((server.workspace / "ran").exists, "the tool to start")
        server.kill()
        (server.workspace / "gate").touch()
        server.start()
        turn.result()
        server.kill()
        server.start()
    requests = list(map(json.loads, log.read_text().splitlines()))
    paths = [request["path"].partition("?")[0] for request in requests]
    answers = sum(path.endswith(("/messages", "/responses")) for path in paths)
    if agent is real_agents.codex:  # it does not report its request for a title, which has no tools
        answers -= sum(not request["body"].get("tools") for request in requests)
    total = report(server)["total"]
    assert (total["turns"], total["totalTokens"]) == (2, 20 * answers)
    assert bool(total["cost"]) == (agent is real_agents.claude)
