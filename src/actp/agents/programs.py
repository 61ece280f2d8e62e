"""Which files an agent's program needs in order to run: its package and its interpreter."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

FIRST_LINE_BYTES = 512


def needed_by(argv: list[str], search_path: str) -> set[str]:
    """Paths that exist: the command's, and those of the files that its arguments name in full."""
    named = (word if os.path.isabs(word) else word.partition("=")[2] for word in argv)
    waiting = [word for word in named if os.path.isabs(word) and os.path.isfile(word)]
    seen: set[str] = set()
    found: set[str] = set()
    while waiting:
        if (file := waiting.pop()) not in seen:
            seen.add(file)
            found |= {file, *_surroundings(Path(file))}
            waiting += _interpreter(file, search_path)
    return set(filter(os.path.exists, found))


def _interpreter(file: str, search_path: str) -> list[str]:
    line = b""
    with suppress(OSError), open(file, "rb") as opened:
        line = opened.readline(FIRST_LINE_BYTES)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    program = shutil.which(words[0], path=search_path) if words else None
    return [program] if program and os.path.isabs(program) else []


def _surroundings(file: Path) -> Iterator[str]:
    real = file.resolve()
    if "node_modules" in real.parts:
        yield str(Path(*real.parts[: real.parts.index("node_modules") + 1]))
    elif real.parent.name == "bin":
        yield from (str(real.parent.parent / name) for name in ("lib", "lib64"))
    if real.name == "node":  # the agent's commands will look for these beside it
        yield from (str(real.with_name(name)) for name in ("npm", "npx"))
    if getattr(sys, "frozen", False) and real == Path(sys.executable).resolve():
        yield str(real.parent)
    if (environment := file.parent.parent).joinpath("pyvenv.cfg").is_file():
        yield str(environment)
        yield from _editable_sources(environment)


def _editable_sources(environment: Path) -> Iterator[str]:
    for listing in glob.glob("lib/python*/site-packages/*.pth", root_dir=environment):
        with suppress(OSError, UnicodeError):
            yield from filter(os.path.isabs, (environment / listing).read_text().splitlines())
