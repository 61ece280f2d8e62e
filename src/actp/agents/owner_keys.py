"""Finds the key that Claude Code, Codex or Gemini would use for the owner, and where it goes."""

import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field

from actp.agents import homes
from actp.config.catalog import Preset
from actp.system.links import Untrusted, read_exactly, resolve
from actp.wire.jsontext import Json, dig, object_at, text

SETTINGS_BYTES = 64 << 20  # Claude Code's `.claude.json` grows with use
SHORTEST_SECRET_CHARACTERS = 10  # a shorter one, as local models take, is also an ordinary word
OPENAI = "openai"  # Codex's own provider

_CLAUDE_KEYS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN")
_CLAUDE_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_FOUNDRY", "CLAUDE_CODE_USE_VERTEX")
_DOTENV_LINE = re.compile(r"""(?m)^\s*(?:export\s+)?(\w+)\s*=\s*["']?([^"'#\r\n]*)""")
_GEMINI_MODEL = r"/v1\w*/(publishers/google/)?models/\w[\w.-]*"


@dataclass
class Key:
    """How to reach a model on the owner's account."""

    base_url: str
    headers: dict[str, str]
    paid_requests: str
    free_requests: str
    variable: str  # gives the agent its placeholder
    url_variable: str = ""  # gives the agent the proxy's address; Codex has none
    provider: str = ""  # Codex resumes a session only under the same one
    query: dict[str, str] = field(default_factory=dict)


class Owner:
    """The owner's variables and files, and the secrets that have been found in them."""

    def __init__(
        self, preset: Preset, env: dict[str, str], untrusted: Untrusted, *, shares_login: bool
    ) -> None:
        self.preset = preset
        self.env = env
        self.shares_login = shares_login
        self.files: dict[str, bytes] = {}  # those that were read, by real path
        self.secrets: set[str] = set()
        self.key_variables: set[str] = set()
        self._untrusted = untrusted

    def read(self, name: str) -> bytes:
        """The file that is usually at `name` under a home folder. It is empty if it is missing."""
        return self.read_path(homes.owners_path(self.preset, name, self.env))

    def read_path(self, path: str) -> bytes:
        real = resolve(os.path.abspath(path), self._untrusted)
        if content := read_exactly(real, SETTINGS_BYTES):
            self.files[real] = content
        return content or b""

    def note(self, secret: str) -> str:
        self.secrets.add(secret.strip())
        return secret.strip()

    def variable(self, name: str, *sources: Json) -> str:
        """A secret, from the first source that has it. The others' values are noted too."""
        self.key_variables.add(name)
        return next(filter(None, [self.note(text(source, name)) for source in sources]), "")

    def headers(self, headers: Json) -> dict[str, str]:
        return {name.strip(): self.note(text(headers, name)) for name in headers}


def find(owner: Owner) -> Key | None:
    """Raises ValueError for settings that cannot be read."""
    finder = _FINDERS.get(owner.preset.command)
    return finder(owner) if finder else None


def _claude(owner: Owner) -> Key | None:
    settings = owner.read(".claude/settings.json")
    from_settings = object_at(settings, "env")
    sources = from_settings, owner.env  # its settings outrank its environment
    env = owner.env | from_settings
    bearer, key, subscription = (owner.variable(name, *sources) for name in _CLAUDE_KEYS)
    folder = owner.env.get("CLAUDE_CONFIG_DIR") or homes.real_home()
    saved = owner.note(text(owner.read_path(os.path.join(folder, ".claude.json")), "primaryApiKey"))
    if not owner.shares_login:
        owner.note(text(settings, "apiKeyHelper"))
    if any(text(env, name).lower() not in ("", "0", "false") for name in _CLAUDE_CLOUDS):
        return None
    if not (bearer or key or subscription or saved):
        return None
    variable = "ANTHROPIC_API_KEY"
    headers = {"authorization": f"Bearer {bearer}"} if bearer else {}
    if key:
        headers["x-api-key"] = key
    elif subscription and not bearer:
        variable = "CLAUDE_CODE_OAUTH_TOKEN"
        headers["authorization"] = f"Bearer {subscription}"
    elif not bearer:
        headers["x-api-key"] = saved
    custom = owner.variable("ANTHROPIC_CUSTOM_HEADERS", *sources).splitlines()
    return Key(
        base_url=text(env, "ANTHROPIC_BASE_URL") or "https://api.anthropic.com",
        headers=headers | owner.headers(_header_lines(custom)),
        paid_requests="POST /v1/messages",
        free_requests=r"POST /v1/messages/count_tokens|GET /v1/models(/\w[\w.-]*)?",
        variable=variable,
        url_variable="ANTHROPIC_BASE_URL",
    )


