"""The files that the user's shell reads as it starts, to tell when one has changed."""

import glob
import os
import re
from contextlib import suppress

from actp.config.home import stamp

MAX_FILES = 200
READ_CHARACTERS = 256 << 10  # of each file

_PROFILES = (
    "/etc/environment /etc/profile /etc/profile.d/* /etc/bash.bashrc /etc/bashrc /etc/zsh/* "
    "~/.profile ~/.bash_profile ~/.bash_login ~/.bashrc $ENV "
    "$ZDOTDIR/.zshenv $ZDOTDIR/.zprofile $ZDOTDIR/.zshrc $ZDOTDIR/.zlogin "
    "$XDG_CONFIG_HOME/fish/config.fish $XDG_CONFIG_HOME/fish/fish_variables "
    "$XDG_CONFIG_HOME/fish/conf.d/*"
)
# What a profile reads in turn: `. FILE`, `source FILE`, `$(cat FILE)`, `< FILE`, `for f in FILES`.
_READS = re.compile(r"""(?:(?<![^\s;&|(])(?:\\?\.|source|cat|in)\s|<)\s*(["']?[~$/][^\s;&|)]*)""")
_VARIABLE = re.compile(r"^~(?=/)|\$\{?(\w+)\}?")

Stamps = dict[str, list[int]]


def patterns(env: dict[str, str]) -> list[str]:
    """Glob patterns for the profiles, and for the files that those name plainly."""
    home = env.get("HOME") or os.path.expanduser("~")
    variables = {"HOME": home, "ZDOTDIR": home, "XDG_CONFIG_HOME": f"{home}/.config"} | env
    variables = {name: glob.escape(text) for name, text in variables.items()}
    in_home = f"{variables['HOME']}/"
    found = [_expand(word, variables) for word in _PROFILES.split()]
    for pattern in found:  # it grows as it is read
        for path in _files([pattern]):
            named = (_expand(word, variables) for word in _READS.findall(_read(path)))
            new = [name for name in dict.fromkeys(named) if name.startswith(in_home)]
            found += [name for name in new if name not in found][: MAX_FILES - len(found)]
    return found


def stamps(watched: list[str]) -> Stamps:
    """It differs once a file that matches a pattern is changed, added or removed."""
    return {path: stamp(path) for path in _files(watched)}


def _files(watched: list[str]) -> list[str]:
    matches = (path for pattern in watched for path in glob.glob(pattern)[:MAX_FILES])
    return list(filter(os.path.isfile, matches))


def _expand(word: str, variables: dict[str, str]) -> str:
    unquoted = re.sub(r"""["'\0]""", "", word)
    return _VARIABLE.sub(lambda found: variables.get(found[1] or "HOME", found[0]), unquoted)


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read(READ_CHARACTERS)
    return ""
