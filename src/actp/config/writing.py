"""Change actp's files so that nobody else reads them and nobody sees half of a change."""

import contextlib
import errno
import io
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode

from actp.config.reading import Document, read_text
from actp.errors import ActpError

LOCK_TIMEOUT_SECONDS = 20


def make_private_folder(path: str) -> None:
    """Like os.makedirs, but the parents that it makes are 0700 too."""
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) not in ("", path):
            make_private_folder(parent)
        os.makedirs(path, 0o700, exist_ok=True)


def write_private(path: str, text: str) -> None:
    """Replace a file, with mode 0600. On ActpError the old one is as it was."""
    target, aside = os.path.realpath(path), ""  # A link into someone's dotfiles stays a link.
    try:
        make_private_folder(os.path.dirname(target))
        descriptor, aside = tempfile.mkstemp(".tmp", dir=os.path.dirname(target))
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(aside, target)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(aside)
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and _overwrite(target, text.encode()):
            return
        raise ActpError(f"cannot write {path}: {error.strerror}") from None


def _overwrite(path: str, data: bytes) -> bool:
    """A token must be revocable on a full disk, and a file that shrinks needs no new space."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if len(data) <= size:
            file.write(data.ljust(size, b"\n"))  # so that it is valid before it is cut, too
            file.truncate(len(data))
            return True
    return False


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold this from reading a file to writing it, so that two changes cannot undo each other."""
    import filelock

    lock = filelock.FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT_SECONDS, mode=0o600)
    try:
        make_private_folder(os.path.dirname(path))
        lock.acquire()
    except filelock.Timeout:
        raise ActpError(f"another actp is still changing {path}; try again") from None
    except OSError as error:
        raise ActpError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def to_yaml(data: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**20
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(data, text)
    return text.getvalue()


def append_entry(path: str, entry: Mapping[str, object], key: str) -> None:
    """Add to the list `key` in a valid file that holds only that list. The caller has the lock."""
    text = read_text(path)
    lines, entries = text.splitlines(keepends=True), _list_node(path, text)
    if entries is not None and entries.value and entries.flow_style:
        data = YAML().load(text)
        data[key].append(dict(entry))
        return write_private(path, to_yaml(data))
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    heading, *added = to_yaml({key: [dict(entry)]}).splitlines(keepends=True)
    if entries is not None and entries.value and isinstance(entries.value, list):
        end, indent = _last_line(entries.value[-1]) + 1, " " * entries.start_mark.column
        lines[end:end] = [indent + line[2:] for line in added]
    else:
        lines = [*(line for line in lines if _is_comment(line)), heading, *added]
    return write_private(path, "".join(lines))


def remove_entry(path: str, index: int, key: str) -> None:
    """The reverse of append_entry. Comments on lines of their own stay, outside that entry."""
    text = read_text(path)
    lines, entries = text.splitlines(keepends=True), _list_node(path, text)
    if entries.flow_style or "&" in text:
        data = YAML().load(text)
        del data[key][index]
        return write_private(path, to_yaml(data))
    # Lines are cut from the text, because ruamel drops the next entry's comment with an entry.
    first = entries.value[index].start_mark.line
    while not lines[first].lstrip().startswith("-"):
        first -= 1
    del lines[first : _last_line(entries.value[index]) + 1]
    return write_private(path, "".join(lines))


def _list_node(path: str, text: str) -> Any:
    root = Document(path, text).root
    return root.value[0][1] if isinstance(root, MappingNode) and root.value else None


def _last_line(node: Any) -> int:
    if node.id == "scalar" or node.flow_style:
        return int(node.end_mark.line - (node.end_mark.column == 0))
    if node.id == "sequence":
        return max(map(_last_line, node.value))
    return max(_last_line(part) for pair in node.value for part in pair)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
