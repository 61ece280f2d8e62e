"""The rules of a form's fields, and the answers to questions."""

import pytest

from actp.acp.conversation import Conversation
from actp.acp.fields import Choice, Field, InvalidAnswer
from actp.acp.questions import read_form, read_permission

WORDS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    "schema, good, value, bad, why",
    [
        ({"minLength": 2}, "ab", "ab", "a", "at least 2 characters"),
        ({"maxLength": 2}, "😀😀", "😀😀", "abc", "at most 2 characters"),
        ({"pattern": r"^\d+$"}, "12", "12", "١٢", "must match"),
        ({"pattern": r"^(?<name>\p{L}{2})$"}, "éa", "éa", "é1", "must match"),
        ({"format": "email"}, "a@b.c", "a@b.c", "a b@c", "email"),
        ({"format": "uri"}, "urn:x", "urn:x", "example.com", "address"),
        ({"format": "date"}, "2028-02-29", "2028-02-29", "2027-02-29", "a date"),
        ({"format": "date-time"}, "2028-01-01T10:00:00Z", "2028-01-01T10:00:00Z", "2028", "time"),
        ({"type": "integer"}, "0", 0, "1.5", "whole number"),
        ({"type": "integer", "minimum": 0}, "0", 0, "-1", "at least 0"),
        ({"type": "number", "maximum": 1}, "0.5", 0.5, "1.5", "at most 1"),
        ({"type": "number", "exclusiveMinimum": 0}, "1", 1.0, "0", "more than 0"),
        ({"type": "number"}, "1e3", 1000.0, "nan", "a number"),
        (WORDS | {"minItems": 2}, "a, b,", ["a", "b"], "a", "at least 2 items"),
        (WORDS | {"maxItems": 1}, "a", ["a"], "a,b", "at most 1 items"),
        (WORDS | {"uniqueItems": True}, "a,b", ["a", "b"], "a,a", "repeat"),
        ({"type": "array", "items": {"type": "integer"}}, "1, 2", [1, 2], "x", "whole number"),
        (WORDS, "a", ["a"], ",", "needs an answer"),
    ],
)
def test_typed_values_follow_the_schema(schema, good, value, bad, why):
    field = Field("it", schema, required=True)
    assert field.parse(good) == value
    with pytest.raises(InvalidAnswer, match=f"“it”.*{why}"):
        field.parse(bad)


@pytest.mark.parametrize("pattern", ["(", "^(a|a)+$", "((a{999}){999}){999}", "a{99999999}"])
def test_a_malformed_or_costly_pattern_is_left_to_the_agent(pattern):
    text = "a" * 200 + "!"
    assert Field("it", {"pattern": pattern}).parse(text) == text


def test_choices_keep_their_descriptions_and_limits():
    options = [{"const": "a", "title": "A", "description": "First"}, {"const": "b"}]
    several = Field("it", {"type": "array", "maxItems": 1, "items": {"anyOf": options}})
    assert several.choices == [Choice("a", "A", "First"), Choice("b", "b")]
    assert several.pick([1, 1]) == ["b"]
    assert Field("it", {"type": "boolean"}, required=True).pick([1]) is False
    for positions in ([0, 1], [2], [-1]):
        for field in (several, Field("it", {"oneOf": options})):
            with pytest.raises(InvalidAnswer):
                field.pick(positions)


def test_a_form_needs_its_required_fields_and_leaves_out_skipped_ones():
    schema = {"properties": {"sure": {"type": "boolean"}, "note": {}}, "required": ["sure"]}
    form = read_form(1, {"requestedSchema": schema}, Conversation())
    assert form.accept({"sure": False}) == {"action": "accept", "content": {"sure": False}}
    with pytest.raises(InvalidAnswer, match="sure"):
        form.accept({"note": "x"})


def test_a_v2_permission_shows_its_command():
    params = {"title": "Run it?", "subject": {"type": "command", "command": "make", "cwd": "/a"}}
    permission = read_permission(1, params, Conversation())
    assert permission.tool.heading == "Run it?"
    assert permission.tool.raw_input == {"command": "make", "cwd": "/a"}
    assert permission.decline() == {"outcome": {"outcome": "cancelled"}}
