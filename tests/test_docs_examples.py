"""The manual's examples work as they are typed.

Every `actp` command in any page is parsed. The `sh` blocks of the pages in RUN also run, in order,
in one shell on a laptop whose `devbox` is a real sshd. Claude Code and Codex are the demo agent
there, and the made-up id `2fc7` becomes that of the newest session.

A `text` block right after an `sh` block is part of its output, and `…` stands for anything.
A comment on the line before a block changes where it runs:

    <!-- on the server -->
    <!-- not run: REASON -->
"""

import re
import shlex
import subprocess
from typing import NamedTuple

import click
import pytest
from markdown_it import MarkdownIt
from support import ROOT, need
from support.programs import clean_environment
from support.sshd import HOME

from actp.cli import _group, bridge

PAGES = sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")} - {ROOT / "CHANGELOG.md"})
PAGE_SECONDS = 300
PYTHON_ON_HOST = f"{HOME}/.actp/programs/current/bin/python"
UP = "actp up devbox"
PROJECT = "git init -q project && cd project && echo test: > Makefile && git add Makefile"
MCP_FILE = """echo '{"mcpServers": {"none": {"command": "true"}}}' > .mcp.json"""
SSH_AGENT = "eval $(ssh-agent -a ~/agent.sock); trap 'ssh-agent -k' EXIT"
NEWEST_ID = "$(actp sessions devbox --limit 1 | awk 'NR == 2 {print $1}')"


def slow(page, before):
    return pytest.param(page, before, marks=pytest.mark.full)


# Each page, and what its reader has done before.
RUN = [
    ("README.md", [PROJECT]),
    ("docs/tutorial.md", []),
    slow("docs/troubleshooting.md", [UP]),
    slow("docs/guides/ssh.md", [PROJECT]),
    slow("docs/guides/checkout.md", [UP, PROJECT]),
    slow("docs/guides/jobs.md", [UP, PROJECT]),
    slow("docs/guides/forwarding.md", [UP, SSH_AGENT]),
    slow("docs/guides/mcp.md", [UP, MCP_FILE]),
    slow("docs/guides/editor.md", [UP]),
    slow("docs/guides/terminal.md", [UP, PROJECT]),
    slow("docs/guides/team-server.md", []),
    slow("docs/guides/maintenance.md", []),
]


class Example(NamedTuple):
    script: str
    comment: str = ""
    output: str = ""


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    tokens = tokens_of(page)
    for before, token, after in zip(tokens, tokens[1:], [*tokens[2:], None], strict=False):
        if token.info == "sh":
            comment = before.content if before.type == "html_block" else ""
            output = after.content if after and after.info == "text" else ""
            yield Example(token.content, comment, output)


def commands(page):
    """The arguments of each actp command, and whether it is meant to be whole."""
    for example in examples(page):
        for line in example.script.replace("\\\n", "").splitlines():
            yield from ((args, True) for args in commands_in(line))
    for token in tokens_of(page):
        for span in token.children or []:
            if span.type == "code_inline" and span.content.startswith("actp "):
                yield from ((args, False) for args in commands_in(span.content))


def commands_in(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = []
    for word in [*lexer, ";"]:
        if word.strip(lexer.punctuation_chars):
            words.append(word)
            continue
        if words[:1] == ["actp"]:
            yield words[1:]
        words = []


def parse(args, whole):
    """Raises if actp would not take these. In prose, arguments may be left out or stand-ins."""
    name, *rest = args
    if "@" in name or name == "bridge":
        bridge._check(*bridge._parse(args if "@" in name else rest))
    elif name != "help":
        parse_click(_group.load(name), rest, whole)
        if name == "on" and len(rest) > 1 and rest[1].islower():
            parse(rest[1:], whole)


def parse_click(command, args, whole):
    context = click.Context(command, **command.context_settings)
    _, rest, _ = command.make_parser(context).parse_args(list(args))
    if whole:
        command.make_context("actp", list(args))
    if isinstance(command, click.Group) and rest:
        parse_click(command.commands[rest[0]], rest[1:], whole)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page):
    wrong = []
    for args, whole in commands(page):
        try:
            parse(args, whole)
        except Exception as error:
            wrong.append(f"actp {shlex.join(args)}: {error!r:.100}")
    assert wrong == []


def test_a_wrong_command_does_not_parse():
    for line in ("sesions", "token make", "diff", "a@b --hear", "on devbox status --jsn"):
        with pytest.raises(Exception, match=r"."):
            parse(line.split(), whole=True)


def prepare_host(host):
    host.preinstall()
    host.add_program("actp", f'exec {PYTHON_ON_HOST} -m actp "$@"')
    demo_or_login = f"[ $# = 0 ] || exit 0\nexec {PYTHON_ON_HOST} -m actp.agents.demo"
    for program in ("claude-agent-acp", "codex-acp"):
        host.add_program(program, demo_or_login)
    return host


def as_script(example):
    if "on the server" in example.comment:
        return f"ssh devbox bash -eo pipefail -c {shlex.quote(shlex.quote(example.script))}\n"
    return example.script.replace("2fc7", NEWEST_ID)


def test_a_restore_mixes_no_newer_file_into_the_backup(tmp_path):
    scripts = (each.script for each in examples(ROOT / "docs/guides/maintenance.md"))
    back_up, restore = (script for script in scripts if "tar -" in script)
    newer = ".actp/state/journal.db-wal .claude/session"
    script = f"mkdir -p .actp/state .claude; echo old > .actp/state/journal.db\n{back_up}"
    script += f"touch {newer}; echo new > .actp/state/journal.db\n{restore}"
    env = clean_environment(tmp_path)
    subprocess.run([need("bash"), "-ec", script], env=env, cwd=tmp_path, check=True)
    assert (tmp_path / ".actp/state/journal.db").read_text() == "old\n"
    [aside] = tmp_path.glob("actp-before-restore.*")
    for name in newer.split():
        assert (aside / name).exists() and not (tmp_path / name).exists()


def pattern(output):
    return ".*".join(map(re.escape, output.strip("\n").split("…")))


@pytest.mark.timeout(2 * PAGE_SECONDS)
@pytest.mark.parametrize(("page", "before"), RUN)
def test_a_page_runs_as_typed(page, before, make_host, laptop):
    laptop.knows(prepare_host(make_host()))
    chosen = [Example(f"{line}\n") for line in before]
    chosen += [example for example in examples(ROOT / page) if "not run" not in example.comment]
    script = "".join(f"{as_script(example)}printf '\\0'\n" for example in chosen)
    done = subprocess.run(
        [need("bash"), "-exo", "pipefail", "-c", script],
        env=laptop.env,
        cwd=laptop.home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PAGE_SECONDS,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0, done.stderr[-1000:]
    for example, printed in zip(chosen, done.stdout.split("\0"), strict=False):
        assert re.search(pattern(example.output), printed), example.script
