"""Reads and changes one Git directory's refs and index, with Git in a sandbox of its own."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import IO

from actp.errors import ActpError
from actp.system import bubblewrap
from actp.system.exact_path import open_exactly

# Maps HEAD, each ref, "stash ID", "index PATH" and "file NAME" to a value. In changes, "" is none.
State = dict[str, str]

STASH = "stash "
INDEX = "index "
FILE = "file "  # one that tells of a merge under way
GIT_SECONDS = 120
OUTPUT_BYTES = 256 << 20  # of a list of refs and files
ERROR_BYTES = 500
EMPTY_PACK_BYTES = 44  # at most: a header and a checksum
MOUNT = "/git"
GITLINK = "160000"

_ID = r"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_MODE = f"(?:100644|100755|120000|{GITLINK})"  # Git takes most others for a submodule's
_REF = r"refs/(?:heads|tags|remotes|notes)/[^\x00-\x20\x7f]+"
_GIT = 'git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor= "$@"; }; set -e; '
_LIST_REFS = """
git for-each-ref --format='%(symref)%(objectname) %(refname)'
if git rev-parse -q --verify refs/stash >&2; then git log -g --format='stash %H %gs' refs/stash; fi
"""
_LIST_OWN = """
cd "$GIT_DIR"
for name in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD; do
    test ! -f $name || echo "file $name $(head -n 1 $name)"
done
test ! -f MERGE_MSG || echo "file MERGE_MSG :$(head -c 65536 MERGE_MSG | base64 -w 0)"
cd "$GIT_WORK_TREE"
git symbolic-ref -q HEAD || git rev-parse --verify HEAD
printf '\\0'
git ls-files -z --stage
"""
_FILE = rf"{FILE}((MERGE|CHERRY_PICK|REVERT)_HEAD {_ID}|MERGE_MSG :[\w+/=]*)"
_WRITE_FILE = """
cd "$GIT_DIR"
rm -f "$1"
case "$2" in :*) echo "${2#:}" | base64 -d > "$1" ;; ?*) echo "$2" > "$1" ;; esac
"""
_LIST_ADDITIONS = """
git rev-list --stdin > /tmp/commits
printf %s "$1" >> /tmp/commits
git diff-tree --stdin -r -m -z --root --no-commit-id --no-renames --diff-filter=AT \\
    --ignore-submodules=none < /tmp/commits
