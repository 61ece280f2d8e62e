"""On the host: answers one question of `messages`, which is its argument, on stdout."""

import getpass
import os
import sys
import time
from pathlib import Path

import msgspec

from actp.agents.install import presets_here
from actp.agents.launch import base_environment
from actp.config.catalog import PRESETS
from actp.config.home import home, settings_path
from actp.config.last_run import load_despite_mistakes
from actp.config.names import short_name, unused_name
from actp.config.schema import NO_PORT, ServerSettings, Settings, Token
from actp.config.settings import load_settings
from actp.config.setup import write_server_settings
from actp.config.tokens import create_token, load_tokens, revoke_token
from actp.errors import ActpError
from actp.hosts import programs, server
from actp.hosts.layout import in_programs
from actp.hosts.messages import Inspect, Question, Start, Started, Stop, Stopped
from actp.system import logout

ON_DEMAND = ("claude-code", "codex")
WORKSPACE = "home"
FIRST_SETTINGS = "first-settings.yaml"  # as we wrote them, so that a purge can tell them unchanged


def main() -> None:
    question = msgspec.json.decode(sys.argv[1], type=Question)
    try:
        sys.stdout.buffer.write(msgspec.json.encode(_answer(question)))
    except (ActpError, OSError) as error:
        sys.exit(str(error))


def _answer(question: Question) -> object:
    match question:
        case Inspect():
            env = base_environment(load_settings().server or ServerSettings())
            return programs.missing_tools(env["PATH"])
        case Start():
            return _start(question)
        case Stop():
            return _stop(question)


def _start(question: Start) -> Started:
    warnings = programs.link_tools(question.tools)
    settings = load_settings()
    is_new = settings.server is None
    if is_new:
        settings = _write_settings()
    outcome, running = server.bring_up(settings, os.path.realpath(sys.prefix))
    programs.remove_unused()
    text, token = _find_or_create_token(settings.require_server(), question)
    return Started(
        outcome=outcome,
        version=running.status()["version"],
        token=text,
        agents=[agent.id for agent in token.usable(settings.require_server())],
        wrote_settings=is_new,
        warnings=list(filter(None, [*warnings, logout.warning()])),
    )


def _write_settings() -> Settings:
    found = [name for name in presets_here(base_environment(ServerSettings())) if name != "demo"]
    commands = {PRESETS[name].command for name in found}
    on_demand = [name for name in ON_DEMAND if PRESETS[name].command not in commands]
    had_file = os.path.exists(settings_path())
    settings = write_server_settings(
        settings_path(),
        folders=["~"],
        workspace=WORKSPACE,
        presets=[*found, *on_demand, "demo"],
        listen=NO_PORT,
    )
    if not had_file:
        Path(in_programs(FIRST_SETTINGS)).write_bytes(Path(settings.path).read_bytes())
    return settings


def _owner() -> str:
    """The user of every token from `up`: all who log in to this account share their sessions."""
    return f"{getpass.getuser()}@ssh"


def _find_or_create_token(settings: ServerSettings, question: Start) -> tuple[str, Token]:
    tokens = load_tokens(settings)
    for token in tokens.values():
        if token.hash == question.token_hash and not token.expired(time.time()):
            return "", token
    return create_token(
        settings,
        unused_name(short_name(question.laptop, "laptop"), tokens),
        default_workspace=settings.workspaces[0].name if settings.workspaces else "",
        user=_owner(),
    )


def _stop(question: Stop) -> Stopped:
    # A purge decides from the settings what to delete, so it needs all of them.
    settings = load_settings() if question.purge else load_despite_mistakes(None)[0]
    was_running = server.take_down(settings)
    if not question.purge:
        return Stopped(was_running, kept="")
    for token in load_tokens(settings.require_server()).values():
        if token.user == _owner() and not token.parent:
            revoke_token(settings.require_server(), token.name)
    first = Path(in_programs(FIRST_SETTINGS))
    if first.exists() and first.read_bytes() == Path(settings.path).read_bytes():
        os.unlink(settings.path)
    programs.remove_all()
    return Stopped(was_running, kept=home())


if __name__ == "__main__":
    main()
