"""Each scenario runs with Claude Code and Codex directly and through actp, and must look the same
to the client and to the model."""

import json
from contextlib import suppress

import psutil
import pytest
from support import need, stock_agents, wait_until
from support.client import text_in, updates_in
from support.mcp_server import HttpMcpServer
from support.real_agents import KEY, write
from support.scripted_model import COMMAND
from support.stock_agents import claude, codex
from support.watched_model import WatchedModel

from actp.config.catalog import PRESETS

pytestmark = pytest.mark.full

SYSTEM_PROMPT = "Speak like a lighthouse keeper."
CHOICES = {
    claude: {"model": "sonnet", "effort": "low", "mode": "acceptEdits"},
    codex: {"reasoning_effort": "low", "mode": "read-only"},
}


class Direct:
    """An editor that runs the agent itself. `seen` gathers all that is compared."""

    def __init__(self, server, agent, model):
        self.server = server
        self.agent = agent
        self.model = model
        self.entry = stock_agents.set_up(server, agent, model, env={"ANTHROPIC_API_KEY": KEY})
        login = {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
        write(server.home.parent / ".codex/auth.json", json.dumps(login))
        self.seen = {}
        self.editor = self.connect()

    def connect(self):
        command = need(PRESETS[self.entry["preset"]].command)
        editor = self.server.client([command], self.server.env | self.entry["env"])
        editor.initialize()
        return editor

    def lose_the_process(self):
        """Nothing that an editor should notice, and so nothing here."""

    def restart_the_editor(self):
        self.editor.close()
        self.editor = self.connect()

    # Steps

    def open(self, step, method, **params):
        start = len(self.editor.messages)
        call = self.editor.setup(f"session/{method}", **params)
        result = call.result()
        session = result.get("sessionId") or params["sessionId"]
        self.seen[step] = {
            "options": options_in(result),
            "mode": result["modes"]["currentModeId"],
            "model": result.get("models", {}).get("currentModelId"),
            "asked": text_in(call.messages(), session, "user_message_chunk"),
            "said": text_in(call.messages(), session),
        }
        if method != "fork":
            self.seen[step]["commands"] = self.commands(session, start)
        return session

    def commands(self, session, start):
        def lists(message):
            return updates_in([message], session, "available_commands_update")

        index = self.editor.wait_for_index(lists, "slash commands", start)
        [update] = lists(self.editor.messages[index])
        return {command["name"] for command in update["availableCommands"]} >= {"compact", "mcp"}

    def choose(self, session):
        for option, value in CHOICES[self.agent].items():
            params = {"sessionId": session, "configId": option, "value": value}
            result = self.editor.request("session/set_config_option", **params)
        self.seen["chosen"] = options_in(result)

    def say(self, step, session):
        """Run a turn, and note what the model was sent for it."""
        start = len(self.model.bodies)
        answer = self.editor.ask(session, f"do:echo {step}")
        body = [body for body in self.model.bodies[start:] if body.get("tools")][-1]
        history = json.dumps(body.get("messages") or body["input"], indent=0)
        self.seen[step] = {
            "answer": answer,
            "model": body["model"],
            "effort": (body.get("reasoning") or body.get("output_config") or {}).get("effort"),
            "history": [words.split('"')[0][:20] for _, words in COMMAND.findall(history)],
            "system prompt": SYSTEM_PROMPT in json.dumps(body),
        }

    def list(self, step, **names):
        entries = self.editor.request("session/list", cwd=self.editor.cwd)["sessions"]
        by_id = {entry["sessionId"]: entry for entry in entries}
        self.seen[step] = {name: by_id.pop(id, {}).get("title") for name, id in names.items()}
        self.seen[step]["others"] = len(by_id)


class ThroughActp(Direct):
    def connect(self):
        if not self.server.running():
            self.token = self.server.create_token("editor", mcp_servers="all")
            stock_agents.start(self.server)
        return self.server.connect(self.agent.__name__, "--offer-mcp", token=self.token)

    def lose_the_process(self):
        for run in self.server.status()["runs"]:
            for process in psutil.Process(run["keeperPid"]).children():
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        self.wait_until_stopped()

    def restart_the_editor(self):
        self.editor.close()
        self.wait_until_stopped()
        self.editor = self.connect()

    def wait_until_stopped(self):
        wait_until(lambda: not self.server.status()["runs"], "the agent to stop")


def options_in(result):
    return {option["id"]: option["currentValue"] for option in result["configOptions"]}


# Scenarios


def a_live_session(world):
    session = world.open("new", "new")
    world.choose(session)
    world.say("first", session)
    world.open("load", "load", sessionId=session)
    world.open("resume", "resume", sessionId=session)
    world.say("second", session)
    fork = world.open("fork", "fork", sessionId=session)
    world.say("in the fork", fork)
    world.open("load the fork", "load", sessionId=fork)
    world.editor.request("session/close", sessionId=session)
    world.open("load after close", "load", sessionId=session)
    world.say("third", session)


def a_stopped_session(world):
    session = world.open("new", "new")
    world.say("first", session)
    world.editor.request("session/set_title", sessionId=session, title="Named")
    world.restart_the_editor()
    world.list("list", session=session)
    world.open("load", "load", sessionId=session)
    world.say("second", session)
    world.restart_the_editor()
    world.open("resume", "resume", sessionId=session)
    world.say("third", session)
    world.restart_the_editor()
    fork = world.open("fork", "fork", sessionId=session)
    world.say("in the fork", fork)
    world.editor.request("session/delete", sessionId=session)
    world.list("list after delete", session=session)


def a_revived_session(world):
    session = world.open("new", "new")
    world.choose(session)
    world.editor.request("session/set_title", sessionId=session, title="Named")
    world.lose_the_process()
    world.say("first", session)
    world.list("list", session=session)
    world.editor.ask(session, "/model haiku" if world.agent is claude else "/plan")
    world.say("second", session)
    world.lose_the_process()
    world.say("third", session)
    world.open("resume", "resume", sessionId=session)
    world.lose_the_process()
    fork = world.open("fork", "fork", sessionId=session)
    world.say("in the fork", fork)


def a_fork_at_an_earlier_message(world):
    session = world.open("new", "new", _meta={"systemPrompt": {"append": SYSTEM_PROMPT}})
    world.say("first", session)
    message = world.editor.updates(session, "agent_message_chunk")[-1]["messageId"]
    world.say("second", session)
    meta = {"jetbrains": {"air": {"fork": {"version": 1, "messageId": message}}}}
    fork = world.open("fork", "fork", sessionId=session, _meta=meta)
    world.lose_the_process()
    world.say("in the fork", fork)
    assert "second" not in world.seen["in the fork"]["history"]


def a_renewed_mcp_header(world):
    with HttpMcpServer() as mcp:
        session = world.open("new", "new", mcpServers=[mcp.entry("old")])
        world.say("first", session)
        wait_until(lambda: "old" in mcp.keys, "the first header")
        if isinstance(world, ThroughActp):
            world.editor.kill()  # as Zed does, which leaves the session live
            world.editor = world.connect()
        else:
            world.restart_the_editor()
        world.open("load", "load", sessionId=session, mcpServers=[mcp.entry("renewed")])
        world.say("second", session)
        wait_until(lambda: "renewed" in mcp.keys, "the renewed header")


def a_gateway_login(world):
    with WatchedModel() as gateway:
        world.model = gateway
        url = gateway.url + ("/v1" if world.agent is codex else "")
        meta = {"gateway": {"baseUrl": url, "headers": {"x-api-key": "gateway-key"}}}
        world.editor.request("authenticate", methodId="gateway", _meta=meta)
        through_a_revival(world)
        assert "gateway-key" in gateway.keys


def a_chosen_provider(world):
    with WatchedModel() as provider:
        world.model = provider
        first, *_ = world.editor.request("providers/list")["providers"]
        world.editor.request(
            "providers/set",
            providerId=first["providerId"],
            apiType="openai" if world.agent is codex else "anthropic",
            baseUrl=provider.url + ("/v1" if world.agent is codex else ""),
        )
        through_a_revival(world)


def through_a_revival(world):
    session = world.open("new", "new")
    world.say("first", session)
    world.lose_the_process()
    world.say("second", session)


SCENARIOS = [
    a_live_session,
    a_stopped_session,
    a_revived_session,
    a_fork_at_an_earlier_message,
    a_renewed_mcp_header,
    a_gateway_login,
    a_chosen_provider,
]


@pytest.mark.parametrize("agent", [claude, codex])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_actp_makes_no_difference(make_server, scenario, agent):
    seen = []
    for kind in (Direct, ThroughActp):
        with WatchedModel() as model:
            world = kind(make_server(start=False), agent, model)
            scenario(world)
            world.editor.close()
            seen.append(world.seen)
    direct, through_actp = seen
    differences = [
        f"{step}, {key}: {item!r} directly, {through_actp[step].get(key)!r} through actp"
        for step, found in direct.items()
        for key, item in found.items()
        if through_actp[step].get(key) != item
    ]
    assert not differences, "\n".join(differences)