"""
_DROP_STASH = """
number=$(git log -g --format=%H refs/stash | grep -n -m 1 "$1" | cut -d : -f 1)
git reflog delete --updateref --rewrite "refs/stash@{$((number - 1))}"
test -n "$(git log -g -1 --format=%H refs/stash)" || git update-ref -d refs/stash
"""


@dataclass
class GitDirectory:
    """Methods block, and raise ActpError or OSError."""

    root: str  # a real path
    part: str  # a submodule's or a linked worktree's folder under it, or ""
    borrowed: Mapping[str, str]  # real paths to show read-only, by where they appear

    def create(self) -> None:
        """Makes an empty repository, in the formats that its settings already name."""
        self._run("unset GIT_WORK_TREE; git init -q --bare --template=; git config core.bare false")

    def read(self) -> State:
        shares_refs = os.path.basename(os.path.dirname(self.part)) == "worktrees"
        output = self._run(_LIST_OWN if shares_refs else _LIST_REFS + _LIST_OWN)
        lines, *entries = output.decode("latin-1").split("\0")
        *refs, head = lines.removesuffix("\n").split("\n")
        state = {"HEAD": head} if re.fullmatch(f"{_REF}|{_ID}", head) else {}
        for line in reversed(refs):  # so the oldest stash comes first
            if found := re.fullmatch(f"({_ID}) ({_REF})", line):
                state[found[2]] = found[1]
            elif found := re.fullmatch(f"({STASH}{_ID}) (.*)", line):
                state[found[1]] = found[2] or "stash"
            elif re.fullmatch(_FILE, line):
                key, _, value = line.rpartition(" ")
                state[key] = value
        for entry in entries:
            if found := re.fullmatch(f"({_MODE} {_ID} [0-3])\t(.+)", entry, re.DOTALL):
                state[INDEX + found[2]] = f"{state.get(INDEX + found[2], '')}{found[1]}\n"
        return state

    def fetch(self, source: "GitDirectory", wanted: Iterable[str], known: Iterable[str]) -> None:
        """Copies objects with all that they refer to, and checks them as `git fetch` does."""
        tips = "".join(f"{each}\n" for each in wanted)
        if not tips:
            return
        revisions = tips + "".join(f"^{each}\n" for each in known)
        with tempfile.TemporaryFile() as pack:
            source._stream("git pack-objects -q --revs --local --stdout", [], revisions, pack)
            if os.fstat(pack.fileno()).st_size > EMPTY_PACK_BYTES:
                pack.seek(0)
                self._run("git index-pack --stdin", stdin=pack)
        check = "git rev-list --quiet --objects --missing=allow-promisor --stdin --not --all"
        self._run(check, stdin=tips)

    def submodules_added(self, changes: State, before: State) -> set[str]:
        """The paths at which the commits that `changes` bring add one, or a branch gains one."""
        tips = named_objects(changes)
        if not tips:
            return set()
        revisions = [*tips, *(f"^{each}" for each in named_objects(before))]
        moves = "".join(
            f"{value} {before[key]}\n"
            for key, value in changes.items()
            if value and key in before and key.startswith("refs/heads/")
        )
        output = self._run(_LIST_ADDITIONS, moves, stdin="\n".join(revisions) + "\n")
        entries = re.findall(r":\d+ (\d+) [^\0]*\0([^\0]*)\0", output.decode("latin-1"))
        return {path for mode, path in entries if mode == GITLINK}

    def apply(self, changes: State, before: State) -> None:
        """Fails if a ref is no longer as it was `before`. Commits come first, so none is lost."""
        refs = {name: value for name, value in changes.items() if name.startswith("refs/")}
        kept = {name: value for name, value in refs.items() if name.startswith("refs/actp/")}
        self._update_refs(f"update {name} {value}\n" for name, value in kept.items())
        self._update_refs(f"delete {name} {before[name]}\n" for name in refs if not refs[name])
        self._update_refs(
            f"update {name} {value} {before.get(name, '0' * len(value))}\n"
            for name, value in refs.items()
            if value and name not in kept
        )
        for key, value in changes.items():
            if key.startswith(STASH):
                store = 'git update-ref --create-reflog -m "$2" refs/stash "$1"'
                self._run(store if value else _DROP_STASH, key.removeprefix(STASH), value)
            elif key.startswith(FILE):
                self._run(_WRITE_FILE, key.removeprefix(FILE), value)
        self._update_index(changes, before)
        if head := changes.get("HEAD"):
            move = "symbolic-ref" if head.startswith("refs/") else "update-ref --no-deref"
            self._run(f'git {move} -m "actp: sandbox" HEAD "$1"', head)

    def _update_refs(self, commands: Iterable[str]) -> None:
        if text := "".join(commands):
            self._run("git update-ref --create-reflog -m 'actp: sandbox' --stdin", stdin=text)

    def _update_index(self, changes: State, before: State) -> None:
        removals = []
        additions = []
        for key, entries in changes.items():
            if key.startswith(INDEX):
                path = key.removeprefix(INDEX)
                if key in before:
                    removals.append(f"0 {before[key].split()[1]} 0\t{path}\0")
                additions += [f"{entry}\t{path}\0" for entry in entries.splitlines()]
        if text := "".join(removals + additions):
            self._run("git update-index -z --index-info", stdin=text)

    def _run(self, script: str, *words: str, stdin: str | IO[bytes] = "") -> bytes:
        with tempfile.TemporaryFile() as output:
            self._stream(script, words, stdin, output)
            if os.fstat(output.fileno()).st_size > OUTPUT_BYTES:
                raise ActpError(f"its refs and index take over {OUTPUT_BYTES >> 20} MB to list")
            output.seek(0)
            return output.read()

    def _stream(
        self, script: str, words: Iterable[str], stdin: str | IO[bytes], stdout: IO[bytes]
    ) -> None:
        env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "GIT_DIR": os.path.join(MOUNT, self.part),
            "GIT_WORK_TREE": "/tmp",
            "GIT_COMMITTER_NAME": "actp",
            "GIT_COMMITTER_EMAIL": "actp@actp.invalid",
        }
        opened = {}
        try:
            for place, path in {MOUNT: self.root, **self.borrowed}.items():
                opened[place] = open_exactly(path)
            argv = [*bubblewrap.offline(opened, MOUNT), "/bin/sh", "-c", _GIT + script, "sh"]
            with tempfile.TemporaryFile() as errors:
                done = subprocess.run(
                    [*argv, *(word.encode("latin-1") for word in words)],
                    env=env,
                    input=stdin.encode("latin-1") if isinstance(stdin, str) else None,
                    stdin=None if isinstance(stdin, str) else stdin,
                    stdout=stdout,
                    stderr=errors,
                    pass_fds=list(opened.values()),
                    timeout=GIT_SECONDS,
                    check=False,
                )
                if done.returncode:
                    errors.seek(0)
                    raise ActpError(f"Git said {errors.read(ERROR_BYTES)!r}")
        except subprocess.TimeoutExpired:
            raise ActpError(f"Git took over {GIT_SECONDS} s") from None
        finally:
            for descriptor in opened.values():
                os.close(descriptor)


def named_objects(state: State) -> set[str]:
    """The ids that a state refers to outside its index."""
    return objects_in({key: state[key] for key in state if not key.startswith(INDEX)})


def objects_in(state: State) -> set[str]:
    """The ids that a state refers to, but for submodules' commits."""
    found: set[str] = set()
    for key, value in state.items():
        if key.startswith(INDEX):
            entries = map(str.split, value.splitlines())
            found.update(id for mode, id, _ in entries if mode != GITLINK)
        elif value and key.startswith(STASH):
            found.add(key.removeprefix(STASH))
        elif re.fullmatch(_ID, value):
            found.add(value)
    return found
