"""What the YAML files hold. Fields are named as the keys, and an annotation names their parser."""

import os
from typing import Annotated

import msgspec
from msgspec import field

from actp.config import values
from actp.config.budgets import parse_budget
from actp.config.catalog import PRESETS
from actp.config.home import in_home, settings_path
from actp.config.saved_remote import Location, SavedRemote
from actp.errors import ActpError
from actp.wire import forwarding

SETTINGS_VERSION = 1
EVERY = "*"
DEFAULT_LISTEN = "127.0.0.1:7860"
NO_PORT = "off"
MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR
GB = 2**30
SANDBOXED_COPY_BYTES = 10 * GB


def _parse_tunnel_mode(text: str) -> str:
    # Tools that read `off` as a boolean write it back as `false`.
    return "off" if text.lower() == "false" else values.one_of("off", "quick", "named")(text)


parse_agent_id = values.matching(
    r"[a-z0-9][a-z0-9_-]{0,63}", "use up to 64 lower-case letters, digits, - and _"
)
_parse_hash = values.matching(
    r"sha256:.*", "must be sha256: and the token's hash, never the token; use `actp token create`"
)
_parse_public_url = values.matching(
    r"https?://[^\s/?#@]+[^\s?#]*", "write an address like https://example.com/actp"
)
parse_forbidden = values.one_of(*forwarding.KINDS, forwarding.LOGIN)
Duration = Annotated[float, values.parse_duration]
Size = Annotated[int, values.parse_size]
Permissions = Annotated[str, values.one_of("forward", "auto_allow", "auto_deny")]


class Workspace(msgspec.Struct):
    name: str
    path: Annotated[str, values.parse_folder]


class Agent(msgspec.Struct, kw_only=True):
    id: Annotated[str, parse_agent_id]
    name: str = ""
    description: str = ""
    preset: Annotated[str, values.one_of(*PRESETS)] = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    env_remove: list[str] = []
    permissions: Permissions = "forward"
    max_links: int = 16
    on_client_exit: Annotated[str, values.one_of("finish", "cancel")] = "finish"
    max_unattended: Duration = 0.0  # No limit.
    unattended_questions: Annotated[str, values.one_of("wait", "cancel")] = "wait"
    keep_session_meta: list[str] = []
    allowed_modes: list[str] = []
    asking_modes: list[str] = []
    spare: bool = True
    isolate_config: bool | None = None  # None defers to the preset.
    credentials: list[str] = []
    share_login: bool = False
    sandbox_read: list[Location] = []
    sandbox_network: Annotated[str, values.one_of("outbound", "host")] = "outbound"
    sandbox_reach: list[Annotated[str, values.parse_network]] = []
    sandbox_processes: int = 2048  # With their threads. 0 is no limit, here and below.
    sandbox_memory: Annotated[int | None, values.parse_size] = None  # A share of the machine's.
    sandbox_tmp: Annotated[int | None, values.parse_size] = None

    def __post_init__(self) -> None:
        preset = PRESETS.get(self.preset)
        self.name = self.name or (preset.name if preset else self.id)
        if preset and not self.command:
            self.command = preset.command
            self.args = self.args or list(preset.args)


class Token(msgspec.Struct, kw_only=True):
    name: Annotated[str, values.parse_label]
    hash: Annotated[str, _parse_hash]
    agents: list[str] = []
    workspaces: list[str] = []
    default_workspace: str = ""
    cwd_fallback: bool = False
    mcp_servers: Annotated[str, values.one_of("none", "remote", "all")] = "remote"
    forbid: list[Annotated[str, parse_forbidden]] = []
    permissions: Permissions = ""  # Empty defers to the agent's setting.
    max_links: int = 8
    map: dict[str, str] = {}
    user: Annotated[str, values.parse_label] = ""
    expires: Annotated[float | None, values.parse_time] = None
    sandbox: bool | None = None
    git_author: Annotated[str, values.parse_author] = ""
    budget: Annotated[int, parse_budget] = 0  # A model's tokens for each day. No limit.
    copies: bool | None = None  # None allows them, unless every permission is refused.
    own_copy: bool = False  # Its user works in a copy of each workspace.
    copy_space: Annotated[int | None, values.parse_size] = None  # 0 is no limit.
    notify: list[str] = []
    parent: str = ""  # A paired device's token has this token's settings, whatever they become.
    parent_hash: str = ""  # A new token under the parent's name has no children.

    def __post_init__(self) -> None:
        self.user = self.user or self.name
        self.hash = self.hash.lower()

    @property
    def sandboxed(self) -> bool:
        return EVERY not in self.workspaces if self.sandbox is None else self.sandbox

    @property
    def forbidden(self) -> set[str]:
        """A token that may not act through an agent may not act on the host by other ways."""
        only_reads = self.permissions == "auto_deny" and not self.sandboxed
        implied = [forwarding.PORTS, forwarding.LOGIN] if only_reads else []
        return {*self.forbid, *implied}

    @property
    def copy_bytes(self) -> int:
        """The disk space for all of its user's copies. 0 is no limit."""
        if self.copy_space is None:
            return SANDBOXED_COPY_BYTES if self.sandboxed else 0
        return self.copy_space

    @property
    def account(self) -> str:
        """The token whose budget it spends. A paired device shares its parent's."""
        return self.parent or self.name

    def may_use(self, agent_id: str) -> bool:
        return EVERY in self.agents or agent_id in self.agents

    def usable(self, server: "ServerSettings") -> list[Agent]:
        return [agent for agent in server.agents if self.may_use(agent.id)]

    def granted(self, server: "ServerSettings") -> list[Workspace]:
        if EVERY in self.workspaces:
            return list(server.workspaces)
        return [workspace for workspace in server.workspaces if workspace.name in self.workspaces]

    def expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires


