"""The flags that every click command which prompts a session takes."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from actp.cli._common import F
from actp.cli._defaults import saved_flags

if TYPE_CHECKING:
    from actp.client.session_options import SessionOptions

_OPTIONS = (
    click.option("--model", metavar="NAME", help="Use this model."),
    click.option("--mode", metavar="NAME", help="Use this mode, such as plan."),
    click.option("--title", metavar="TEXT", help="Name the session, for use in place of its id."),
    click.option(
        "--file", metavar="PATH", multiple=True, help="Send this text or image too. Repeatable."
    ),
    click.option("--no-defaults", is_flag=True, help="Ignore the remote's saved flags."),
)


def session_flags(function: F) -> F:
    """Adds keyword arguments that `take_session_options` removes."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def add_saved_flags(
    flags: dict[str, Any], server: str, agent: str, also_given: Collection[str] = ()
) -> list[str]:
    """Puts the remote's defaults into `flags`, which are the running command's keyword arguments.

    Returns the names of those that were saved. A flag that the command lacks is ignored.
    """
    context = click.get_current_context()
    options = {
        spelling.removeprefix("--"): param
        for param in context.command.params
        if isinstance(param, click.Option)
        for spelling in param.opts
    }
    given = [
        name
        for name, option in options.items()
        if context.get_parameter_source(str(option.name)) == ParameterSource.COMMANDLINE
    ]
    saved = saved_flags(server, agent, context.params.get("config"), [*given, *also_given])
    for name, values in saved.items():
        option = options.get(name)
        if option is None or option.name not in flags:
            continue
        if option.is_flag:
            flags[option.name] = option.flag_value
        else:
            value = values if option.multiple else values[-1]
            flags[option.name] = option.type_cast_value(context, value)
    return list(saved)


def take_session_options(flags: dict[str, Any], saved: Collection[str] = ()) -> "SessionOptions":
    """Removes the arguments of `session_flags` from `flags`. Raises ActpError."""
    from actp.client.session_options import SessionOptions

    del flags["no_defaults"]
    return SessionOptions(
        model=flags.pop("model"),
        mode=flags.pop("mode"),
        title=flags.pop("title"),
        files=flags.pop("file"),
        saved=saved,
    )
