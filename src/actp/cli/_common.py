"""Flags and output that several commands share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from actp.client.text import one_line

F = TypeVar("F", bound=Callable[..., Any])

config_option = click.option(
    "--config", metavar="FILE", help="The settings file, in place of ~/.actp/actp.yaml."
)
_TARGET_OPTIONS = (
    config_option,
    click.option("--token-env", metavar="NAME", help="Read the token from this variable."),
    click.option("--token-file", metavar="PATH", help="Read the token from this file."),
    click.option("--insecure", is_flag=True, help="Allow http:// to another machine."),
)


def target_options(function: F) -> F:
    """Passes `config`, `token_env`, `token_file` and `insecure`, as `target.resolve` takes them."""
    for option in reversed(_TARGET_OPTIONS):
        function = option(function)
    return function


def connection_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that `target_options` passes."""
    return {name: flags[name] for name in ("config", "token_env", "token_file", "insecure")}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, never wrapped or cut, so that they can be copied and piped."""
    table = [[one_line(str(cell)) for cell in row] for row in (headers, *rows)]
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(_padded, row, widths)).rstrip())


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - _width(cell))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def note(text: str) -> None:
    """Print to stderr, so that stdout holds only the result."""
    click.echo(text, err=True)


def say(words: str) -> None:
    """As `note`, for one line that may hold other people's text."""
    note(one_line(words))
