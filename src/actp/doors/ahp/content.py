"""Converts content between ACP and AHP: messages, notes, tool results and permission options."""

from actp.acp.parts import Attachment, Notice, Plan, Subagent, ToolCall, text_block
from actp.acp.questions import Permission
from actp.acp.shapes import mapping, string
from actp.doors.ahp.protocol import field, invalid
from actp.wire.jsontext import Json, encode

_ATTACHED = "attachment:"  # ACP wants a URI for each resource; this one carries the label


def prompt(message: Json) -> list[Json]:
    """A client's message as ACP content blocks. Raises RpcError."""
    text = field(message, "text", str)
    attached = [_block(each) for each in field(message, "attachments", list[Json], [])]
    if not text and not attached:
        raise invalid("the message is empty")
    return [text_block(text), *attached] if text else attached


def _block(attachment: Json) -> Json:
    kind = attachment.get("type")
    label = field(attachment, "label", str, "")
    if kind == "resource":
        return {"type": "resource_link", "uri": field(attachment, "uri", str), "name": label}
    if kind == "simple":
        text = field(attachment, "modelRepresentation", str, label)
        return {"type": "resource", "resource": {"uri": _ATTACHED + label, "text": text}}
    if kind != "embeddedResource":
        raise invalid(f"an ACP agent cannot take an attachment of type {kind}; remove it")
    data = field(attachment, "data", str)
    mime = field(attachment, "contentType", str)
    if (medium := mime.partition("/")[0]) in ("image", "audio"):
        return {"type": medium, "data": data, "mimeType": mime}
    resource = {"uri": _ATTACHED + label, "blob": data, "mimeType": mime}
    return {"type": "resource", "resource": resource}


def message(blocks: list[Json]) -> Json:
    text = "".join(string(block.get("text")) for block in blocks)
    attached = [_attachment(block) for block in blocks if block.get("type") != "text"]
    attachments = {"attachments": attached} if attached else {}
    return {"text": text, "origin": {"kind": "user"}, **attachments}


def _attachment(block: Json) -> Json:
    body = mapping(block.get("resource")) or block
    uri = string(body.get("uri"))
    label = string(body.get("name")) or uri.removeprefix(_ATTACHED) or string(block.get("type"))
    if data := string(body.get("data") or body.get("blob")):
        mime = string(body.get("mimeType")) or "application/octet-stream"
        return {"type": "embeddedResource", "label": label, "data": data, "contentType": mime}
    if block.get("type") == "resource_link":
        return {"type": "resource", "label": label, "uri": uri}
    return {"type": "simple", "label": label, "modelRepresentation": string(body.get("text"))}


def note(part: Attachment | Notice | Plan | Subagent) -> str:
    """Plain words for a part that AHP has no shape for."""
    match part:
        case Notice():
            return f"{part.title}\n{part.description}".strip()
        case Subagent():
            return f"Subagent: {part.title or part.session_id}"
        case Plan():
            steps = (f"{e.checkbox} {e.content}" for e in part.entries)
            return "\n".join(steps) or part.markdown
    return f"Attachment: {_attachment(part.block)['label']}"


def tool_input(tool: ToolCall) -> Json:
    """Some agents describe a call only in its content, and a person must see what they approve."""
    if tool.raw_input:
        try:
            return {"toolInput": encode(tool.raw_input).decode()}
        except RecursionError:
            return {"toolInput": "This input is nested too deeply to be shown."}
    words = "\n".join(block["text"] for block in tool_content(tool))
    return {"toolInput": words} if words else {}


def tool_content(tool: ToolCall) -> list[Json]:
    texts = [*("\n".join([diff.path, *diff.lines]) for diff in tool.diffs), tool.text]
    return [{"type": "text", "text": text} for text in texts if text]


def tool_result(tool: ToolCall) -> Json:
    success = tool.status == "completed"
    result: Json = {"success": success, "pastTenseMessage": tool.heading}
    if content := tool_content(tool):
        result["content"] = content
    if not success:
        result["error"] = {"message": tool.text or f"the call {tool.status}"}
    return result


def options(permission: Permission) -> list[Json]:
    """Clients offer the first of each kind as the default, so the one-time options come first."""
    return [
        {"id": option.id, "label": option.name, "kind": "approve" if option.allows else "deny"}
        for option in sorted(permission.options, key=lambda option: not option.once)
    ]