class Audit(msgspec.Struct, kw_only=True):
    log_prompts: bool = False


class Tunnel(msgspec.Struct, kw_only=True):
    provider: str = "cloudflare"
    mode: Annotated[str, _parse_tunnel_mode] = "off"
    token_env: Annotated[str, values.parse_tunnel_variable] = ""


class Nats(msgspec.Struct, kw_only=True):
    url: str
    jetstream_prefix: str = "$JS.API"
    user: str = ""
    password_file: Location = ""
    credentials_file: Location = ""
    tls_ca: Location = ""
    tls_cert: Location = ""
    tls_key: Location = ""
    insecure: bool = False


class Fleet(Nats, kw_only=True):
    name: Annotated[str, parse_agent_id]


class ServerSettings(msgspec.Struct, kw_only=True):
    name: str = ""
    listen: str = DEFAULT_LISTEN
    tls_cert: Location = ""
    tls_key: Location = ""
    insecure_listen: bool = False
    public_url: Annotated[str, _parse_public_url] = ""
    idle_close: Duration = 10 * MINUTE
    prompt_timeout: Duration = DAY
    reopen_grace: Duration = 2 * MINUTE
    notify_after: Duration = 20.0
    push_origins: list[str] = []
    max_jobs: int = 4  # At work at once.
    job_command_timeout: Duration = HOUR  # 0 is no limit.
    spool_limit: Size = GB
    transcript_age: Duration = 30 * DAY
    transcript_limit: Size = 2 * GB
    log_dir: Location = field(default_factory=lambda: in_home("logs"))
    state_dir: Location = field(default_factory=lambda: in_home("state"))
    tokens_file: Location = field(default_factory=lambda: in_home("tokens.yaml"))
    shell_env: bool = True
    audit: Audit = field(default_factory=Audit)
    tunnel: Tunnel = field(default_factory=Tunnel)
    harness_route: bool = False
    metrics: bool = False
    fleet: Fleet | None = None
    workspaces: list[Workspace] = []
    agents: list[Agent] = []
    tokens: list[Token] = []

    @property
    def has_port(self) -> bool:
        return self.listen.lower() not in (NO_PORT, "false")

    @property
    def address(self) -> tuple[str, int]:
        """The default one, if it has no port."""
        return values.parse_address(self.listen if self.has_port else DEFAULT_LISTEN)

    @property
    def socket(self) -> str:
        """Where it listens for clients that come by ssh."""
        return os.path.join(self.state_dir, "server.sock")

    @property
    def restart_note(self) -> str:
        """A file that exists while it restarts itself."""
        return os.path.join(self.state_dir, "restarting")

    def agent(self, agent_id: str) -> Agent | None:
        return next((agent for agent in self.agents if agent.id == agent_id), None)


class Dashboard(msgspec.Struct, kw_only=True):
    terminal: bool = False


class SettingsFile(msgspec.Struct, kw_only=True):
    version: int = SETTINGS_VERSION
    remotes_file: Location = field(default_factory=lambda: in_home("remotes.yaml"))
    remotes: list[SavedRemote] = []
    dashboard: Dashboard = field(default_factory=Dashboard)
    server: ServerSettings | None = None


class Settings(SettingsFile, kw_only=True):
    path: str = field(default_factory=settings_path)

    def require_server(self) -> ServerSettings:
        if self.server is None:
            raise ActpError(
                f"there is no `server` section in {self.path}. On the machine with the agents, "
                "run `actp init FOLDER` to write one. For a host that `actp up` set up, use "
                "`actp on NAME COMMAND`."
            )
        return self.server


class TokensFile(msgspec.Struct):
    tokens: list[Token] = []


class RemotesFile(msgspec.Struct):
    remotes: list[SavedRemote] = []
