"""Which files an agent's program needs in order to run: its package and its interpreter."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from actp.system.links import Untrusted, links_to, read_exactly

FIRST_LINE_BYTES = 512


def needed_by(
    argv: list[str], search_path: str, untrusted: Untrusted = lambda path: False
) -> set[str]:
    """The paths needed to run the command, and each file that an argument names in full."""
    named = (word if os.path.isabs(word) else word.partition("=")[2] for word in argv)
    waiting = [word for word in named if os.path.isabs(word) and os.path.isfile(word)]
    seen: set[str] = set()
    found: set[str] = set()
    while waiting:
        file = waiting.pop()
        if file not in seen and is_trusted(file, untrusted):
            seen.add(file)
            found |= {file, *_support_files(Path(file), untrusted)}
            waiting += _interpreter(file, search_path)
    return {path for path in found if is_trusted(path, untrusted)}


def is_trusted(path: str, untrusted: Untrusted) -> bool:
    """Whether it exists, and no agent can have chosen where it leads."""
    return os.path.isabs(path) and os.path.exists(path) and not any(map(untrusted, links_to(path)))


def _interpreter(file: str, search_path: str) -> list[str]:
    """The program that a script's `#!` line names, if any."""
    start = read_exactly(os.path.realpath(file), FIRST_LINE_BYTES) or b""
    line = start.partition(b"\n")[0]
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    program = shutil.which(words[0], path=search_path) if words else None
    return [program] if program and os.path.isabs(program) else []


def _support_files(file: Path, untrusted: Untrusted) -> Iterator[str]:
    """What a program loads from around it: its npm tree, libraries or virtual environment."""
    real = file.resolve()
    if "node_modules" in real.parts:
        yield str(Path(*real.parts[: real.parts.index("node_modules") + 1]))
    elif real.parent.name == "bin":
        yield from (str(real.parent.parent / name) for name in ("lib", "lib64"))
    if real.name == "node":  # the agent's commands will look for these beside it
        yield from (str(real.with_name(name)) for name in ("npm", "npx"))
    if getattr(sys, "frozen", False) and real == Path(sys.executable).resolve():
        yield str(real.parent)
    environment = file.parent.parent
    if file.parent.name == "bin" and (environment / "pyvenv.cfg").is_file():
        yield str(environment)
        if not untrusted(str(environment.resolve())):
            yield from _editable_sources(environment)


def _editable_sources(environment: Path) -> Iterator[str]:
    for listing in glob.glob("lib/python*/site-packages/*.pth", root_dir=environment):
        text = os.fsdecode(read_exactly(os.path.realpath(environment / listing)) or b"")
        yield from filter(os.path.isabs, text.splitlines())
