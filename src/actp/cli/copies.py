"""`actp copies`: list a user's copies on a server, or remove some."""

from typing import Any

import click
import msgspec

from actp.checkout.records import ListedCopy
from actp.cli import _tables
from actp.cli._changes import connected_to
from actp.cli._common import say, target_options
from actp.errors import ActpError, StreamReset


@click.command("copies")
@click.argument("address", metavar="[SERVER]", required=False)
@click.option("--remove", metavar="NAME", multiple=True, help="Remove this copy. Repeatable.")
@click.option("--prune", is_flag=True, help="Remove each copy that is not in use and has no work.")
@click.option("--force", is_flag=True, help="With --remove: also if its work was never taken.")
@_tables.json_option
@target_options
def command(
    address: str | None,
    remove: tuple[str, ...],
    prune: bool,
    force: bool,
    as_json: bool,
    **connection: Any,
) -> None:
    """List your copies of folders on a server, or remove them.

    With one saved remote, SERVER can be left out. For a gateway, write HOST.AGENT@SERVER.
    """
    if force and not remove:
        raise ActpError("--force goes with --remove NAME.")
    with connected_to(address, connection) as service:
        for name in remove:
            service.ask("remove", name=name, force=force)
            say(f"Removed {name}.")
        if remove and not prune:
            return
        try:
            copies = msgspec.convert(service.ask("list").get("copies"), list[ListedCopy])
        except msgspec.ValidationError as error:
            raise ActpError(f"cannot read the list from {service.server}: {error}") from None
        if not prune:
            _print(copies, as_json)
            return
        for copy in copies:
            try:
                service.ask("remove", name=copy.name)
                say(f"Removed {copy.name}.")
            except StreamReset as error:
                if error.code != "failed":
                    raise
                say(f"Kept: {error}")


def _print(copies: list[ListedCopy], as_json: bool) -> None:
    if as_json:
        _tables.print_json({"copies": msgspec.to_builtins(copies)})
    elif copies:
        _tables.print_rows(["COPY", "SIZE", "USED", "WORK", "OF"], map(_row, copies))
    else:
        click.echo("You have no copies there.")


def _row(copy: ListedCopy) -> list[str]:
    size = f"{copy.size / 2**20:,.1f} MiB"
    work = "waiting" if copy.has_work else ""
    return [copy.name, size, f"{_tables.age(copy.used_at)} ago", work, copy.origin]
