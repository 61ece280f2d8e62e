"""Makes an agent use the key that a client offered, and keeps that key off the disk.

Most agents prefer a saved login to a key in their environment, so each needs its own steps.
None of them changes the owner's login or settings.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from actp.agents.launch import Launch
from actp.agents.overlay import Overlay
from actp.config import catalog
from actp.config.schema import Agent
from actp.errors import ActpError
from actp.wire.jsontext import Json, dig, object_at, text

_PROVIDERS = {"ANTHROPIC_API_KEY": "anthropic", "OPENAI_API_KEY": "openai"}
_GEMINI_AUTH_TYPE = re.compile(r'("selectedType"\s*:\s*")([^"]*)')  # The file may hold comments.
_CLAUDE_PROVIDER_VARIABLE = re.compile(r"ANTHROPIC_(BASE_URL|CUSTOM_HEADERS|\w*MODEL\w*)")


def apply(launch: Launch, agent: Agent, values: dict[str, str], overlay: Overlay) -> None:
    """Changes `launch` to run on the offered `values`. Blocks. Raises ActpError."""
    preset = catalog.known_preset(agent)
    has_key = catalog.replaces_login(agent, values)
    if preset and has_key:
        for name in (*preset.keys, *preset.rival_variables):
            launch.env.pop(name, None)
    launch.env |= values
    if not preset or not values:
        return
    try:
        if preset.command == "codex-acp":  # It would save any variable, not only a key.
            _prepare_codex(launch, overlay, has_key)
        elif has_key and preset.command in _PREPARE:
            _PREPARE[preset.command](launch, overlay)
    except (OSError, ValueError) as error:
        raise ActpError(
            f"cannot make agent {agent.id} run on the offered {' and '.join(values)}: {error}. "
            "Fix that, or connect without `--offer-env`."
        ) from None


def _prepare_claude(launch: Launch, overlay: Overlay) -> None:
    """Its settings files can name a key or a key helper, and they outrank the environment."""
    launch.env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] = "1"
    folder = launch.env.get("CLAUDE_CONFIG_DIR") or ".claude"
    settings = object_at(overlay.read(os.path.join(folder, "settings.json")))
    if settings.get("apiKeyHelper") and "ANTHROPIC_API_KEY" not in launch.env:
        raise ValueError("with `apiKeyHelper` in its settings, it takes only ANTHROPIC_API_KEY")
    # The variable above also hides the owner's choice of address and models, so pass those on.
    variables = object_at(settings, "env")
    for name in filter(_CLAUDE_PROVIDER_VARIABLE.fullmatch, variables):
        if value := text(variables, name).replace("\0", ""):
            launch.env[name] = value
    if launch.env.get("ANTHROPIC_BASE_URL"):
        # It would now try auto mode's server-side check through a gateway, and warn in the reply.
        launch.env.setdefault("CLAUDE_CODE_AUTO_MODE_SERVER", "0")


def _prepare_codex(launch: Launch, overlay: Overlay, has_key: bool) -> None:
    """Only Codex's command line overrides these settings, so the adapter starts it by a script."""
    overrides = ["-c", "features.shell_snapshot=false"]  # A snapshot holds every variable.
    # The adapter replaces `features` for each session, with those in this variable.
    settings = _parse(os.fsencode(launch.env.get("CODEX_CONFIG", "")), "CODEX_CONFIG")
    settings.pop("features.shell_snapshot", None)
    _make_path(settings, ["features"])["shell_snapshot"] = False
    launch.env["CODEX_CONFIG"] = json.dumps(settings)
    if has_key:
        # With an in-memory store, Codex neither reads, writes nor deletes `auth.json`.
        overrides += ["-c", "cli_auth_credentials_store=ephemeral"]
        launch.env["DEFAULT_AUTH_REQUEST"] = json.dumps({"methodId": "api-key"})
        launch.env.pop("APP_SERVER_LOGS", None)  # That log would hold the login request.
    launch.env["ACTP_CODEX"] = launch.env.get("CODEX_PATH") or _bundled_codex(launch.argv[0])
    script = f'#!/bin/sh\nexec "$ACTP_CODEX" "$@" {shlex.join(overrides)}\n'
    name = "codex-with-key" if has_key else "codex"
    launch.env["CODEX_PATH"] = overlay.write(name, script.encode(), executable=True)


