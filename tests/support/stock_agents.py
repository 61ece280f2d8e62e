"""Agents as they come: their own provider and their own default mode, with no key and no login.

Only the provider's address is changed, to a ScriptedModel's, and calls to other hosts are off.
"""

import json

from .real_agents import write

OTHERS = ("gemini", "opencode", "copilot", "pi", "qwen")


def claude(home, model_url):
    env = {
        "ANTHROPIC_BASE_URL": model_url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return {"id": "claude", "preset": "claude-code", "env": env}


def codex(home, model_url):
    # Codex takes the address from no variable. The script speaks the tools of this one model.
    settings = f"""\
check_for_update_on_startup = false
model = "gpt-5.5"
openai_base_url = "{model_url}/v1"
chatgpt_base_url = "{model_url}/backend-api"
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""
    write(home / ".codex/config.toml", settings)
    return {"id": "codex", "preset": "codex", "env": {"NO_BROWSER": "1"}}


def gemini(home, model_url):
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    write(home / ".gemini/settings.json", json.dumps(settings))
    env = {"GOOGLE_GEMINI_BASE_URL": model_url, "GEMINI_MODEL": "gemini-2.5-flash"}
    return {"id": "gemini", "preset": "gemini", "env": env}


def opencode(home, model_url):
    settings = {
        "autoupdate": False,
        "model": "anthropic/claude-haiku-4-5",
        "enabled_providers": ["anthropic"],
        "provider": {"anthropic": {"options": {"baseURL": f"{model_url}/v1"}}},
    }
    write(home / ".config/opencode/opencode.json", json.dumps(settings))
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    return {"id": "opencode", "preset": "opencode", "env": env | {"npm_config_offline": "true"}}


def pi(home, model_url):
    models = {"providers": {"anthropic": {"baseUrl": model_url}}}
    write(home / ".pi/agent/models.json", json.dumps(models))
    write(home / ".pi/agent/settings.json", json.dumps({"quietStartup": True}))
    env = {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
    return {"id": "pi", "preset": "pi", "env": env | {"npm_config_offline": "true"}}


def qwen(home, model_url):
    settings = {
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    write(home / ".qwen/settings.json", json.dumps(settings))
    env = {"OPENAI_BASE_URL": f"{model_url}/v1", "OPENAI_MODEL": "scripted"}
    return {"id": "qwen", "preset": "qwen-code", "env": env}
