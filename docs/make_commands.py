"""Writes reference/commands.md from the commands' own help. `make docs` runs it."""

import html
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import click

from actp.cli import _group, bridge
from actp.cli._common import config_option, target_options
from actp.cli._fleet import fleet_options

PAGE = Path(__file__).parent / "reference/commands.md"
INTRODUCTION = """\
<!-- `make docs` writes this page from the commands' help. Edit the help, not this page. -->

# Commands

`actp help` lists the commands, and `actp help COMMAND` prints what this page says about one.
A flag takes one dash or two, and its value follows a space or `=`.
"""
EXIT_STATUSES = """\
## Exit statuses

| Status | When |
|---|---|
| 0 | The command succeeded. |
| 1 | It failed, and printed `actp: REASON` on stderr. \
An unknown command and a missing argument count as failures. |
| 2 | There were no arguments, a flag could not be parsed, or `-h` followed a command. |
| 130 | You pressed Ctrl-C. Once they are running, `serve`, `attach` and the bridge exit 0 \
instead, unless `attach` has piped prompts left. |
"""
# Flags that many commands share are described once. The larger sets come first.
SHARED = {
    "Connection flags": target_options,
    "Fleet flags": fleet_options(required=False),
    "Settings flag": config_option,
}

Flags = dict[str, str]  # from a flag as typed, with its value, to its help


def flags_of(command: click.Command) -> Flags:
    context = click.Context(command)
    flags = {}
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            flags[record[0]] = (option.help or "") + (" Required." if option.required else "")
    return flags


def shared_flags(heading: str) -> Flags:
    return flags_of(click.command()(SHARED[heading](lambda: None)))


def anchor(heading: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def prose(text: str) -> str:
    """Help as Markdown: flags become code, and other text stays as it is typed."""
    pieces = " ".join(text.split()).split("`")
    for index in range(0, len(pieces), 2):
        escaped = re.sub(r"[*~]", r"\\\g<0>", html.escape(pieces[index], quote=False))
        pieces[index] = re.sub(r"(?<![\w-])--?[a-z][a-z-]*", r"`\g<0>`", escaped)
    return "`".join(pieces)


def table(headers: tuple[str, str], rows: dict[str, str]) -> str:
    lines = [headers, ("---", "---"), *rows.items()]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {left} | {right} |" for left, right in cells)


def flag_table(flags: Flags) -> str:
    return table(("Flag", "Meaning"), {f"`{flag}`": prose(text) for flag, text in flags.items()})


def paragraphs(help_text: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(help_text).partition("\f")[0].split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines that it must not wrap
            yield f"```text{paragraph[1:]}\n```"
        else:
            yield prose(paragraph)


def section(heading: str, usage: str, help_text: str, flags: Flags) -> Iterator[str]:
    yield f"### {heading}"
    yield f"```text\n{usage}\n```"
    yield from paragraphs(help_text)
    links = []
    for name in SHARED:
        shared = shared_flags(name)
        if all(flags.get(flag, "").startswith(text) for flag, text in shared.items()):
            flags = {flag: text for flag, text in flags.items() if flag not in shared}
            links.append(f"the [{name.lower()}]({anchor(name)})")
    if flags:
        yield flag_table(flags)
    if links:
        yield f"It {'also ' if flags else ''}takes {' and '.join(links)}."


def command_sections(path: str, command: click.Command) -> Iterator[str]:
    usage = " ".join([path, *command.collect_usage_pieces(click.Context(command))])
    yield from section(path, usage, command.help or "", flags_of(command))
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            if not subcommand.hidden:
                yield from command_sections(f"{path} {name}", subcommand)


def bridge_section() -> Iterator[str]:
    flags = {f"--{name} {takes}".strip(): text for name, (takes, text) in bridge.FLAGS.items()}
    yield from section("actp AGENT@SERVER", bridge.USAGE, bridge.DESCRIPTION, flags)


def blocks() -> Iterator[str]:
    groups = _group.groups()
    yield INTRODUCTION
    index = {"Be an editor's agent, or send one prompt": "[`AGENT@SERVER`](#actp-agentserver)"}
    for heading, names in groups.items():
        index[heading] = ", ".join(f"[`{name}`](#actp-{name})" for name in names)
    yield table(("To", "Use"), index)
    yield "## The bridge"
    yield from bridge_section()
    for heading, names in groups.items():
        yield f"## {heading}"
        sections = (command_sections(f"actp {name}", _group.load(name)) for name in names)
        yield from itertools.chain(*sections)
    yield "## Shared flags"
    for heading in SHARED:
        yield f"### {heading}"
        yield flag_table(shared_flags(heading))
    yield EXIT_STATUSES


def page() -> str:
    return "\n\n".join(block.strip() for block in blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
