"""`actp tunnel`: the program behind Cloudflare tunnels."""

import click


@click.group()
def command() -> None:
    """Install cloudflared, which a Cloudflare tunnel needs."""


@command.command()
def install() -> None:
    """Download cloudflared, and check it against its pinned SHA-256."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    from actp.addons.tunnel import download

    columns = (f"cloudflared {download.VERSION}", BarColumn(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        path = download.install(lambda done, total: bar.update(task, completed=done, total=total))
    click.echo(f"Installed {path}")
