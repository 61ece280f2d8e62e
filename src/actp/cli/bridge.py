"""`actp AGENT@SERVER`. It reads its own flags, since importing click would double its start."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from actp.cli import USAGE_EXIT_CODE
from actp.client.target import Target, dial_early, resolve, split_address
from actp.errors import ActpError

if TYPE_CHECKING:
    from actp.client.link import LinkOptions

USAGE = "actp AGENT@SERVER [OPTIONS]"
DESCRIPTION = """
  Be that agent, for an ACP client that runs this command. With -p, send it one
  prompt instead. `actp bridge AGENT@SERVER` is the same command.

  SERVER is a saved remote, a URL, or HOST[:PORT], which means https:// except
  on loopback. The token is the saved remote's, or else ACTP_TOKEN.
"""
# Each flag: what it takes, if anything, and its help.
FLAGS = {
    "here": ("", "Work on the folder that is open here, through a copy on the server."),
    "cwd": ("FOLDER", "Start every session in this folder, such as actp://website."),
    "map": ("FROM=TO", "Translate a folder of this machine to one of the server. Repeatable."),
    "token-env": ("NAME", "Read the token from this variable."),
    "token-file": ("PATH", "Read the token from this file."),
    "offer-env": ("NAME", "Give the agent this variable, such as an API key. Repeatable."),
    "offer-mcp": ("", "Send the editor's MCP servers with their keys, to run on the server."),
    "forward": ("KINDS", "Forward any of mcp, ports and ssh-agent, with commas between."),
    "mcp-config": ("FILE", "Run this file's MCP servers here, for the agent. Repeatable."),
    "insecure": ("", "Allow http:// to another machine."),
    "name": ("NAME", "How the server lists this client. The default is the host name."),
    "log-file": ("PATH", "Append a log of connections and errors to this file."),
    "config": ("FILE", "The settings file, in place of ~/.actp/actp.yaml."),
    "prompt": ("TEXT", "Also -p. Send one prompt, then any piped input, and print the answer."),
    "yes": ("", "With -p: allow what the agent asks to do, once each time."),
    "no": ("", "With -p: make the agent ask before it acts, and refuse."),
    "json": ("", "With -p: print one ACP message a line."),
    "session": ("ID", "With -p: go on in this session."),
    "continue": ("", "With -p: go on in your latest session, in --cwd if given."),
    "model": ("NAME", "With -p: use this model."),
    "mode": ("NAME", "With -p: use this mode, such as plan."),
    "title": ("TEXT", "With -p: name the session, for use in place of its id."),
    "file": ("PATH", "With -p: send this text or image too. Repeatable."),
    "login": ("", "Only log the agent in, as `actp login` does. Editors add this flag."),
    "no-defaults": ("", "Ignore the remote's saved flags."),
}
ONLY_WITH_PROMPT = ("yes", "no", "json", "session", "continue", "model", "mode", "title", "file")


class _Usage(Exception):
    """Flags that cannot be parsed, or with no `problem`, a request for the help."""

    def __init__(self, problem: str = "", *, with_help: bool = False) -> None:
        self.problem = problem
        self.with_help = with_help


def help_text() -> str:
    rows = (f"  {f'--{name} {takes}':<20} {words}" for name, (takes, words) in FLAGS.items())
    return f"Usage: {USAGE}\n{DESCRIPTION}\nOptions:\n" + "\n".join(rows)


def _parse(argv: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    words: list[str] = []
    flags: dict[str, list[str]] = {}
    rest = iter(argv)
    for argument in rest:
        if not argument.startswith("-"):
            words.append(argument)
            continue
        written, equals, item = argument.partition("=")
        name = written.removeprefix("-").removeprefix("-")
        if name == "p":
            name = "prompt"
        if name in ("h", "help"):
            raise _Usage(with_help=True)
        if name not in FLAGS or (equals and not FLAGS[name][0]):
            raise _Usage(f"there is no flag {written}{equals}", with_help=True)
        value_follows = FLAGS[name][0] and not equals
        given = next(rest, None) if value_follows else item
        if given is None:
            raise _Usage(f"{written} needs a value: {written} {FLAGS[name][0]}")
        flags.setdefault(name, []).append(given)
    return words, flags


def _check(words: list[str], flags: dict[str, list[str]]) -> None:
    if len(words) > 1:
        raise ActpError(f'unexpected argument. To send a prompt, use -p "{" ".join(words[1:])}".')
    for name in ONLY_WITH_PROMPT:
        if name in flags and "prompt" not in flags:
            raise ActpError(f'--{name} goes with -p "text"')
    for one, other in (("yes", "no"), ("session", "continue"), ("login", "prompt")):
        if one in flags and other in flags:
            raise ActpError(f"pass --{one} or --{other}, not both")


def _sends_prompt(argv: list[str]) -> bool:
    """For flags that cannot be parsed. With a prompt, stdin is not an ACP client's."""
    return any(word.partition("=")[0] in ("-p", "--p", "-prompt", "--prompt") for word in argv)


