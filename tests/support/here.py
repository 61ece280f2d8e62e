"""A project on the clients' machine, and helpers for sessions that work on it with `--here`."""

import json
from pathlib import Path

from .copies import LINES, commit, git
from .programs import need

TOOL_DONE = "update " + json.dumps(
    {"sessionUpdate": "tool_call", "toolCallId": "edit", "title": "Edit", "status": "completed"}
)


def make_project(server, name="app"):
    project = server.folder(f"laptop/{name}")
    git(project, "init", "-qb", "main")
    commit(project, {".gitignore": "build/\n"}, "First")
    commit(project, {"notes.txt": LINES, "src/main.py": "print(1)\n"}, "Second")
    return project


def open_editor(server, project, agent="test", **options):
    """A client with `--here`, and a new session in the project."""
    client = server.connect(agent, "--here", **options)
    client.cwd = str(project)
    return client, client.new_session()


def shell(client, session, command):
    """Has the test agent run it, and returns its output."""
    done = client.ask_json(session, f"shell {command}")
    assert done["code"] == 0, done
    return done["output"]


def notices(client, session=None):
    return client.text(session, "agent_thought_chunk")


def copy_of(server, name="app"):
    (folder,) = Path(server.home, "copies").glob(f"*/{name}-*")
    return folder


def blind_to(folder):
    """The start of a command that finds that folder empty, as if it were on another machine."""
    hide = 'mount -t tmpfs none "$0" && exec "$@"'
    return [need("unshare"), "--user", "--map-root-user", "--mount", "sh", "-c", hide, str(folder)]
