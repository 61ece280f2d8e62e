"""What a notification says. It is encrypted for the device, so it may quote the session."""

from actp.acp.conversation import Conversation
from actp.acp.parts import ToolCall
from actp.acp.questions import Permission, Question, read_question
from actp.acp.shapes import Json, mapping, string
from actp.addons.attention import News
from actp.doors.chat.markup import revealed
from actp.server.sessions import OpenQuestion
from actp.wire.jsontext import dig, encode

TITLE_CHARACTERS = 120
BODY_CHARACTERS = 160  # about what a phone shows
ID_CHARACTERS = 200


def read(question: OpenQuestion) -> Question | None:
    params = mapping(dig(question.line, "params"))
    return read_question(question.id, question.method, params, Conversation())


def _summary(permission: Permission) -> str:
    """The title, and the details that it omits. Empty if they cannot be shown."""
    tool = permission.tool
    try:
        unsaid = [each for each in dict.fromkeys(_details(tool)) if each not in tool.title]
    except RecursionError:
        return ""
    return revealed("\n".join(filter(None, [tool.title, *unsaid])))


def _details(tool: ToolCall) -> list[str]:
    """The first that it has of these: a command, paths, an input, a description."""
    command = mapping(tool.raw_input).get("command")
    words = " ".join(map(str, command)) if isinstance(command, list) else string(command)
    if words:
        return [words]
    if paths := [*tool.paths, *(diff.path for diff in tool.diffs)]:
        return paths
    if tool.raw_input:
        return [encode(tool.raw_input).decode(errors="replace")]
    return [tool.text]


def results(question: Question | None) -> dict[str, Json]:
    """What each button answers. Allow is only for one use of a tool that is named in full."""
    if not isinstance(question, Permission):
        return {}
    is_whole = 0 < len(_summary(question)) <= BODY_CHARACTERS
    may_allow = is_whole and question.tool.kind != "switch_mode"
    options = {
        "allow": question.option("allow_once") if may_allow else None,
        "refuse": question.option("reject_once"),
    }
    return {name: question.select(option) for name, option in options.items() if option}


def for_news(news: News) -> Json:
    session = news.session
    place = {"agent": session.agent, "session": session.client_session_id}
    body = revealed(session.title)
    question = None
    if news.question:
        place["question"] = str(news.question.id)
        question = read(news.question)
        summary = _summary(question) if isinstance(question, Permission) else ""
        body = summary or revealed(news.question.title)
    return {
        "title": news.title[:TITLE_CHARACTERS],
        "body": body if len(body) <= BODY_CHARACTERS else body[: BODY_CHARACTERS - 1] + "…",
        "tag": f"{session.id}-{place.get('question', '')}",
        "place": place if len(place["session"]) <= ID_CHARACTERS else {},
        "buttons": list(results(question)),
    }


def for_test(host: str) -> Json:
    return {"title": "Notifications work", "body": f"This came from {host}.", "place": {}}
