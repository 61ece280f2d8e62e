"""Transcripts of unmodified Claude Code and Codex that speak ACP v2."""

import json

import pytest
from support import real_agents
from support.scripted_model import ScriptedModel

from actp.acp.conversation import Conversation
from actp.acp.questions import read_permission

COMMAND = "touch made && echo $((6 * 7))-printed"


def is_idle_after_a_turn(message):
    update = message.get("params", {}).get("update", {})
    return update.get("state") == "idle" and "stopReason" in update


@pytest.mark.parametrize("agent", [real_agents.claude, real_agents.codex], ids=["claude", "codex"])
def test_sessions_show_keeps_the_prompt_the_terminal_and_the_answer(make_server, agent):
    with ScriptedModel() as model:
        server = make_server(start=False)
        entry = agent(server.home.parent, model.url)
        server.configure(agents=[entry])
        editor = server.start().bridge(entry["id"])
        editor.request("initialize", protocolVersion=2, info={"name": "test", "version": "1"})
        opened = editor.setup("session/new").result()
        session = opened["sessionId"]
        editor.prompt(session, f"do:shell {COMMAND}")
        question = editor.question()
        editor.choose(question)
        editor.wait_for(is_idle_after_a_turn)

    show = "sessions", server.url, "show", session
    shown = server.client_actp(*show, check=True).stdout
    transcript = server.client_actp(*show, "--json", check=True).stdout
    assert shown.count(f"> do:shell {COMMAND}") == 1
    assert "  | 42-printed" in shown and "context: " in shown

    conversation = Conversation(session)
    conversation.settings.read(opened)
    for line in transcript.splitlines():
        conversation.feed(json.loads(line))
    [turn] = [turn for turn in conversation.turns if turn.started_at or turn.stop_reason]
    assert turn.stop_reason == "end_turn" and "42-printed" in turn.answer
    settings = conversation.settings
    assert settings.commands and settings.usage.size
    assert settings.model.current in [choice.id for choice in settings.model.choices]
    tool = read_permission(1, question["params"], conversation).tool
    assert "touch made" in tool.raw_input["command"]
