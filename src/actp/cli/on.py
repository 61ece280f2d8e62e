"""`actp on`: run one of the server's own commands on a host that `actp up` set up."""

import click

from actp.cli._common import config_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("name")
@click.argument("args", nargs=-1, required=True, metavar="COMMAND...")
@config_option
def command(name: str, args: tuple[str, ...], config: str | None) -> int:
    """Run status, token, pair or the like on a host that `up` set up.

    For example: actp on devbox token create --name phone
    """
    from actp.hosts.setup import saved_address
    from actp.hosts.shell import Shell
    from actp.net.ssh_login import at_terminal

    return Shell(saved_address(name, config), terminal=at_terminal()).run_actp(args)