def _codex(owner: Owner) -> Key | None:
    settings = _codex_settings(owner)
    login = owner.read(".codex/auth.json")
    request = owner.env.get("DEFAULT_AUTH_REQUEST", "").encode()
    saved_key = owner.note(text(login, "OPENAI_API_KEY"))
    keys = [
        saved_key,
        owner.note(text(request, "_meta", "api-key", "apiKey")),
        *(owner.variable(name, owner.env) for name in ("CODEX_API_KEY", "OPENAI_API_KEY")),
    ]
    key = next(filter(None, keys), "")
    if owner.shares_login and dig(login, "tokens") and not saved_key:
        key = ""  # Codex prefers its login to a variable
    providers = object_at(settings, "model_providers")
    routes = {
        name: _codex_provider(owner, name, object_at(providers, name), key) for name in providers
    }
    if gateway := object_at(request, "_meta", "gateway"):
        headers = owner.headers(object_at(gateway, "headers"))
        return _codex_key(text(gateway, "baseUrl"), headers, "custom-gateway")
    chosen = owner.env.get("MODEL_PROVIDER") or text(settings, "model_provider") or OPENAI
    if chosen != OPENAI:
        return routes.get(chosen)
    if not key:
        return None
    return _codex_key(text(settings, "openai_base_url"), {"authorization": f"Bearer {key}"}, OPENAI)


def _codex_settings(owner: Owner) -> Json:
    try:
        settings = tomllib.loads(owner.read(".codex/config.toml").decode())
    except ValueError as error:
        raise ValueError(f"its config.toml is not valid: {error}") from None
    settings |= object_at(settings, "profiles", text(settings, "profile"))
    inline = object_at(owner.env.get("CODEX_CONFIG", "").encode())
    providers = object_at(settings, "model_providers") | object_at(inline, "model_providers")
    return settings | inline | {"model_providers": providers}


def _codex_provider(owner: Owner, name: str, provider: Json, openai_key: str) -> Key | None:
    headers = owner.headers(object_at(provider, "http_headers"))
    variables = object_at(provider, "env_http_headers")
    for header in variables:
        if found := owner.variable(text(variables, header), owner.env):
            headers[header] = found
    key = owner.note(text(provider, "experimental_bearer_token"))
    key = owner.variable(text(provider, "env_key"), owner.env) or key
    if provider.get("requires_openai_auth") and not (key := key or openai_key):
        return None
    if key:
        headers["authorization"] = f"Bearer {key}"
    if not headers:
        return None
    found_key = _codex_key(text(provider, "base_url"), headers, name)
    found_key.query = {k: str(v) for k, v in object_at(provider, "query_params").items()}
    return found_key


def _codex_key(base_url: str, headers: dict[str, str], provider: str) -> Key:
    return Key(
        base_url=base_url or "https://api.openai.com/v1",
        headers=headers,
        paid_requests="POST /responses(/compact)?",
        free_requests="GET /models",
        variable="OPENAI_API_KEY",
        provider=provider,
    )


def _gemini(owner: Owner) -> Key | None:
    home = owner.env.get("GEMINI_CLI_HOME") or homes.real_home()
    own_dotenv = _read_dotenv(owner, os.path.join(home, ".gemini/.env"))
    home_dotenv = _read_dotenv(owner, os.path.join(home, ".env"))
    sources = owner.env, own_dotenv, home_dotenv
    env = home_dotenv | own_dotenv | owner.env
    gemini, google = (owner.variable(name, *sources) for name in owner.preset.keys)
    vertex = env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true"
    key = google if vertex else gemini or google
    if not key:
        return None
    headers = {"x-goog-api-key": key}
    if env.get("GEMINI_API_KEY_AUTH_MECHANISM") == "bearer":
        headers["authorization"] = f"Bearer {key}"
    custom = re.split(r",(?=\s*[^,:]+:)", owner.variable("GEMINI_CLI_CUSTOM_HEADERS", *sources))
    url_variable = "GOOGLE_VERTEX_BASE_URL" if vertex else "GOOGLE_GEMINI_BASE_URL"
    host = "aiplatform" if vertex else "generativelanguage"
    return Key(
        base_url=env.get(url_variable, "").strip() or f"https://{host}.googleapis.com",
        headers=headers | owner.headers(_header_lines(custom)),
        paid_requests=f"POST {_GEMINI_MODEL}:(streamG|g)enerateContent",
        free_requests=f"POST {_GEMINI_MODEL}:countTokens",
        variable="GOOGLE_API_KEY" if vertex else "GEMINI_API_KEY",
        url_variable=url_variable,
    )


def _read_dotenv(owner: Owner, path: str) -> dict[str, str]:
    return dict(_DOTENV_LINE.findall(owner.read_path(path).decode(errors="replace")))


def _header_lines(lines: list[str]) -> Json:
    return dict(line.split(":", 1) for line in lines if ":" in line)


_FINDERS: dict[str, Callable[[Owner], Key | None]] = {
    "claude-agent-acp": _claude,
    "codex-acp": _codex,
    "gemini": _gemini,
}
