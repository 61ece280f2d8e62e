"""Fill structs from a YAML file, and name the file and line of each mistake.

This reads YAML's nodes, not its values, so the field decides what a scalar means: `name: 007` and
`NODE_VERSION: 1.10` stay the text that was typed.
"""

import functools
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from actp.config import values
from actp.config.saved_remote import LOCATION
from actp.errors import ActpError

LARGEST_FILE_BYTES = 2**20
UNSUPPORTED_SECTIONS = ("server.relay", "server.org")
# For any other key, a zero leaves the default.
_KEYS_THAT_TAKE_ZERO = (
    "copy_space",
    "expires",
    "job_command_timeout",
    "sandbox_memory",
    "sandbox_processes",
    "sandbox_tmp",
)
_PARSERS: dict[type, Callable[[str], object]] = {
    str: str,
    int: values.parse_count,
    bool: values.parse_switch,
}

S = TypeVar("S", bound=msgspec.Struct)


def read_text(path: str) -> str:
    """A file's text, or "" if there is no such file."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
        if len(data) > LARGEST_FILE_BYTES:
            raise ActpError(f"{path} is larger than 1 MiB, the limit for actp's YAML files")
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ActpError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ActpError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


class Document:
    """One YAML file. Every method raises ActpError, as `FILE:LINE: what is wrong`."""

    def __init__(self, path: str, text: str | None = None) -> None:
        self.path = path
        self._text = read_text(path) if text is None else text
        self._lines: dict[tuple[int, str], int] = {}
        self._sections: dict[str, type] = {}
        try:
            self.root: Node | None = YAML(typ="safe", pure=True).compose(self._text)
        except MarkedYAMLError as error:
            self._fail_syntax(error)
        except ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            self._fail(line, "there is a control character here. Save the file as UTF-8 text.")
        except (RecursionError, AssertionError):
            self._fail(1, "this is not YAML 1.2, or it is nested too deeply")

    def read(self, kind: type[S]) -> S:
        if self.root is None or _is_empty(self.root):
            return kind()
        self._sections = dict(_sections(kind, ""))
        try:
            struct: S = self._struct(self.root, kind, "")
        except RecursionError:
            self._fail(1, "a `<<` merges a section into itself")
        return struct

    def fail(self, struct: object, key: str, problem: str) -> NoReturn:
        """Refuse `key` of a struct that `read` made, or the struct itself if the key is absent."""
        struct_line = self._lines.get((id(struct), ""), 1)
        self._fail(self._lines.get((id(struct), key), struct_line), problem)

    def require_unique(self, structs: Iterable[object], key: str, what: str) -> None:
        seen = set()
        for struct in structs:
            if (name := getattr(struct, key)) in seen:
                self.fail(struct, key, f"there is already {what} called {name!r}; rename one")
            seen.add(name)

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise ActpError(f"{self.path}:{line}: {problem}") from None

    def _fail_syntax(self, error: MarkedYAMLError) -> NoReturn:
        problem = str(error.problem)
        mark = error.problem_mark or error.context_mark
        if "\t" in self._text[mark.index - mark.column : mark.index + 1]:
            self._fail(mark.line + 1, "this line has a tab. YAML is indented with spaces only.")
        before_space, no_break_space, _ = self._text[: mark.index].rpartition("\xa0")
        space_line = before_space.count("\n") + 1
        if no_break_space and space_line >= mark.line:
            self._fail(space_line, "this line has a no-break space. Replace it with a plain one.")
        if "alias" in f"{error.context} {problem}":
            advice = 'Put a value that starts with * in quotes: "*".'
        elif "quoted" in str(error.context) or "flow" in str(error.context):
            mark = error.context_mark
            advice = "Check the quotes and brackets that start here."
        else:
            if "simple key" in str(error.context):
                mark = error.context_mark
            advice = "Check the indentation and the `key: value` form, here and just above."
        self._fail(mark.line + 1, f"not valid YAML ({problem}). {advice}")

    def _value(self, node: Node, hint: Any, where: str) -> Any:
        kind, parser = _unwrap(hint)
        if get_origin(kind) is list:
            if not isinstance(node, SequenceNode):
                self._fail(_line(node), f"{where} must be a list: [a, b], or lines that start `- `")
            return [self._value(item, get_args(kind)[0], f"{where}[]") for item in node.value]
        if get_origin(kind) is dict:
            entries = self._entries(node, where).items()
            item = get_args(kind)[1]
            return {key: self._value(value, item, f"{where}.{key}") for key, (_, value) in entries}
        if issubclass(kind, msgspec.Struct):
            return self._struct(node, kind, where)
        if not isinstance(node, ScalarNode):
            self._fail(_line(node), f"{where} takes a single value, not a list or a section")
        if "\0" in node.value:
            self._fail(_line(node), f"{where} must not hold a NUL character")
        parse = self._resolve_path if parser == LOCATION else parser or _PARSERS[kind]
        try:
            return parse(node.value)
        except ValueError as error:
            self._fail(_line(node), f"{where}: {error}")

    def _resolve_path(self, text: str) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(self.path), os.path.expanduser(text)))

    def _struct(self, node: Node, kind: type[msgspec.Struct], where: str) -> Any:
        entries = self._entries(node, where)
        hints = _hints(kind)
        fields = {}
        for key, (line, value_node) in entries.items():
            if key not in hints:
                self._fail(line, self._explain_unknown(key, where))
            if _is_empty(value_node):
                continue
            value = self._value(value_node, hints[key], _join(where, key))
            is_zero = type(value) in (int, float) and value == 0
            if not is_zero or key in _KEYS_THAT_TAKE_ZERO:
                fields[key] = value
        for key in _required(kind):
            if key not in fields:
                advice = ""
                if key == "path" and key in entries:
                    advice = "; YAML reads a bare ~ as nothing, so write ~/"
                what = f"this entry of {where[:-2]}" if where.endswith("[]") else where
                self._fail(_line(node), f"{what} needs `{key}`{advice}")
        struct = kind(**fields)
        self._lines[id(struct), ""] = _line(node)
        self._lines |= {(id(struct), key): line for key, (line, _) in entries.items()}
        return struct

    def _entries(self, node: Node, where: str) -> dict[str, tuple[int, Node]]:
        """Each key's line and value, with `<<` merged."""
        if not isinstance(node, MappingNode):
            self._fail(_line(node), f"{where or 'the file'} must hold `key: value` lines")
        own: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                self._fail(_line(key), "a key must be a single word")
            if key.value in own:
                first = own[key.value][0]
                self._fail(_line(key), f"{key.value!r} is already set on line {first}; keep one")
            if key.value == "<<":
                sources = value.value if isinstance(value, SequenceNode) else [value]
                for source in sources:
                    merged = self._entries(source, where) | merged
            else:
                own[key.value] = _line(key), value
        return merged | own

    def _explain_unknown(self, key: str, where: str) -> str:
        import difflib

        if (name := _join(where, key)) in UNSUPPORTED_SECTIONS:
            return f"{name} is not supported: this actp has no relay and no orgs. Remove it."
        problem = f"unknown key {key!r} {_place(where)}."
        valid = list(_hints(self._sections[where]))
        other_sections = [
            section for section, kind in self._sections.items() if key in _hints(kind)
        ]
        # A key that exists elsewhere is more likely misplaced than misspelled.
        cutoff = 0.85 if other_sections else 0.6
        near = difflib.get_close_matches(key.lower(), valid, n=1, cutoff=cutoff)
        if near:
            return f"{problem} Did you mean `{near[0]}`?"
        if other_sections:
            places = " or ".join(map(_place, other_sections))
            return f"{problem} It belongs {places}: check its indentation."
        return f"{problem} The keys here are {', '.join(valid)}."


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _is_empty(node: Node) -> bool:
    return isinstance(node, ScalarNode) and (node.value == "" or str(node.tag).endswith(":null"))


def _join(section: str, key: str) -> str:
    return f"{section}.{key}" if section else key


def _place(section: str) -> str:
    if section.endswith("[]"):
        return f"in an entry of `{section[:-2]}`"
    return f"under `{section}`" if section else "at the top level"


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@functools.cache
def _required(kind: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.required]


def _unwrap(hint: Any) -> tuple[Any, Any]:
    """A field's type without `| None`, and its parser if it names one."""
    parser = None
    if get_origin(hint) is Annotated:
        hint, parser = get_args(hint)
    if isinstance(hint, types.UnionType):
        hint = get_args(hint)[0]
    return hint, parser


def _sections(hint: Any, where: str) -> Iterator[tuple[str, type]]:
    kind, _ = _unwrap(hint)
    if get_origin(kind) is list:
        yield from _sections(get_args(kind)[0], f"{where}[]")
    elif get_origin(kind) is None and issubclass(kind, msgspec.Struct):
        yield where, kind
        for key, inner in _hints(kind).items():
            yield from _sections(inner, _join(where, key))
