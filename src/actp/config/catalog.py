"""The agents that actp knows how to start, as data."""

import sys
from typing import Protocol

import msgspec


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    command: str
    args: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # What `npm install -g` needs, where that is the way.
    agent_id: str = ""  # In settings that we write, where it is not the preset's key.
    cli: str = ""  # The agent's own program, where `command` is a separate adapter.
    login: str = ""
    unsafe_modes: tuple[str, ...] = ()  # Modes in which the agent stops asking for permission.
    unsafe_options: tuple[tuple[str, str], ...] = ()  # Option ids and values that do the same.


PRESETS = {
    "claude-code": Preset(
        name="Claude Code",
        command="claude-agent-acp",
        packages=("@agentclientprotocol/claude-agent-acp", "@anthropic-ai/claude-code"),
        agent_id="claude",
        cli="claude",
        login="run `claude /login`",
        unsafe_modes=("bypassPermissions",),
    ),
    "codex": Preset(
        name="Codex",
        command="codex-acp",
        packages=("@agentclientprotocol/codex-acp", "@openai/codex"),
        cli="codex",
        login="run `codex login`",
        unsafe_modes=("agent-full-access", "full-access"),
    ),
    "copilot": Preset(
        name="Copilot CLI",
        command="copilot",
        args=("--acp",),
        packages=("@github/copilot",),
        login="run `copilot login`",
        unsafe_modes=("https://agentclientprotocol.com/protocol/session-modes#autopilot",),
        unsafe_options=(("allow_all", "on"),),
    ),
    "droid": Preset(
        name="Droid",
        command="droid",
        args=("exec", "--output-format", "acp"),
        packages=("@factory/cli",),
        login="run `droid` and type /login",
        unsafe_modes=("auto-high",),
    ),
    "gemini": Preset(
        name="Gemini CLI",
        command="gemini",
        args=("--acp",),
        packages=("@google/gemini-cli",),
        login="run `gemini` and sign in",
        unsafe_modes=("yolo",),
    ),
    "grok": Preset(name="Grok", command="grok", args=("agent", "stdio")),
    "opencode": Preset(
        name="OpenCode",
        command="opencode",
        args=("acp",),
        packages=("opencode-ai",),
        login="run `opencode auth login`",
    ),
    "pi": Preset(
        name="Pi",
        command="pi-acp",
        packages=("pi-acp", "@earendil-works/pi-coding-agent"),
        cli="pi",
        login="run `pi-acp --terminal-login`",
    ),
    "prime-agent": Preset(name="Prime Agent", command="prime-agent", args=("--mode", "acp")),
    # With -P, Python files in a workspace cannot stand in for the modules that the agent imports.
    "demo": Preset(
        name="Demonstration agent", command=sys.executable, args=("-P", "-m", "actp.agents.demo")
    ),
}

UNSAFE_MODES = frozenset(mode for preset in PRESETS.values() for mode in preset.unsafe_modes)
UNSAFE_OPTIONS = frozenset(pair for preset in PRESETS.values() for pair in preset.unsafe_options)


class _FromPreset(Protocol):
    preset: str


def login_hint(agent: _FromPreset) -> str:
    """What a person does on the server's machine to log this agent in."""
    preset = PRESETS.get(agent.preset)
    return preset.login if preset and preset.login else "log in with the agent's own program"


def install_command(preset: Preset) -> str:
    """The command that installs a preset's agent, or "" where we know none."""
    return f"npm install -g {' '.join(preset.packages)}" if preset.packages else ""
