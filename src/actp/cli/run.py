"""`actp run`: leave a prompt with one or more agents, and go."""

import re
import sys
import uuid
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import click

from actp.acp.parts import text_block
from actp.cli._common import connection_of, note, say, target_options
from actp.cli._session_flags import add_saved_flags, session_flags, take_session_options
from actp.client import folders, jobs, sessions
from actp.client.link import LinkOptions
from actp.client.piped_input import PipedInput
from actp.client.prompt import with_input
from actp.client.target import Target, resolve, split_address, split_optional_agent
from actp.client.text import one_line, plain
from actp.errors import ActpError
from actp.system.threads import in_thread
from actp.wire.folders import swap_in_text

MAX_ATTEMPTS = 50
MAX_RETRIES = 20
CHOICE_SECONDS = 10.0  # for agents to start, and take --model and --mode
START_SECONDS = 5.0  # that a person waits to hear of a job that cannot start
USAGE = 'use `actp run AGENT@SERVER "PROMPT"`.'


class Plan(NamedTuple):
    server: str
    agent: str
    target: Target
    job: dict[str, Any]
    here: str | None  # the folder to send


@click.command("run")
@click.argument("words", nargs=-1, metavar="AGENT[,AGENT...]@SERVER... PROMPT")
@click.option("--here", is_flag=True, help="Start from the folder that you are in, as it is now.")
@click.option("--cwd", metavar="FOLDER", help="Start from this folder, such as actp://website.")
@click.option("--map", metavar="FROM=TO", multiple=True, help="Translate a folder. Repeatable.")
@click.option("--yes", is_flag=True, help="Allow what the agent asks to do, once each time.")
@click.option("--no", is_flag=True, help="Make the agent ask before it acts, and refuse.")
@click.option("--check", metavar="COMMAND", help="Run this after the turn. It must exit with 0.")
@click.option(
    "--retry",
    metavar="N",
    type=click.IntRange(0, MAX_RETRIES),
    default=0,
    help="Hand a failed check's output back to the agent, up to N times.",
)
@click.option("--setup", metavar="COMMAND", help="Run this first, in place of .actpsetup.")
@click.option(
    "-n",
    "--attempts",
    metavar="N",
    type=click.IntRange(1, MAX_ATTEMPTS),
    default=1,
    help="Start N jobs with each agent.",
)
@session_flags
@target_options
def command(words: tuple[str, ...], **flags: Any) -> int:
    """Start jobs that go on without you, and print their session ids.

    \b
    actp run claude,codex@devbox --here --yes --check "make test" "Port the parser"

    A PROMPT of - is read from stdin. `actp wait ID...` tells what came of the jobs.
    """
    if len(words) < 2 or re.fullmatch(r"[\w.,-]+@\S+", words[-1]):
        raise ActpError(USAGE)
    addresses = [each for word in words[:-1] for each in parse_addresses(word)]
    stdin = PipedInput()
    text = with_input(words[-1], stdin)
    if not text.strip():
        raise ActpError("the prompt is empty. Put it last, or pipe it in and put - there.")
    _require_text("the prompt", text)
    batch = uuid.uuid4().hex
    plans = [_plan(agent, server, text, batch, dict(flags)) for agent, server in addresses]
    stdin.check_nothing_missed()
    counts = Counter(plan.server for plan in plans for _ in plan.job["ids"])
    started = [_submit(plan, has_company=counts[plan.server] > 1) for plan in plans]
    watches = [in_thread(partial(_starts_well, *each)) for each in zip(plans, started, strict=True)]
    verdicts = [watch.result() for watch in watches]
    return 0 if all(verdicts) else 1


def parse_addresses(word: str) -> list[tuple[str, str]]:
    """Each agent and its server, from `a,b@one`, `a@one,b@two` or `a@one,two`."""
    items = [split_optional_agent(item) for item in word.split(",")]
    if not any(agent for agent, _ in items) or any(character.isspace() for character in word):
        raise ActpError(f"{word!r} is not AGENT@SERVER. Put the prompt last, and in quotes.")
    found: list[tuple[str, str]] = []
    agents: list[str] = []
    bare: list[str] = []  # agents if an AGENT@SERVER follows them, otherwise servers
    for agent, server in items:
        if agent:
            agents = [*bare, agent]
            bare = []
            found += [split_address(f"{each}@{server}") for each in agents]
        else:
            bare.append(server)
    return found + [split_address(f"{agent}@{server}") for server in bare for agent in agents]


