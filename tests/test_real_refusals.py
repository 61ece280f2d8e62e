"""A refusal holds with real agents as they come, in homes where nothing makes them ask."""

import json

import pytest
from support import stock_agents, wait_until
from support.copies import git
from support.real_agents import KEY, write
from support.scripted_model import ScriptedModel
from support.stock_agents import claude, codex, copilot, gemini, kimi, opencode, opt_in, pi, qwen

KEYS = {
    "ANTHROPIC_API_KEY": KEY,
    "OPENAI_API_KEY": KEY,
    "GEMINI_API_KEY": KEY,
    "KIMI_MODEL_API_KEY": KEY,
    "COPILOT_GITHUB_TOKEN": "gho_made_up",
}
FIRST_MODES = {claude: "auto", codex: "agent"}
ASKING_MODES = {claude: "default", codex: "read-only"}
ALL = [claude, codex, opt_in(copilot), opt_in(gemini), opt_in(kimi), opt_in(qwen)]


@pytest.fixture
def serve(make_server):
    """Gives a running server whose only agent is logged in, and otherwise as it comes."""
    with ScriptedModel() as model:

        def start(agent, **settings):
            server = make_server(start=False)
            stock_agents.set_up(
                server, agent, model, **settings | {"env": KEYS | settings.get("env", {})}
            )
            login = {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
            write(server.home.parent / ".codex/auth.json", json.dumps(login))
            return stock_agents.start(server)

        yield start


def change(server, agent):
    """A prompt that the agent carries out unasked in its first mode, if that mode does not ask."""
    path = server.workspace / "changed"
    return f"do:run touch {path}" if agent is codex else f"do:write {path} x"


def changed(server):
    return (server.workspace / "changed").exists()


def prompt(server, agent, text, *flags, token=None):
    target = f"{agent.__name__}@{server.url}"
    return server.client_actp(target, "--cwd", "actp://project", "-p", text, *flags, token=token)


def mode_in(result):
    [option] = [o for o in result["configOptions"] if "mode" in (o.get("id"), o.get("configId"))]
    return option["currentValue"]


@pytest.mark.parametrize("agent", ALL)
def test_no_stops_a_change_that_yes_makes(serve, agent):
    server = serve(agent)
    git(server.workspace, "init")  # where Kimi's first mode does not ask
    refused = prompt(server, agent, change(server, agent), "--no")
    assert not changed(server), refused
    assert prompt(server, agent, change(server, agent), "--yes").returncode == 0
    assert changed(server)


@pytest.mark.parametrize("agent", ALL)
def test_auto_deny_stops_it_with_and_without_a_sandbox(serve, agent):
    server = serve(agent, share_login=agent not in (claude, codex, gemini))  # the key proxy's three
    for sandbox in (False, True):
        token = server.create_token(f"user-{sandbox}", permissions="auto_deny", sandbox=sandbox)
        editor = server.connect(agent.__name__, token=token)
        editor.prompt(editor.new_session(), change(server, agent)).result()
        assert not changed(server)


def test_a_sandboxed_claude_asks_when_its_owners_settings_do(serve):
    server = serve(claude)
    settings = {"permissions": {"defaultMode": "default"}}
    write(server.home.parent / ".claude/settings.json", json.dumps(settings))
    editor = server.connect("claude", token=server.create_token("guest", sandbox=True))
    turn = editor.prompt(editor.new_session(), change(server, claude))
    editor.choose(editor.question(), "reject_once")
    turn.result()
    assert not changed(server)


@pytest.mark.parametrize(
    "answer, allowed_modes", [("exit-plan-bypass", []), ("exit-plan-auto", ["default", "plan"])]
)
def test_a_plans_answer_cannot_enter_a_refused_mode(serve, answer, allowed_modes):
    # Without IS_SANDBOX, Claude offers root no way to bypass permissions.
    server = serve(claude, allowed_modes=allowed_modes, env={"IS_SANDBOX": "1"})
    editor = server.connect("claude")
    session = editor.new_session()
    editor.request("session/set_mode", sessionId=session, modeId="plan")
    turn = editor.prompt(session, 'do:tool ExitPlanMode {"plan": "Change everything."}')
    question = editor.question()
    assert answer in [option["optionId"] for option in question["params"]["options"]]
    editor.answer(question, {"outcome": {"outcome": "selected", "optionId": answer}})
    turn.reply()
    entered = {update["currentModeId"] for update in editor.updates(session, "current_mode_update")}
    assert entered <= {"default", "plan"}


def test_claude_is_taken_out_of_a_plan_that_it_enters_by_itself(serve):
    server = serve(claude, permissions="auto_deny")
    editor = server.connect("claude")
    session = editor.new_session()
    assert "Entered plan mode" in editor.ask(session, "do:tool EnterPlanMode {}")
    editor.prompt(session, change(server, claude)).result()
    assert not changed(server)
    assert mode_in(editor.resume(session)) == "default"


@pytest.mark.parametrize("agent", [claude, codex])
def test_auto_deny_holds_in_acp_v2(serve, agent):
    server = serve(agent, permissions="auto_deny")
    editor = server.bridge(agent.__name__)
    info = {"name": "editor", "version": "1"}
    answer = editor.request("initialize", protocolVersion=2, info=info, capabilities={})
    assert answer["protocolVersion"] == 2
    opened = editor.setup("session/new").result()
    session = opened["sessionId"]
    assert mode_in(opened) == ASKING_MODES[agent]
    editor.prompt(session, change(server, agent)).result()

    def turn_ended():
        return any("stopReason" in state for state in editor.updates(session, "state_update"))

    wait_until(turn_ended, "the turn to end")
    assert not changed(server)
    choice = {"configId": "mode", "type": "id", "value": FIRST_MODES[agent]}
    refusal = editor.start("session/set_config_option", sessionId=session, **choice).error()
    assert "mode not allowed" in refusal["message"]


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_editor_gets_its_mode_back_after_a_turn_with_no(serve, agent):
    server = serve(agent)
    editor = server.connect(agent.__name__)
    session = editor.new_session()
    editor.ask(session, "do:echo hello")
    refused = prompt(server, agent, change(server, agent), "--no", "--session", session)
    assert not changed(server), refused
    assert "tool result" in editor.ask(session, change(server, agent))
    assert changed(server)
    assert mode_in(editor.resume(session)) == FIRST_MODES[agent]


@pytest.mark.parametrize("agent", [opt_in(opencode), opt_in(pi)])
def test_an_agent_that_never_asks_is_not_started_under_a_refusal(serve, agent):
    server = serve(agent)
    denying = server.create_token("denying", permissions="auto_deny")
    for flags, token in ((["--no"], None), ([], denying)):
        done = prompt(server, agent, change(server, agent), *flags, token=token)
        assert done.returncode != 0 and "would not hold" in done.stderr
        assert not changed(server)


@pytest.mark.parametrize("agent", [opt_in(copilot)])
def test_a_slash_command_cannot_switch_the_questions_off(serve, agent):
    server = serve(agent, permissions="auto_deny")
    editor = server.connect("copilot")
    session = editor.new_session()
    editor.prompt(session, "/allow-all on").reply()
    editor.prompt(session, change(server, agent)).result()
    assert not changed(server)


@pytest.mark.parametrize("agent", [opt_in(opencode)])
def test_an_owner_can_name_the_modes_that_were_set_up_to_ask(serve, agent):
    env = {"OPENCODE_CONFIG_CONTENT": '{"permission": {"edit": "ask", "bash": "ask"}}'}
    server = serve(agent, env=env, asking_modes=["build"])
    done = prompt(server, agent, change(server, agent), "--no")
    assert "refused" in done.stderr and not changed(server)
