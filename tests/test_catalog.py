"""What the catalog says of an agent, from its preset or its command."""

import sys

import pytest

from actp.config.catalog import PRESETS, known_preset, unsafe_modes
from actp.config.schema import Agent


@pytest.mark.parametrize(
    "command, args, preset",
    [
        ("claude-agent-acp", [], "claude-code"),
        ("/opt/bin/codex-acp", [], "codex"),
        (r"C:\npm\gemini.CMD", ["--acp"], "gemini"),
        ("npx", ["-y", "@agentclientprotocol/codex-acp@latest"], "codex"),
        ("npx", ["opencode-ai", "acp"], "opencode"),
        ("npx", ["my-agent", "opencode-ai"], None),
        ("npx", [], None),
        ("my-codex-acp", [], None),
        (sys.executable, ["agent.py"], None),
    ],
)
def test_a_known_program_is_recognised_without_a_preset(command, args, preset):
    assert known_preset(Agent(id="a", command=command, args=args)) == PRESETS.get(preset)


def test_a_preset_wins_over_the_command():
    assert known_preset(Agent(id="a", preset="codex", command="gemini")) == PRESETS["codex"]


def test_one_name_is_unsafe_in_one_agent_and_the_default_of_others():
    assert "auto" in unsafe_modes(Agent(id="a", command="kimi"))
    for preset in ("claude-code", "goose", "qwen-code"):
        assert "auto" not in unsafe_modes(Agent(id="a", preset=preset))
    assert "bypassPermissions" in unsafe_modes(Agent(id="a", command="mine"))
