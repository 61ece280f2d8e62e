"""The agents that actp knows how to start, as data. Settings name one with `preset`."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    command: str
    args: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # npm's NAME@VERSION, exact.
    source: str = ""  # Where to get an agent that has no package.
    agent_id: str = ""  # In settings that we write, where it is not the preset's key.
    cli: str = ""  # The agent's own program, where `command` is a separate adapter.
    login: str = ""
    login_args: tuple[str, ...] = ()  # Make `command` do the same.
    piped_login_args: tuple[str, ...] = ()  # The same, with no terminal and no local browser.
    login_files: tuple[str, ...] = ()  # Under the home folder.
    keys: tuple[str, ...] = ()  # Variables that stand in for a login.
    key_settings: tuple[str, ...] = ()  # Other variables that a client may offer with a key.
    rival_variables: tuple[str, ...] = ()  # Variables that would outrank an offered key.
    secret_variables: tuple[str, ...] = ()  # Other logins, which a sandbox does not get either.
    key_auth_method: str = ""  # The ACP authentication method that means "use the key".
    config_folder: str = ""  # Under the home folder, unless `config_variable` moves it.
    config_variable: str = ""
    login_variable: str = ""  # Keeps the login in place while `config_variable` moves the rest.
    isolate_config: bool = False
    project_settings: tuple[str, ...] = ()  # Names in a project that can make the agent run code.
    # In a set-up's `_meta`: the milliseconds to wait for MCP servers, if it would not by itself.
    mcp_wait_key: str = ""
    # Modes in which the agent changes nothing unasked. `--no` and `auto_deny` allow only these,
    # and switch to the first. With none, and without `always_asks`, they refuse to start.
    asking_modes: tuple[str, ...] = ()
    # A JSON file under the home folder, then the keys in it that lead to the first mode.
    mode_setting: tuple[str, ...] = ()
    always_asks: bool = False  # It has no modes, and asks before it changes anything.
    mode_answers: tuple[tuple[str, str], ...] = ()  # Permission options, and the modes they enter.
    unsafe_modes: tuple[str, ...] = ()  # Modes in which the agent stops asking for permission.
    unsafe_options: tuple[tuple[str, str], ...] = ()  # Option ids and values that do the same.
    unsafe_commands: tuple[str, ...] = ()  # Slash commands that do the same.

    @property
    def credentials(self) -> tuple[str, ...]:
        return (*self.keys, *self.key_settings)


_MODEL_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
_COPILOT_MODE = "https://agentclientprotocol.com/protocol/session-modes#"

_CLAUDE = Preset(
    name="Claude Code",
    command="claude-agent-acp",
    packages=("@agentclientprotocol/claude-agent-acp@0.117.1",),
    agent_id="claude",
    cli="claude",
    login="run `claude /login`",
    login_args=("--cli", "auth", "login"),
    piped_login_args=("--cli", "auth", "login"),
    login_files=(".claude/.credentials.json",),
    keys=("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"),
    rival_variables=(
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_FOUNDRY",
        "CLAUDE_CODE_USE_VERTEX",
    ),
    secret_variables=(
        "ANTHROPIC_FOUNDRY_API_KEY",
        "AWS_BEARER_TOKEN_BEDROCK",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ),
    config_folder=".claude",
    config_variable="CLAUDE_CONFIG_DIR",
    login_variable="CLAUDE_SECURESTORAGE_CONFIG_DIR",
    project_settings=(".claude", ".mcp.json"),
    # Not `plan`, in which a classifier may approve a command in the user's place.
    asking_modes=("default", "dontAsk"),
    mode_setting=(".claude/settings.json", "permissions", "defaultMode"),
    mode_answers=(
        ("allow-with-updates", "acceptEdits"),  # when it answers for an edit
        ("exit-plan-default", "default"),
        ("exit-plan-bypass", "bypassPermissions"),
        ("exit-plan-auto", "auto"),
        ("exit-plan-accept-edits", "acceptEdits"),
    ),
    unsafe_modes=("bypassPermissions",),
)
_CODEX = Preset(
    name="Codex",
    command="codex-acp",
    packages=("@agentclientprotocol/codex-acp@2.14.1",),
    cli="codex",
    login="run `codex login`",
    login_args=("login",),
    piped_login_args=("cli", "login", "--device-auth"),
    login_files=(".codex/auth.json",),
    keys=("OPENAI_API_KEY", "CODEX_API_KEY"),
    rival_variables=("CODEX_ACCESS_TOKEN",),
    secret_variables=("CODEX_ACCESS_TOKEN",),
    key_auth_method="api-key",
    config_folder=".codex",
    config_variable="CODEX_HOME",
    project_settings=(".codex",),
    mcp_wait_key="mcpStartupAwaitTimeoutMs",
    asking_modes=("read-only",),
    unsafe_modes=("agent-full-access", "full-access"),
)
_COPILOT = Preset(
    name="Copilot CLI",
    command="copilot",
    args=("--acp",),
    packages=("@github/copilot@1.0.102",),
    login="run `copilot login`",
    login_args=("login",),
    login_files=(".copilot/config.json",),
    keys=("COPILOT_GITHUB_TOKEN",),
    secret_variables=("GH_TOKEN", "GITHUB_TOKEN"),
    project_settings=(".copilot", ".mcp.json", ".github/hooks", ".github/copilot"),
    asking_modes=(f"{_COPILOT_MODE}agent", f"{_COPILOT_MODE}plan"),
    unsafe_modes=(f"{_COPILOT_MODE}autopilot",),
    unsafe_options=(("allow_all", "on"),),
    unsafe_commands=("/allow-all", "/yolo", "/autopilot"),
)

# Where two presets have one command, the first is the one that `actp init` writes.
PRESETS = {
    "claude-code": _CLAUDE,
    "claude-code-acp": replace(_CLAUDE, isolate_config=True),
    "codex": _CODEX,
    "codex-acp": _CODEX,
    "copilot": _COPILOT,
    "copilot-acp": replace(_COPILOT, args=("--acp", "--stdio")),
    "cursor": Preset(
        name="Cursor",
        command="cursor-agent",
        args=("acp",),
        source="https://cursor.com/cli",
        login="run `cursor-agent login`",
        keys=("CURSOR_API_KEY",),
        project_settings=(".cursor",),
        asking_modes=("ask", "plan"),  # Its `agent` mode asks for commands, but not for edits.
    ),
    "droid": Preset(
        name="Droid",
        command="droid",
        args=("exec", "--output-format", "acp"),
        packages=("@factory/cli@0.225.1",),
        login="run `droid` and type /login",
        keys=("FACTORY_API_KEY",),
        project_settings=(".factory",),
        asking_modes=("normal", "spec"),
        mode_answers=(
            ("proceed_auto_run", "auto-high"),  # It names no level, so assume the highest.
            ("proceed_auto_run_low", "auto-low"),
            ("proceed_auto_run_medium", "auto-medium"),
            ("proceed_auto_run_high", "auto-high"),
            ("proceed_new_session_low", "auto-low"),
            ("proceed_new_session_medium", "auto-medium"),
            ("proceed_new_session_high", "auto-high"),
        ),
        unsafe_modes=("auto-high",),
    ),
    "gemini": Preset(
        name="Gemini CLI",
        command="gemini",
        args=("--acp",),
        packages=("@google/gemini-cli@0.72.0",),
        login="run `gemini` and sign in",
        login_files=(".gemini/oauth_creds.json", ".gemini/google_accounts.json"),
        keys=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        rival_variables=("GOOGLE_GENAI_USE_GCA", "GOOGLE_CLOUD_ACCESS_TOKEN"),
        secret_variables=("GOOGLE_CLOUD_ACCESS_TOKEN",),
        key_auth_method="gemini-api-key",
        project_settings=(".gemini",),
        asking_modes=("default", "plan"),
        mode_answers=(("proceed_always", "autoEdit"),),  # when it answers for an edit
        unsafe_modes=("yolo",),
    ),
    "goose": Preset(
        name="Goose",
        command="goose",
        args=("acp",),
        source="https://github.com/block/goose",
        login="run `goose configure`",
        login_files=(".config/goose/config.yaml", ".config/goose/secrets.yaml"),
        keys=(*_MODEL_KEYS, "GOOGLE_API_KEY"),
        key_settings=("GOOSE_PROVIDER", "GOOSE_MODEL"),
        project_settings=(".goose",),
        # Its `auto` never asks. It is also its default, so it cannot be among `unsafe_modes`.
        asking_modes=("approve", "chat"),
    ),
    "grok": Preset(
        name="Grok",
        command="grok",
        args=("agent", "stdio"),
        project_settings=(".grok",),
        always_asks=True,
        mode_answers=(("enable-always-approve", "always-approve"),),
        unsafe_modes=("always-approve",),
        unsafe_commands=("/always-approve", "/yolo"),
    ),
    "kimi": Preset(
        name="Kimi Code",
        command="kimi",
        args=("acp",),
        packages=("@moonshot-ai/kimi-code@2.12.0",),
        login="run `kimi login`",
        login_args=("login",),
        login_files=(".kimi-code/credentials/kimi-code.json",),
        secret_variables=("KIMI_API_KEY", "KIMI_MODEL_API_KEY"),
        project_settings=(".kimi-code", ".mcp.json", ".kimi"),  # the last is the older kimi-cli's
        asking_modes=("plan",),  # in `default`, it edits the files of a Git repository unasked
        mode_answers=(("plan_approve", "default"), ("plan_reject_and_exit", "default")),
        unsafe_modes=("auto", "yolo"),
    ),
    # No mode of OpenCode asks as it comes: even `plan` runs commands. Pi and Prime never ask.
    "opencode": Preset(
        name="OpenCode",
        command="opencode",
        args=("acp",),
        packages=("opencode-ai@1.19.5",),
        login="run `opencode auth login`",
        login_args=("auth", "login"),
        login_files=(".local/share/opencode/auth.json",),
        keys=_MODEL_KEYS,
        project_settings=(".opencode", "opencode.json", "opencode.jsonc"),
    ),
    "pi": Preset(
        name="Pi",
        command="pi-acp",
        packages=("pi-acp@0.0.34", "@earendil-works/pi-coding-agent@1.11.0"),
        cli="pi",
        login="run `pi-acp --terminal-login`",
        login_args=("--terminal-login",),
        login_files=(".pi/agent/auth.json",),
        keys=_MODEL_KEYS,
        rival_variables=("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"),
        secret_variables=("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"),
        project_settings=(".pi",),
    ),
    "prime-agent": Preset(name="Prime Agent", command="prime-agent", args=("--mode", "acp")),
    "qwen-code": Preset(
        name="Qwen Code",
        command="qwen",
        args=("--acp",),
        packages=("@qwen-code/qwen-code@0.24.4",),
        login="run `qwen` and sign in",
        login_files=(".qwen/oauth_creds.json",),
        keys=("OPENAI_API_KEY",),
        key_auth_method="openai",
        project_settings=(".qwen",),
        mode_setting=(".qwen/settings.json", "tools", "approvalMode"),
        asking_modes=("default", "plan"),
        mode_answers=(
            ("proceed_always", "auto-edit"),  # when it answers for an edit or a plan
            ("proceed_once_and_switch_to_default", "default"),
            ("restore_previous", "auto"),  # the mode before `plan`, which is `auto` as it comes
        ),
        unsafe_modes=("yolo",),
    ),
    # With -P, Python files in a workspace cannot stand in for the modules that the agent imports.
    "demo": Preset(
        name="Demonstration agent",
        command=sys.executable,
        args=("-P", "-m", "actp.agents.demo"),
        asking_modes=("default", "plan"),
    ),
}

_AMBIGUOUS_MODES = frozenset(("auto",))  # Kimi's never asks, while Claude's still does at times.
# The names that are unsafe in any agent. `unsafe_modes(agent)` adds an agent's own.
UNSAFE_MODES = (
    frozenset(mode for preset in PRESETS.values() for mode in preset.unsafe_modes)
    - _AMBIGUOUS_MODES
)
UNSAFE_OPTIONS = frozenset(pair for preset in PRESETS.values() for pair in preset.unsafe_options)
SETUP_SCRIPT = ".actpsetup"  # at the top of a project; each job runs it
PROJECT_SETTINGS = frozenset(
    [SETUP_SCRIPT, *(name for preset in PRESETS.values() for name in preset.project_settings)]
)

_CUSTOM = Preset(name="", command="")
_PACKAGE_RUNNERS = frozenset(("npx", "bunx", "pnpx"))


class _Configured(Protocol):
    preset: str
    command: str
    args: list[str]
    credentials: list[str]


def preset_of(agent: _Configured) -> Preset:
    """An empty one for an agent that has only a `command`."""
    return PRESETS.get(agent.preset, _CUSTOM)


def known_preset(agent: _Configured) -> Preset | None:
    """The agent's preset, or else the one whose program its `command` runs.

    Use it for how the agent behaves. Installs and logins follow only an explicit `preset`.
    """
    if agent.preset in PRESETS:
        return PRESETS[agent.preset]
    program = _program_name(agent.command)
    package = _package_name(agent.args) if program in _PACKAGE_RUNNERS else ""
    for preset in PRESETS.values():
        if program == preset.command:  # never the demo's, which is a full path
            return preset
        if preset.packages and package == _package_name(preset.packages):
            return preset
    return None


def _program_name(command: str) -> str:
    name = re.split(r"[/\\]", command)[-1]
    return re.sub(r"\.(exe|cmd|bat)$", "", name, flags=re.IGNORECASE)


def _package_name(words: Sequence[str]) -> str:
    """The first word that is not a flag, without its `@VERSION`."""
    package = next((word for word in words if not word.startswith("-")), "")
    return re.sub(r"(?<=.)@.*", "", package)


def unsafe_modes(agent: _Configured) -> frozenset[str]:
    """The modes that switch this agent's permission questions off."""
    return UNSAFE_MODES.union((known_preset(agent) or _CUSTOM).unsafe_modes)


def credential_names(agent: _Configured) -> tuple[str, ...]:
    """The only variables that a client can hand to this agent."""
    return tuple(dict.fromkeys([*preset_of(agent).credentials, *agent.credentials]))


def replaces_login(agent: _Configured, offered: Iterable[str]) -> bool:
    """Whether one of the `offered` variables is a key that stands in for the agent's login."""
    return not set(offered).isdisjoint((known_preset(agent) or _CUSTOM).keys)


def login_hint(agent: _Configured) -> str:
    """What a person does on the server's machine to log this agent in."""
    preset = preset_of(agent)
    if preset.packages:  # its own program may be on no PATH
        return f"{preset.login}, or `actp runtimes login {agent.preset}`"
    return preset.login or "log in with the agent's own program"


def sandbox_login_hint(agent: _Configured) -> str:
    """The ways to a login for a sandboxed agent that does not get the owner's."""
    variable = next(iter(credential_names(agent)), "NAME")
    return (
        "A sandbox does not get the owner's login. Log in as yourself with `actp login`, or "
        f"connect with `--offer-env {variable}`, or have the server's owner set "
        "`share_login: true` for this agent"
    )
