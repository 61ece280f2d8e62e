"""Write a machine's first server settings."""

import json
import os
import re
import socket
from collections.abc import Sequence

from actp.config import editing, values
from actp.config.catalog import PRESETS
from actp.config.home import absolute
from actp.config.names import short_name, unused_name, workspace_name
from actp.config.reading import Document, read_text
from actp.config.saving import write_edited
from actp.config.schema import NO_PORT, Settings
from actp.config.settings import parse_settings
from actp.config.tokens import load_tokens
from actp.config.writing import locked
from actp.errors import ActpError

_SERVER_SECTION = """\
# actp's settings. After a change, check them with `actp doctor` and apply them with `actp restart`.
server:
  name: {name}

  # With 127.0.0.1 only this machine can connect. With 0.0.0.0:7860 others can too: the server
  # then makes its own certificate, and prints a URL with that certificate's pin.
  # With off it opens no port, and only ssh:// remotes reach it.
  listen: {listen}

  # idle_close: 10m        # Stop an agent that nobody uses. Its sessions go on at their next use.
  # prompt_timeout: 24h    # How long a question waits for a client that lost its connection.
  # transcript_age: 30d    # How long transcripts are kept.

  # The folders in which sessions may start. A client names one as actp://NAME.
  workspaces:
{workspaces}
  # An agent has a `preset`, or a `command` and `args` that speak ACP on stdin and stdout.
  # `actp runtimes list` shows the presets. Most install themselves at their first use.
  agents:
{agents}"""


def write_server_settings(
    path: str,
    *,
    folders: Sequence[str],
    presets: Sequence[str],
    listen: str,
    name: str = "",
    workspace: str = "",
) -> Settings:
    """Add a `server` section to a file that has none. On ActpError nothing has changed.

    Workspaces are named `workspace`, or else as their folders.
    """
    try:
        if listen != NO_PORT and values.parse_address(listen)[1] == 0:
            raise ValueError("clients need a fixed port, not 0")
    except ValueError as error:
        raise ActpError(f"cannot listen there: {error}") from None
    section = _SERVER_SECTION.format(
        name=_quoted(name or machine_name()),
        listen=_quoted(listen),
        workspaces=_workspace_entries(folders, workspace),
        agents=_agent_entries(presets),
    )
    with locked(path):
        before = read_text(path)
        if parse_settings(Document(path, before)).server:
            raise ActpError(
                f"{path} already sets up a server, and was left as it is. Edit it to change "
                "folders, agents or the address; `actp token create --name NAME` makes a token."
            )
        addition = "\n" + section if before else section
        text = before + addition.replace("\n", editing.newline_of(before))
        try:
            settings = parse_settings(Document(path, text))
        except ActpError:
            raise ActpError(f"cannot add a server to {path}. Move that file aside first.") from None
        load_tokens(settings.require_server())  # A first token follows, so that file must be sound.
        write_edited(path, text)
    return settings


def machine_name() -> str:
    return short_name(socket.gethostname().partition(".")[0], "workstation")


def _workspace_entries(folders: Sequence[str], wanted: str) -> str:
    named: dict[str, str] = {}
    for folder in dict.fromkeys(map(absolute, folders)):
        if not os.path.isdir(folder):
            raise ActpError(f"{folder} is not a folder. Name the folders that agents may work in.")
        name = unused_name(wanted or workspace_name(folder), named)
        named[name] = folder
    return "".join(
        f"    - name: {_quoted(name)}\n      path: {_quoted(path)}\n"
        for name, path in named.items()
    )


def _agent_entries(presets: Sequence[str]) -> str:
    return "".join(
        f"    - id: {PRESETS[key].agent_id or key}\n      preset: {key}\n" for key in presets
    )


def _quoted(text: str) -> str:
    if re.fullmatch(r"[a-zA-Z/][\w./-]*", text) and text.lower() != "null":
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())  # JSON's strings are YAML's too.
