"""`actp tray`: the server, the dashboard and an icon."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from actp.cli._common import config_option, note
from actp.cli.dashboard import no_open_option, show_until_interrupted
from actp.errors import install_extra

if TYPE_CHECKING:
    from actp.desktop.machine import Machine
    from actp.desktop.web import Dashboard


@click.command()
@no_open_option
@config_option
def command(no_open: bool, config: str | None) -> None:
    """Run the server, the dashboard and a tray icon."""
    from actp.desktop.machine import Machine

    machine = Machine(config)
    if problem := _show_icon(machine, no_open):
        note(f"There is no tray icon: {problem}.")
        show_until_interrupted(_start_sharing(machine), no_open)


def _start_sharing(machine: "Machine") -> "Dashboard":
    from actp.desktop.web import Dashboard
    from actp.system.threads import in_thread

    def share() -> None:
        if machine.settings().server:
            machine.start()

    in_thread(share)  # the page shows a failure
    return Dashboard(machine)


def _show_icon(machine: "Machine", no_open: bool) -> str:
    """Returns when the user quits, or at once with why there can be no icon."""
    from actp.config.screen import has_screen
    from actp.system.program import open_browser

    if not has_screen():
        return "this session has no screen"
    try:
        from actp.desktop import tray
    except ImportError as error:
        return f"{error}; use the desktop build, or {install_extra('desktop')}"

    def start() -> Callable[[str], None]:
        dashboard = _start_sharing(machine)
        if not no_open:
            open_browser(dashboard.new_link())
        return lambda tab: open_browser(dashboard.new_link(tab))

    return tray.run(machine, start, at_login=no_open)
