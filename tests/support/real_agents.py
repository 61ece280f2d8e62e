"""Unmodified Claude Code and Codex, set up to talk only to a ScriptedModel.

Each function writes the agent's own settings under `home`, and returns an entry for `agents:`.
"""

import json

from .programs import need

KEY = "made-up-key"


def claude(home, model_url):
    need("claude-agent-acp")
    # Claude's own default mode writes in the project without asking.
    write(home / ".claude/settings.json", json.dumps({"permissions": {"defaultMode": "default"}}))
    env = {
        "ANTHROPIC_BASE_URL": model_url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return {"id": "claude", "preset": "claude-code", "env": env}


def codex(home, model_url):
    need("codex-acp")
    # With a model that it does not know, Codex adds a warning to every reply.
    settings = f"""\
check_for_update_on_startup = false
model = "gpt-5.5"
model_provider = "scripted"
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.scripted]
name = "scripted"
base_url = "{model_url}/v1"
wire_api = "responses"
env_key = "SCRIPTED_API_KEY"
"""
    write(home / ".codex/config.toml", settings)
    env = {"SCRIPTED_API_KEY": KEY, "NO_BROWSER": "1", "INITIAL_AGENT_MODE": "read-only"}
    return {"id": "codex", "preset": "codex", "env": env}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
