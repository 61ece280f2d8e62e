"""Unmodified agents, set up to talk only to a ScriptedModel.

Each function writes the agent's own settings under `home`, and returns an entry for `agents:`.
With `installed=False` the program need not be there, since actp is to install it.
"""

import json

from .programs import need

KEY = "made-up-key"


def claude(home, model_url):
    # Claude's own default mode writes in the project without asking.
    write(home / ".claude/settings.json", json.dumps({"permissions": {"defaultMode": "default"}}))
    return isolated_claude(home, model_url) | {"preset": "claude-code"}


def isolated_claude(home, model_url, installed=True):
    if installed:
        need("claude-agent-acp")
    env = {
        "ANTHROPIC_BASE_URL": model_url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return {"id": "claude", "preset": "claude-code-acp", "env": env}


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


def gemini(home, model_url, installed=False):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    write(home / ".gemini/settings.json", json.dumps(settings))
    env = {"GOOGLE_GEMINI_BASE_URL": model_url, "GEMINI_API_KEY": KEY}
    args = ["--acp", "--model", "gemini-2.5-flash"]
    return {"id": "gemini", "preset": "gemini", "args": args, "env": env}


def opencode(home, model_url, installed=False):
    provider = {
        "options": {"baseURL": f"{model_url}/v1", "apiKey": KEY},
        "models": {"scripted": {}},
    }
    settings = {
        "autoupdate": False,
        "share": "disabled",
        "model": "anthropic/scripted",
        "enabled_providers": ["anthropic"],
        "provider": {"anthropic": provider},
    }
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    env |= {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "npm_config_offline": "true"}
    return {"id": "opencode", "preset": "opencode", "env": env}


def copilot(home, model_url, installed=False):
    env = {
        "COPILOT_OFFLINE": "true",
        "COPILOT_AUTO_UPDATE": "false",
        "COPILOT_MODEL": "claude-sonnet-4.5",
        "COPILOT_PROVIDER_TYPE": "anthropic",
        "COPILOT_PROVIDER_BASE_URL": model_url,
        "COPILOT_PROVIDER_API_KEY": KEY,
    }
    return {"id": "copilot", "preset": "copilot-acp", "env": env}


def pi(home, model_url, installed=False):
    provider = {"baseUrl": model_url, "apiKey": KEY, "api": "anthropic-messages"}
    models = {"providers": {"scripted": provider | {"models": [{"id": "scripted"}]}}}
    settings = {"defaultProvider": "scripted", "defaultModel": "scripted", "quietStartup": True}
    write(home / ".pi/agent/models.json", json.dumps(models))
    write(home / ".pi/agent/settings.json", json.dumps(settings))
    env = {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
    return {"id": "pi", "preset": "pi", "env": env | {"npm_config_offline": "true"}}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
