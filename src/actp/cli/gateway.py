"""`actp gateway`: one URL for the hosts of a fleet."""

import click

from actp.cli._fleet import fleet_options
from actp.config import values
from actp.config.schema import Nats, ServerSettings
from actp.errors import ActpError
from actp.wire.addresses import is_loopback


@click.command()
@click.option(
    "--listen",
    default="127.0.0.1:7861",
    metavar="HOST:PORT",
    help="Its address (default: 127.0.0.1:7861).",
)
@click.option("--tls-cert", default="", metavar="PATH", help="The certificate that clients see.")
@click.option("--tls-key", default="", metavar="PATH", help="That certificate's key.")
@click.option("--insecure-listen", is_flag=True, help="No TLS off loopback, as behind a proxy.")
@click.option("--metrics", is_flag=True, help="Serve /metrics, for Prometheus.")
@fleet_options(required=True)
def command(
    listen: str, tls_cert: str, tls_key: str, insecure_listen: bool, metrics: bool, fleet: Nats
) -> None:
    """Serve every host of a fleet at one URL.

    Off loopback with no --tls-cert, it makes a certificate and prints a URL with its pin.
    """
    from actp.cli.serve import log_to_stderr
    from actp.config.writing import make_private_folder
    from actp.fleet.gateway import serve
    from actp.net.listening import tls_for
    from actp.system import processes

    try:
        address = values.parse_address(listen)
    except ValueError as error:
        raise ActpError(f"--listen: {error}") from None
    if bool(tls_cert) != bool(tls_key):
        raise ActpError("pass both --tls-cert and --tls-key, or neither")
    settings = ServerSettings(
        listen=listen, tls_cert=tls_cert, tls_key=tls_key, insecure_listen=insecure_listen
    )
    if not (tls_cert or insecure_listen or is_loopback(address[0])):
        make_private_folder(settings.state_dir)  # for a certificate of its own
    log_to_stderr()
    processes.allow_many_files()
    processes.run_loop(serve(fleet, address, *tls_for(settings), with_metrics=metrics))
