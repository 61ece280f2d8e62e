"""The chat page's HTML, for whatever an agent may send."""

import difflib
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actp.acp.conversation import Conversation
from actp.acp.diffs import Diff
from actp.acp.fields import InvalidAnswer
from actp.acp.questions import read_question
from actp.doors.chat import asking, markup, prompts
from actp.doors.chat.folders import listing
from actp.doors.chat.log import Log
from actp.errors import ActpError
from actp.system import placeholders
from actp.wire import acp

TRAP = '"><script onload=1>[a](javascript:1) [b](http://\ud83d/\ud83d) ![c](https://a.example)'
KINDS = ["agent_message_chunk", "user_message_chunk", "tool_call", "plan", "notice"]
KEYS = [
    *("type", "text", "content", "entries", "title", "name", "kind", "status", "rawInput", "data"),
    *("path", "newText", "mimeType", "options", "toolCall", "url", "message", "enum", "default"),
]
junk = st.recursive(
    st.sampled_from([TRAP, "text", "diff", "image/png", "array", "integer", 1, True, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)
fields = st.dictionaries(st.sampled_from(KEYS), junk, max_size=6)


class Harmless(HTMLParser):
    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        assert tag != "script" and not {"onload", "style"} & set(found)
        assert found.get("href", "http").startswith("http")
        assert found.get("src", "data:image/").startswith("data:image/")


class FedLog(Log):
    def __init__(self):
        super().__init__()
        self.conversation = Conversation("s")

    def feed(self, message):
        for change in self.conversation.feed(message):
            self.record(change)


def form(method, params, conversation):
    return asking.render(read_question(1, method, params, conversation))


def update(kind, /, **fields):
    body = {"toolCallId": "1", **fields, "sessionUpdate": kind}
    return {"method": "session/update", "params": {"sessionId": "s", "update": body}}


def chunk(text):
    return update("agent_message_chunk", content={"type": "text", "text": text})


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(fields)
def test_anything_renders_and_stays_text(body):
    log = FedLog()
    for message in (chunk(TRAP), *(update(kind, **body) for kind in KINDS)):
        log.feed(message)
    params = body | {"requestedSchema": {"properties": {TRAP: body}}}
    forms = [form(m, params, log.conversation) for m in (acp.PERMISSION, acp.ELICITATION)]
    Harmless().feed("".join([*forms, *(html for _, _, html in log.take_updates()["rows"])]))


def test_input_nested_too_deeply_offers_nothing_to_approve():
    deep = []
    for _ in range(100):
        deep = [deep]
    params = {"toolCall": {"rawInput": deep}, "options": [{"name": "Allow"}]}
    html = form(acp.PERMISSION, params, Conversation())
    assert "too deeply" in html and "Allow" not in html


def test_a_form_explains_its_choices_and_its_rules():
    choice = {"const": "a", "title": "Fast", "description": "Skips the tests"}
    properties = {"plan": {"oneOf": [choice]}, "count": {"type": "integer", "maximum": 3}}
    params = {"requestedSchema": {"properties": properties}}
    question = read_question(1, acp.ELICITATION, params, Conversation())
    assert "Skips the tests" in asking.render(question)
    with pytest.raises(InvalidAnswer, match="at most 3"):
        asking.read_answer(question, "accept", {"1": ["4"]})
    answer = asking.read_answer(question, "accept", {"0": ["0"], "1": ["2"]})
    assert answer["content"] == {"plan": "a", "count": 2}


def test_a_growing_message_resends_only_its_end():
    log = FedLog()
    log.feed(chunk("A paragraph of **some** length.\n\n" * 1000))
    last = log.take_updates()["rows"][-1]
    log.feed(chunk("The end."))
    [row] = log.take_updates()["rows"]
    assert row[:2] == last[:2] != (0, 0) and "The end." in row[2]
    assert log.take_updates() == {}


def test_a_message_that_is_rewritten_shorter_leaves_none_of_its_old_rows():
    log = FedLog()
    rows = {}
    for text in ("An old paragraph.\n\n" * 1000, "New."):
        log.feed(update("agent_message", messageId="m", content=[{"type": "text", "text": text}]))
        rows |= {(entry, piece): html for entry, piece, html in log.take_updates()["rows"]}
    page = "".join(rows.values())
    assert len(rows) > 1 and "New." in page and "old" not in page


def test_code_stays_code_across_pieces():
    pieces = markup.pieces("````\n" + "```\n\n# not a heading\n" * 2000 + "````\n\n# Heading\n")
    assert len(pieces) > 2
    assert "".join(markup._markdown().render(piece) for piece in pieces).count("<h1>") == 1


def test_a_small_change_to_a_huge_file():
    old = "".join(f"{number}\n" for number in range(50_000))
    diff = Diff(old=old, new=old.replace("\n777\n", "\nnew\n"))
    assert diff.lines == ["@@ -778,1 +778,1 @@", "-777", "+new"]


@pytest.mark.parametrize("character", "\r\x0b\x0c\x1c\x85\u2028\u2029")
def test_only_a_newline_ends_a_line_of_a_diff(character):
    new = f"# note{character}check()"
    assert Diff(old="# note\ncheck()\n", new=f"{new}\n").lines[-1] == f"+{new}"
    assert Diff(patch=f"+{new}\r\n").lines == [f"+{new}"]
    assert character not in markup.revealed(new)


@pytest.mark.parametrize("new", ["a\r\nb\r\n", "a\nb"])
def test_a_change_of_line_endings_alone_is_shown(new):
    assert Diff(old="a\nb\n", new=new).lines == ["\\ Only the line endings change"]
    assert Diff(old=new, new=new).lines == []


def test_a_diff_that_is_costly_to_find_is_coarser_and_still_right():
    old = [str(number % 100) for number in range(5000)]
    new = [line if number % 2 else "changed" for number, line in enumerate(old)]
    _, *lines = Diff(old="\n".join(old), new="\n".join(new)).lines
    assert [line[1:] for line in lines if line[0] != "+"] == old
    assert [line[1:] for line in lines if line[0] != "-"] == new
    assert sum(line[0] == "-" for line in lines) > len(old) // 2


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.text("abcdef", max_size=30), st.text("abcdef", max_size=30))
def test_a_small_diff_is_the_usual_one(old, new):
    usual = list(difflib.unified_diff(old, new, lineterm=""))[2:]
    assert Diff(old="\n".join(old), new="\n".join(new)).lines == usual


def test_a_cancelled_tool_call_is_not_shown_as_pending():
    log = FedLog()
    log.feed(update("tool_call", status="cancelled"))
    [(_, _, html)] = log.take_updates()["rows"]
    assert "Cancelled" in html and "Pending" not in html


@pytest.mark.parametrize("kind", ["string", "integer", "number"])
def test_a_secret_of_any_type_is_typed_as_a_password(kind):
    params = {"requestedSchema": {"properties": {"pin": {"type": kind, "writeOnly": True}}}}
    assert 'type="password"' in form(acp.ELICITATION, params, Conversation())


def test_the_folder_picker_leaves_out_placeholders(tmp_path):
    folders = dict.fromkeys([".actpsetup", "commondir", ".opencode", ".claude"])
    held = folders | {".opencode/.gitignore": "*"}
    placeholders.create({str(tmp_path / name): text for name, text in held.items()})
    (tmp_path / ".claude/settings.json").touch()  # so it is the user's now
    (tmp_path / "empty").mkdir()
    assert listing({"project": str(tmp_path)}, "project", "")["folders"] == ["empty", ".claude"]


def test_a_table_too_long_for_one_piece_keeps_its_header_and_every_row():
    pieces = markup.pieces("| n | w |\n|--|--|\n" + f"| 1 | {'w' * 80} |\n" * 2000 + "\nThe end.")
    html = "".join(markup._markdown().render(piece) for piece in pieces)
    assert html.count("<th>n</th>") == html.count("<table>") > 1
    assert html.count("<td>1</td>") == 2000 and "|" not in html


def test_files_go_only_in_a_form_that_the_agent_takes():
    plain = {"name": "Plain", "agentCapabilities": {"promptCapabilities": {}}}
    [block] = prompts.read_blocks({"files": [{"name": "a.txt", "text": "words"}]}, plain)
    assert block["type"] == "text" and block["text"].endswith("a.txt:\n\nwords")
    with pytest.raises(ActpError, match="Plain takes no images"):
        prompts.read_blocks({"files": [{"name": "a.jpg", "data": "/9j/"}]}, plain)
    with pytest.raises(ActpError, match="not a PNG or JPEG"):
        prompts.read_blocks({"files": [{"name": "a.png", "data": "AAAA"}]}, {})
