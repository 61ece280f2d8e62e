import sys
from typing import Any

import click

from actp.cli._changes import reaching
from actp.cli._common import say, target_options
from actp.client.text import plain

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.argument("session")
@click.option("--stat", is_flag=True, help="List the files, with how much each has changed.")
@target_options
def command(session: str, stat: bool, **connection: Any) -> None:
    """Show what a session has changed in its folder.

    SESSION is an id, the start of one, or a title. The output is a patch that `git apply` takes.
    """
    with reaching(session, connection) as (service, session_id):
        patch = service.fetch("diff", session=session_id, stat=stat)
    if not patch:
        say("This session has changed nothing.")
    elif sys.stdout.isatty():
        for line in plain(patch.decode(errors="replace")).splitlines():
            click.secho(line, fg=None if stat else _COLOURS.get(line[:1]))
    else:
        sys.stdout.buffer.write(patch)
