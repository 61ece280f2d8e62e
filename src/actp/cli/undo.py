from typing import Any

import click

from actp.cli._changes import reaching, report
from actp.cli._common import say, target_options
from actp.client.here import commands


@click.command("undo")
@click.argument("session")
@target_options
def command(session: str, **connection: Any) -> int:
    """Take back what a session last changed in your checkout.

    That is its last turn that changed files, or its last `take`. Your own edits stay, and so do
    commits. Run it again to undo the undo.
    """
    with reaching(session, connection) as (service, session_id):
        outcome = commands.undo(service, session_id, say)
    if not (outcome.changed or outcome.conflicts):
        say("Those changes were gone already.")
    elif outcome.changed and outcome.redone:
        say("That undid the last undo.")
    elif outcome.changed and outcome.turns > 1:
        say(
            f"The edits of up to {outcome.turns} turns had arrived together, and were undone "
            "together. Run this again to get them back."
        )
    return report(outcome)
