from typing import Any

import click

from actp.cli._changes import reaching, report
from actp.cli._common import say, target_options
from actp.client.here import commands


@click.command("take")
@click.argument("session")
@click.option("--branch", metavar="NAME", help="Put the work on a new branch, and change no file.")
@target_options
def command(session: str, branch: str | None, **connection: Any) -> int:
    """Merge a session's waiting work into the checkout that you are in.

    SESSION is an id, the start of one, or a title. Where the work conflicts with yours, your
    file stays as it is. `actp undo SESSION` takes the changes back.
    """
    with reaching(session, connection) as (service, session_id):
        outcome = commands.take(service, session_id, branch, say)
    if branch:
        outcome.refs = []
        say(f"The work is on the new branch {branch}.")
    elif not (outcome.changed or outcome.conflicts or outcome.refused or outcome.incomplete):
        say("No changes to your files were waiting.")
    return report(outcome)