def _find_target(words: list[str], flags: dict[str, list[str]]) -> tuple[Target, str]:
    """The server, and the agent's name. Import all else after this, which starts the dial.

    Adds the remote's saved flags to `flags`.
    """
    agent, server = split_address(words[0] if words else "")
    _check(words, flags)
    early = dial_early(server, _last(flags, "config"))
    from actp.cli._defaults import saved_flags

    flags |= saved_flags(server, agent, _last(flags, "config"), flags)
    target = resolve(
        server,
        config=_last(flags, "config"),
        token_env=_last(flags, "token-env"),
        token_file=_last(flags, "token-file"),
        insecure="insecure" in flags,
        offer_env=flags.get("offer-env", []),
    )
    target.connect_ahead(early)
    return target, agent


def _last(flags: dict[str, list[str]], name: str) -> str | None:
    return flags[name][-1] if name in flags else None


def _link_options(flags: dict[str, list[str]], argv: Sequence[str] = ()) -> "LinkOptions":
    from actp.client.link import LinkOptions
    from actp.wire.forwarding import parse_kinds

    return LinkOptions(
        name=_last(flags, "name"),
        cwd=_last(flags, "cwd"),
        maps=flags.get("map", []),
        here="here" in flags,
        forward=parse_kinds(flags.get("forward", [])),
        mcp_configs=flags.get("mcp-config", []),
        offer_mcp="offer-mcp" in flags,
        arguments=argv,
    )


def _send_prompt(words: list[str], flags: dict[str, list[str]]) -> int:
    given = set(flags)
    target, agent = _find_target(words, flags)
    from actp.client.prompt import PromptOptions, run_prompt
    from actp.client.session_options import SessionOptions

    setup = SessionOptions(
        model=_last(flags, "model"),
        mode=_last(flags, "mode"),
        title=_last(flags, "title"),
        files=flags.get("file", []),
        saved=flags.keys() - given,
    )
    options = PromptOptions(
        link=_link_options(flags).in_terminal(),
        setup=setup,
        answer=next((answer for answer in ("yes", "no") if answer in flags), None),
        json_output="json" in flags,
        session=_last(flags, "session"),
        continues="continue" in flags,
    )
    return run_prompt(target, agent, flags["prompt"][-1], options)


def parse_defaults(argv: list[str]) -> dict[str, list[str]]:
    """The flags that a remote is to save. Raises ActpError."""
    from actp.cli._defaults import NEVER_SAVED
    from actp.client.paths import read_maps
    from actp.config.saved_remote import check_variable_name

    try:
        words, flags = _parse(argv)
    except _Usage as usage:
        problem = usage.problem or "--help cannot be saved"
        raise ActpError(f"{problem}. `actp help bridge` lists the flags.") from None
    if words:
        raise ActpError(f"{words[0]!r} is not a flag. `actp help bridge` lists the flags.")
    for name, values in flags.items():
        if name in NEVER_SAVED:
            raise ActpError(f"--{name} cannot be saved. Give it with each command.")
        if FLAGS[name][0] and not all(values):
            raise ActpError(f"--{name} needs a value: --{name} {FLAGS[name][0]}")
    for name in flags.get("offer-env", []):
        check_variable_name("--offer-env", name)
    _check([], flags | {"prompt": []})
    options = _link_options(flags)
    read_maps(options.maps)
    if options.here:
        options.shared_folder()  # refuses the flags that do not go with --here
    return flags


def _log_in(words: list[str], flags: dict[str, list[str]]) -> int:
    target, agent = _find_target(words, flags | {"offer-env": []})
    from actp.client.login import log_in

    log_in(target, agent)
    return 0


def _carry_stdio(argv: list[str], words: list[str], flags: dict[str, list[str]]) -> int:
    try:
        target, agent = _find_target(words, flags)
        options = _link_options(flags, ["bridge", *argv])
    except (ActpError, OSError) as error:
        _refuse_client(str(error))
        raise
    from actp.client.stdio import run_bridge

    return run_bridge(target, agent, options, _last(flags, "log-file"))


def _refuse_client(problem: str) -> None:
    from actp.client.stdio import refuse_client

    refuse_client(problem)


def _report_usage(usage: _Usage, argv: list[str]) -> None:
    paragraphs = [f"actp: {usage.problem}"] if usage.problem else []
    if usage.with_help:
        paragraphs.append(help_text())
    print("\n\n".join(paragraphs), file=sys.stderr)
    if usage.problem and not _sends_prompt(argv):
        _refuse_client(usage.problem)


def main(argv: list[str]) -> int:
    try:
        words, flags = _parse(argv)
    except _Usage as usage:
        _report_usage(usage, argv)
        return USAGE_EXIT_CODE
    if "login" in flags:
        return _log_in(words, flags)
    if "prompt" in flags:
        return _send_prompt(words, flags)
    return _carry_stdio(argv, words, flags)
