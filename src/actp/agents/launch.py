"""Work out how to start an agent: its command, environment and folder."""

import os

import msgspec

from actp.agents import homes, install
from actp.config.catalog import preset_of
from actp.config.harnesses import Harness
from actp.config.home import home, in_home
from actp.config.schema import Agent, ServerSettings, Token
from actp.config.tokens import TOKEN_PATTERN
from actp.errors import ActpError
from actp.system.commands import which
from actp.system.shell import login_environment


class Launch(msgspec.Struct):
    argv: list[str]
    env: dict[str, str]
    cwd: str


class NotInstalled(ActpError):
    """The agent's command is missing, and `install.install(agent.preset, ...)` would supply it."""


def base_environment(server: ServerSettings) -> dict[str, str]:
    """The environment that every agent starts from, with no tokens. Blocks for up to 13 s."""
    own = _without_secrets(server, dict(os.environ))
    env = _without_secrets(server, login_environment(own)) if server.shell_env else dict(own)
    folders = [*env.get("PATH", os.defpath).split(os.pathsep), in_home("agents", "bin")]
    # A relative entry would find programs inside the workspace.
    env["PATH"] = os.pathsep.join(dict.fromkeys(filter(os.path.isabs, folders)))
    if "ACTP_HOME" in own:
        env["ACTP_HOME"] = home()
    return env


def prepare(
    server: ServerSettings, agent: Agent, token: Token | None, base_env: dict[str, str]
) -> Launch:
    """How to start the agent with no sandbox. Raises NotInstalled, or ActpError."""
    launch = locate(server, agent, token, base_env)
    launch.env |= homes.isolate(agent, launch.env)
    return launch


def locate(
    server: ServerSettings, agent: Agent, token: Token | None, base_env: dict[str, str]
) -> Launch:
    """Finds the agent's program, environment and folder. Writes nothing; raises as `prepare`."""
    base_env = agent.inherited(base_env) if isinstance(agent, Harness) else base_env
    env = {name: value for name, value in base_env.items() if name not in agent.env_remove}
    env |= agent.env
    program = which(os.path.expanduser(agent.command), path=env.get("PATH", ""))
    if program is None:
        program = _installed_program(agent, base_env)
        env["PATH"] = os.pathsep.join(filter(None, [os.path.dirname(program), env.get("PATH")]))
    cwd = agent.cwd if isinstance(agent, Harness) else _start_folder(server, token)
    return Launch([os.path.abspath(program), *agent.args], env, cwd)


def _installed_program(agent: Agent, base_env: dict[str, str]) -> str:
    if preset_of(agent).command != agent.command:
        raise ActpError(_explain_missing(agent))
    if program := install.installed(agent.preset):
        return program
    install.check(agent.preset, base_env)
    raise NotInstalled(
        f"not installed yet; its first use installs it, or `actp runtimes install {agent.preset}`"
    )


def _without_secrets(server: ServerSettings, env: dict[str, str]) -> dict[str, str]:
    dropped = ("ACTP_TOKEN", "ACTP_RUN", "TUNNEL_TOKEN", server.tunnel.token_env)
    tunnel_token = env.get(server.tunnel.token_env, "").strip() or None  # under any other name too
    return {
        name: value
        for name, value in env.items()
        if name not in dropped and value.strip() != tunnel_token and not TOKEN_PATTERN.search(value)
    }


def _start_folder(server: ServerSettings, token: Token | None) -> str:
    if token and not token.own_copy:
        granted = sorted(token.granted(server), key=lambda w: w.name != token.default_workspace)
        for workspace in granted:
            if os.path.isdir(workspace.path):
                return workspace.path
    user_home = homes.real_home()
    return user_home if os.path.isdir(user_home) else os.path.abspath(os.sep)


def _explain_missing(agent: Agent) -> str:
    if os.path.isfile(os.path.expanduser(agent.command)):
        advice = "The file is there, but it is not executable or `command` is not its full path."
    elif " " in agent.command:
        advice = "`command` is the program alone; its arguments go in `args`."
    else:
        advice = "Install it on the server's machine, or set `command` to its full path."
    return f"the command of agent {agent.id}, {agent.command}, was not found. {advice}"