def _bundled_codex(adapter: str) -> str:
    """The Codex that Node would resolve for the adapter, or else the one on PATH."""
    for folder in Path(adapter).resolve().parents:
        # Other folders, such as /tmp above an install, may be anyone's to write in.
        packages = folder if folder.name == "node_modules" else folder / "node_modules"
        program = packages / "@openai/codex/bin/codex.js"
        if "node_modules" in folder.parts and program.is_file():
            return str(program)
    return "codex"


def _prepare_gemini(launch: Launch, overlay: Overlay) -> None:
    """Its settings choose the kind of login, so it gets a copy that chooses the key."""
    folder = os.path.join(launch.env.get("GEMINI_CLI_HOME", ""), ".gemini")
    settings = overlay.read(os.path.join(folder, "settings.json")).decode(errors="replace")
    selected = _GEMINI_AUTH_TYPE.search(settings)
    if not (selected and selected[2] == "vertex-ai" and "GOOGLE_API_KEY" in launch.env):
        settings = _GEMINI_AUTH_TYPE.sub(r"\1gemini-api-key", settings)
        launch.env["GEMINI_API_KEY"] = (
            launch.env.get("GEMINI_API_KEY") or launch.env["GOOGLE_API_KEY"]
        )
    left_out = ("settings.json", "oauth_creds.json", "google_accounts.json")
    mirror = overlay.mirror(folder, ".gemini", history="tmp", left_out=left_out)
    overlay.write(".gemini/settings.json", settings.encode() or b"{}")
    launch.env["GEMINI_CLI_HOME"] = os.path.dirname(mirror)


def _prepare_opencode(launch: Launch, overlay: Overlay) -> None:
    launch.env["OPENCODE_AUTH_CONTENT"] = "{}"  # It reads this in place of `auth.json`.
    # These inline settings outrank a key in its settings files.
    inline = launch.env.get("OPENCODE_CONFIG_CONTENT", "")
    settings = _parse(os.fsencode(inline), "OPENCODE_CONFIG_CONTENT")
    for variable in _PROVIDERS.keys() & launch.env.keys():
        options = _make_path(settings, ("provider", _PROVIDERS[variable], "options"))
        options["apiKey"] = f"{{env:{variable}}}"
    launch.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(settings)


def _prepare_pi(launch: Launch, overlay: Overlay) -> None:
    """Keys in `auth.json` and `models.json` outrank the environment, so it gets neither."""
    folder = launch.env.get("PI_CODING_AGENT_DIR") or ".pi/agent"
    models = _parse(overlay.read(os.path.join(folder, "models.json")), "models.json")
    for provider in _PROVIDERS.values():
        object_at(models, "providers", provider).pop("apiKey", None)
    left_out = ("auth.json", "models.json")
    mirror = overlay.mirror(folder, "pi", history="sessions", left_out=left_out)
    overlay.write("pi/models.json", json.dumps(models or {"providers": {}}).encode())
    launch.env["PI_CODING_AGENT_DIR"] = mirror


def _prepare_qwen(launch: Launch, overlay: Overlay) -> None:
    """Its settings choose the kind of login, unless its command line does."""
    if not any(word.startswith("--auth-type") for word in launch.argv):
        launch.argv.append("--auth-type=openai")


def _parse(content: bytes, name: str) -> Json:
    """A JSON object, which may be absent or have lines of comment. Raises ValueError."""
    plain = re.sub(rb"(?m)^\s*//.*", b"", content).strip()
    document = dig(plain or b"{}")
    if not isinstance(document, dict):
        raise ValueError(f"its {name} is not a plain JSON object")
    return document


def _make_path(document: Json, path: Collection[str]) -> Json:
    """The object at `path`, which is created if it is missing."""
    for key in path:
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    return document


_PREPARE: dict[str, Callable[[Launch, Overlay], None]] = {
    "claude-agent-acp": _prepare_claude,
    "gemini": _prepare_gemini,
    "opencode": _prepare_opencode,
    "pi-acp": _prepare_pi,
    "qwen": _prepare_qwen,
}
