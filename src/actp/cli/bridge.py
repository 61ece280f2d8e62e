"""`actp AGENT@SERVER`. It reads its own flags, since importing click would double its start."""

import sys

from actp.cli import USAGE_EXIT_CODE
from actp.errors import ActpError

# Each flag: what it takes, if anything, and its help.
FLAGS = {
    "cwd": ("FOLDER", "Start every session in this folder, such as actp://website."),
    "map": ("FROM=TO", "Translate a folder of this machine to one of the server. Repeatable."),
    "token-env": ("NAME", "Read the token from this variable."),
    "token-file": ("PATH", "Read the token from this file."),
    "offer-env": ("NAME", "Give the agent this variable, such as an API key. Repeatable."),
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
}
ONLY_WITH_PROMPT = ("yes", "no", "json", "session", "continue")


class _Usage(Exception):
    """Holds the text to print for `--help`, or for flags that cannot be parsed."""


def help_text() -> str:
    rows = (f"  {f'--{name} {takes}':<20} {words}" for name, (takes, words) in FLAGS.items())
    return (
        "Usage: actp AGENT@SERVER [OPTIONS]\n\n"
        "  Be that agent, for an ACP client that runs this command. SERVER is a saved\n"
        "  remote or a URL.\n\nOptions:\n" + "\n".join(rows)
    )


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
            raise _Usage(help_text())
        if name not in FLAGS or (equals and not FLAGS[name][0]):
            raise _Usage(f"actp: there is no flag {written}{equals}\n\n{help_text()}")
        value_follows = FLAGS[name][0] and not equals
        given = next(rest, None) if value_follows else item
        if given is None:
            raise _Usage(f"actp: {written} needs a value: {written} {FLAGS[name][0]}")
        flags.setdefault(name, []).append(given)
    return words, flags


def _check(words: list[str], flags: dict[str, list[str]]) -> None:
    if len(words) > 1:
        raise ActpError(f'unexpected argument. To send a prompt, use -p "{" ".join(words[1:])}".')
    for name in ONLY_WITH_PROMPT:
        if name in flags and "prompt" not in flags:
            raise ActpError(f'--{name} goes with -p "text"')
    for one, other in (("yes", "no"), ("session", "continue")):
        if one in flags and other in flags:
            raise ActpError(f"pass --{one} or --{other}, not both")


def main(argv: list[str]) -> int:
    from actp.client.target import resolve, split_address

    try:
        words, flags = _parse(argv)
    except _Usage as usage:
        print(usage, file=sys.stderr)
        return USAGE_EXIT_CODE
    agent, server = split_address(words[0] if words else "")
    _check(words, flags)
    last = {name: items[-1] for name, items in flags.items()}.get
    target = resolve(
        server,
        config=last("config"),
        token_env=last("token-env"),
        token_file=last("token-file"),
        insecure="insecure" in flags,
        offer_env=flags.get("offer-env", []),
    )
    if "prompt" in flags:
        from actp.client.prompt import PromptOptions, run_prompt

        options = PromptOptions(
            cwd=last("cwd"),
            maps=flags.get("map", []),
            name=last("name"),
            answer="yes" if "yes" in flags else "no" if "no" in flags else None,
            json_output="json" in flags,
            session=last("session"),
            continues="continue" in flags,
        )
        return run_prompt(target, agent, flags["prompt"][-1], options)
    from actp.client.paths import Paths
    from actp.client.stdio import run_bridge

    paths = Paths(last("cwd"), flags.get("map", []))
    return run_bridge(target, agent, name=last("name"), paths=paths, log_file=last("log-file"))