def _plan(agent: str, server: str, text: str, batch: str, flags: dict[str, Any]) -> Plan:
    """Checks all that can be checked before any job starts."""
    saved = add_saved_flags(flags, server, agent)
    options = take_session_options(flags, saved)
    if flags["yes"] and flags["no"]:
        raise ActpError("pass --yes or --no, not both")
    if flags["retry"] and not flags["check"]:
        raise ActpError("--retry goes with --check")
    target = resolve(server, **connection_of(flags))
    if target.offered or "offer-env" in saved:
        raise ActpError(
            f"{target.name} is saved with --offer-env, but a job has no client to give the agent "
            "your key. Use -p, or save the remote under another name without that flag."
        )
    if flags["here"]:
        here = LinkOptions(cwd=flags["cwd"], maps=flags["map"], here=True).in_terminal().cwd
        sessions.fetch_agent(target, agent)  # refuses an unknown one before the folder is sent
        cwd = ""  # known once it is sent
    else:
        here = None
        default = sessions.default_folder(target, agent)
        cwd = folders.mapped_folder(flags["cwd"], flags["map"]) or flags["cwd"] or default
    job = {
        "ids": [str(uuid.uuid4()) for _ in range(flags["attempts"])],
        "prompt": [text_block(text), *options.files],
        "cwd": cwd,
        "answer": next((answer for answer in ("yes", "no") if flags[answer]), None),
        "check": flags["check"] or "",
        "retries": flags["retry"],
        "setup": flags["setup"],
        "model": options.model or "",
        "mode": options.mode or "",
        "title": options.title or "",
        "batch": batch,
    }
    for name in ("cwd", "check", "setup", "model", "mode", "title"):
        _require_text(f"--{name}", str(job[name]))
    return Plan(server, agent, target, job, here)


def _require_text(what: str, given: str) -> None:
    try:
        given.encode()
    except UnicodeEncodeError:
        raise ActpError(f"{what} is not UTF-8 text.") from None


def _submit(plan: Plan, *, has_company: bool) -> list[sessions.Session]:
    """A refusal does not stop the other plans, since some jobs may be at work already."""
    job = plan.job | {"ownCopy": has_company}
    try:
        if plan.here:
            job = _with_folder_sent(plan, plan.here, job)
        started = jobs.submit(plan.target, plan.agent, job)
    except ActpError as error:
        _complain(plan, str(error))
        return []
    for session in started:
        click.echo(one_line(session["id"]))
    return started


def _starts_well(plan: Plan, started: list[sessions.Session]) -> bool:
    """Only the agent knows its models, modes and login. A fault must show before the user goes."""
    if not started:
        return False
    seconds = START_SECONDS if sys.stderr.isatty() else 0.0
    if plan.job["model"] or plan.job["mode"]:
        seconds = CHOICE_SECONDS
    if error := jobs.early_failure(plan.target, started[0] | {"agent": plan.agent}, seconds):
        _complain(plan, jobs.with_login_advice(error, f"{plan.agent}@{plan.server}"))
    return not error


def _complain(plan: Plan, words: str) -> None:
    note(plain(f"actp: {plan.agent}@{plan.target.name}: {words}"))


def _with_folder_sent(plan: Plan, cwd: str, job: dict[str, Any]) -> dict[str, Any]:
    from actp.client.here import commands

    with commands.connected(plan.target, plan.agent, say) as service:
        maps = commands.send(service, cwd, say)
    text, *files = job["prompt"]
    return job | {
        "here": True,
        "cwd": maps[cwd],
        "prompt": [text_block(swap_in_text(text["text"], maps)), *files],
        "check": swap_in_text(job["check"], maps),
        "setup": job["setup"] and swap_in_text(job["setup"], maps),
    }
