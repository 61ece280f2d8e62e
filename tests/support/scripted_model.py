"""A scripted model API on 127.0.0.1, for testing with real coding agents.

Serves the Anthropic Messages, OpenAI Responses, OpenAI Chat and Gemini APIs.
Any key is accepted, and noted in `keys`. The reply is picked by a command in
the user's latest prompt, which runs from its keyword to the end of that line:

    do:echo TEXT          reply TEXT
    do:stream N [MS]      reply "0 1 2 ... " as N chunks, MS milliseconds apart
    do:big N              reply N bytes in one chunk
    do:write PATH TEXT    call the agent's file-writing tool, then reply its result
    do:shell COMMAND      call the agent's shell tool, then reply its result
    do:run COMMAND        the same, but without asking Codex for more rights
    do:tool NAME JSON     call that tool with those arguments, then reply its result
    do:recall             reply the earlier commands (shows that history survived)
    do:images             reply the decoded size of each image in the conversation
    do:fail STATUS        answer with that HTTP error

Anything else, such as an agent's own request for a title, gets "ok".
Run it as a program (it prints its URL), or `with ScriptedModel() as model:`.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

COMMAND = re.compile(r"\bdo:(echo|stream|big|write|shell|run|tool|recall|images|fail)\b[ \t]*(.*)")
# Under /github, the server stands in for the lookups that Copilot makes before a prompt.
COPILOT_MODEL = {
    "id": "gpt-4.1",
    "name": "Scripted",
    "model_picker_enabled": True,
    "is_chat_default": True,
    "is_chat_fallback": True,
    "supported_endpoints": ["/chat/completions"],
    "policy": {"state": "enabled"},
    "capabilities": {
        "type": "chat",
        "family": "gpt-4.1",
        "supports": {"tool_calls": True, "streaming": True},
        "limits": {"max_prompt_tokens": 128_000, "max_context_window_tokens": 128_000},
    },
}
COPILOT_SESSION = {
    "available_models": ["gpt-4.1"],
    "selected_model": "gpt-4.1",
    "session_token": "made-up",
    "expires_at": 4_000_000_000,
}
KEY_HEADERS = ("Authorization", "x-api-key", "x-goog-api-key")


@dataclass
class Conversation:
    """What the script needs from a request, whichever API it came by."""

    tools: dict[str, Json] = field(default_factory=dict)  # name -> parameter schemas
    commands: list[tuple[str, str]] = field(default_factory=list)
    image_sizes: list[int] = field(default_factory=list)
    tool_result: str | None = None  # set once the latest command's tool has run

    def add_text(self, text: str) -> None:
        for keyword, argument in COMMAND.findall(text):
            self.commands.append((keyword, argument.strip()))
            self.tool_result = None

    def add_image(self, base64: str) -> None:
        self.image_sizes.append(len(base64.rstrip("=")) * 3 // 4)

    def add_tool_result(self, result: object) -> None:
        self.tool_result = result if isinstance(result, str) else json.dumps(result)


@dataclass
class Text:
    chunks: list[str]
    delay: float = 0.0

    def paced(self) -> Iterator[str]:
        for index, chunk in enumerate(self.chunks):
            if index:
                time.sleep(self.delay)
            yield chunk


@dataclass
class ToolCall:
    name: str
    arguments: Json


@dataclass
class Failure:
    status: int


# The script


def decide(conversation: Conversation) -> Text | ToolCall | Failure:
    # Titles and summaries quote the prompt too, but they come without tools.
    if not conversation.commands or not conversation.tools:
        return Text(["ok"])
    if conversation.tool_result is not None:
        return Text([f"tool result: {conversation.tool_result[:500]}"])
    *earlier, (keyword, argument) = conversation.commands
    match keyword:
        case "stream":
            count, _, milliseconds = argument.partition(" ")
            return Text([f"{i} " for i in range(int(count))], int(milliseconds or 0) / 1000)
        case "big":
            return Text(["x" * int(argument)])
        case "write":
            path, _, content = argument.partition(" ")
            return write_call(conversation.tools, path, content + "\n")
        case "shell":
            return shell_call(conversation.tools, argument)
        case "run":
            return shell_call(conversation.tools, argument, escalate=False)
        case "tool":
            name, _, arguments = argument.partition(" ")
            return ToolCall(name, json.loads(arguments))
        case "recall":
            return Text(["recall: " + json.dumps([" ".join(c).strip() for c in earlier])])
        case "images":
            return Text([f"images: {conversation.image_sizes}"])
        case "fail":
            return Failure(int(argument))
        case _:
            return Text([argument])


def shell_call(tools: dict[str, Json], command: str, escalate: bool = True) -> ToolCall:
    for name in ("Bash", "bash", "exec_command", "shell_command", "run_shell_command", "shell"):
        if name in tools:
            offered: Json = dict.fromkeys(("command", "cmd"), command)
            offered["description"] = "Scripted command"
            if escalate:  # makes Codex ask the user
                offered["sandbox_permissions"] = "require_escalated"
                offered["justification"] = "Scripted command"
            offered["yield_time_ms"] = 30_000  # or Codex stops waiting for the command after 10 s
            return ToolCall(name, {k: v for k, v in offered.items() if k in tools[name]})
    raise ValueError(f"no shell tool among {sorted(tools)}")


def write_call(tools: dict[str, Json], path: str, content: str) -> ToolCall:
    for name in ("Write", "write", "write_file", "create"):
        if name in tools:
            offered = dict.fromkeys(("file_path", "filePath", "path"), path)
            offered |= dict.fromkeys(("content", "file_text"), content)
            return ToolCall(name, {k: v for k, v in offered.items() if k in tools[name]})
    return shell_call(tools, f"printf %s {shlex.quote(content)} > {shlex.quote(path)}")


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# Anthropic Messages


def read_messages(body: Json) -> Conversation:
    tools = body.get("tools") or []
    result = Conversation(
        {t["name"]: t.get("input_schema", {}).get("properties", {}) for t in tools}
    )
    for message in body["messages"]:
        for block in blocks(message["content"]) if message["role"] == "user" else []:
            if block["type"] == "text":
                result.add_text(block["text"])
            elif block["type"] == "image":
                result.add_image(block["source"].get("data", ""))
            elif block["type"] == "tool_result":
                result.add_tool_result(block.get("content", ""))
    return result


def whole_message(body: Json, reply: Text | ToolCall) -> Json:
    block: Json
    if isinstance(reply, Text):
        block = {"type": "text", "text": "".join(reply.chunks)}
    else:
        block = {
            "type": "tool_use",
            "id": new_id("toolu"),
            "name": reply.name,
            "input": reply.arguments,
        }
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [block],
        "stop_reason": "end_turn" if isinstance(reply, Text) else "tool_use",
        "stop_sequence": None,
        "usage": {"input_tokens": 10, "output_tokens": 10},
    }


def stream_messages(body: Json, reply: Text | ToolCall) -> Iterator[Json]:
    message = whole_message(body, reply)
    empty: Json
    deltas: Iterable[Json]
    if isinstance(reply, Text):
        empty = {"text": ""}
        deltas = ({"type": "text_delta", "text": chunk} for chunk in reply.paced())
    else:
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}]
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    yield {
        "type": "content_block_start",
        "index": 0,
        "content_block": message["content"][0] | empty,
    }
    for delta in deltas:
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
    yield {"type": "message_stop"}


# OpenAI Responses (streaming only)


def read_responses(body: Json) -> Conversation:
    tools = [t for t in body.get("tools") or [] if "name" in t]
    result = Conversation(
        {t["name"]: (t.get("parameters") or {}).get("properties", {}) for t in tools}
    )
    for item in body["input"]:
        if item.get("type") == "function_call_output":
            result.add_tool_result(item["output"])
        for block in blocks(item["content"]) if item.get("role") == "user" else []:
            if "text" in block:
                result.add_text(block["text"])
            elif block["type"] == "input_image":
                result.add_image(block["image_url"].partition(",")[2])
    return result


def stream_responses(body: Json, reply: Text | ToolCall) -> Iterator[Json]:
    response = {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": body["model"],
    }
    yield {
        "type": "response.created",
        "response": response | {"status": "in_progress", "output": []},
    }
    item: Json = {"id": new_id("item"), "status": "in_progress"}
    at = {"item_id": item["id"], "output_index": 0}
    if isinstance(reply, Text):
        part: Json = {"type": "output_text", "text": "", "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        yield {"type": "response.content_part.added", **at, "content_index": 0, "part": part}
        for chunk in reply.paced():
            yield {"type": "response.output_text.delta", **at, "content_index": 0, "delta": chunk}
        item = item | {"status": "completed", "content": [part | {"text": "".join(reply.chunks)}]}
    else:
        arguments = json.dumps(reply.arguments)
        item |= {
            "type": "function_call",
            "call_id": new_id("call"),
            "name": reply.name,
            "arguments": "",
        }
        if reply.name.startswith("mcp__"):  # Codex has a namespace for each MCP server
            item["namespace"], _, item["name"] = reply.name.rpartition("__")
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        yield {"type": "response.function_call_arguments.delta", **at, "delta": arguments}
        item = item | {"status": "completed", "arguments": arguments}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    usage = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
    yield {
        "type": "response.completed",
        "response": response | {"status": "completed", "output": [item], "usage": usage},
    }


# OpenAI Chat Completions


def read_chat(body: Json) -> Conversation:
    tools = [tool["function"] for tool in body.get("tools") or []]
    result = Conversation(
        {t["name"]: (t.get("parameters") or {}).get("properties", {}) for t in tools}
    )
    for message in body["messages"]:
        if message["role"] == "tool":
            result.add_tool_result(message["content"])
        elif message["role"] == "user":
            for block in blocks(message["content"]):
                result.add_text(block.get("text", ""))
    return result


def chat_choice(body: Json, **choice: object) -> Json:
    return {"id": "chat_scripted", "model": body["model"], "choices": [{"index": 0, **choice}]}


def whole_chat(body: Json, reply: Text | ToolCall) -> Json:
    if isinstance(reply, Text):
        message: Json = {"role": "assistant", "content": "".join(reply.chunks)}
        return chat_choice(body, message=message, finish_reason="stop")
    function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
    call = {"index": 0, "id": new_id("call"), "type": "function", "function": function}
    message = {"role": "assistant", "tool_calls": [call]}
    return chat_choice(body, message=message, finish_reason="tool_calls")


def stream_chat(body: Json, reply: Text | ToolCall) -> Iterator[Json]:
    [whole] = whole_chat(body, reply)["choices"]
    if isinstance(reply, Text):
        for chunk in reply.paced():
            yield chat_choice(body, delta={"role": "assistant", "content": chunk})
    else:
        yield chat_choice(body, delta=whole["message"])
    yield chat_choice(body, delta={}, finish_reason=whole["finish_reason"])


# Gemini


def read_gemini(body: Json) -> Conversation:
    tools = [f for t in body.get("tools") or [] for f in t.get("functionDeclarations", [])]
    result = Conversation(
        {f["name"]: f.get("parametersJsonSchema", {}).get("properties", {}) for f in tools}
    )
    for content in body["contents"]:
        for part in content["parts"] if content.get("role") == "user" else []:
            if "text" in part:
                result.add_text(part["text"])
            elif "inlineData" in part:
                result.add_image(part["inlineData"]["data"])
            elif "functionResponse" in part:
                result.add_tool_result(part["functionResponse"]["response"])
    return result


def whole_gemini(body: Json, reply: Text | ToolCall) -> Json:
    part: Json
    if isinstance(reply, Text):
        part = {"text": "".join(reply.chunks)}
    else:
        part = {"functionCall": {"name": reply.name, "args": reply.arguments}}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": 10,
            "candidatesTokenCount": 10,
            "totalTokenCount": 20,
        },
    }


def stream_gemini(body: Json, reply: Text | ToolCall) -> Iterator[Json]:
    if isinstance(reply, Text):
        for chunk in reply.paced():
            yield {"candidates": [{"content": {"role": "model", "parts": [{"text": chunk}]}}]}
        reply = Text([""])
    yield whole_gemini(body, reply)


# HTTP


class Handler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        path = urlsplit(self.path).path
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.record("POST", self.path, body)
            self.note_keys()
            if path.endswith("/messages"):
                self.answer(
                    body, read_messages, stream_messages if body.get("stream") else whole_message
                )
            elif path.endswith("/responses"):
                self.answer(body, read_responses, stream_responses)
            elif path.endswith("/chat/completions"):
                self.answer(body, read_chat, stream_chat if body.get("stream") else whole_chat)
            elif path == "/github/models/session":
                self.send_json(200, COPILOT_SESSION)
            elif path.endswith(":streamGenerateContent"):
                self.answer(body, read_gemini, stream_gemini)
            elif path.endswith(":generateContent"):
                self.answer(body, read_gemini, whole_gemini)
            elif path.endswith(("/count_tokens", ":countTokens")):
                self.send_json(200, {"input_tokens": 10, "totalTokens": 10})
            else:
                self.send_failure(404, "not scripted")
        except (KeyError, TypeError, ValueError) as error:
            self.send_failure(400, f"scripted model: {error!r}")
        except ConnectionError:
            pass  # the agent cancelled the turn

    def do_GET(self) -> None:
        self.server.record(self.command, self.path, None)
        self.note_keys()
        if "Upgrade" in self.headers:
            # Codex tries a WebSocket first, and only this answer makes it give up at once.
            self.protocol_version = "HTTP/1.1"
            self.send_failure(426, "not scripted")
        elif self.path == "/github/copilot_internal/user":
            endpoints = {"api": f"{self.server.url}/github"}
            self.send_json(200, {"login": "made-up", "chat_enabled": True, "endpoints": endpoints})
        elif self.path == "/github/models":
            self.send_json(200, {"data": [COPILOT_MODEL]})
        else:
            self.send_failure(404, "not scripted")

    do_HEAD = do_GET

    def note_keys(self) -> None:
        for header in KEY_HEADERS:
            if key := self.headers.get(header):
                self.server.keys.add(key.split()[-1])

    def answer(
        self,
        body: Json,
        read: Callable[[Json], Conversation],
        write: Callable[[Json, Text | ToolCall], Json | Iterator[Json]],
    ) -> None:
        reply = decide(read(body))
        if isinstance(reply, Failure):
            self.send_failure(reply.status, "scripted failure")
        elif isinstance(output := write(body, reply), dict):
            self.send_json(200, output)
        else:
            self.send_events(output)

    def send_events(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def send_failure(self, status: int, message: str) -> None:
        kind = "api_error" if status >= 500 else "invalid_request_error"
        self.send_json(status, {"type": "error", "error": {"type": kind, "message": message}})

    def send_json(self, status: int, value: Json) -> None:
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        pass


class ScriptedModel(ThreadingHTTPServer):
    """The server. With `log`, every request is appended to that file as a JSON line."""

    def __init__(self, port: int = 0, log: Path | None = None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keys: set[str] = set()  # every key that a request has carried
        self._log = log
        self._log_lock = threading.Lock()

    def record(self, method: str, path: str, body: Json | None) -> None:
        if self._log is not None:
            with self._log_lock, self._log.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"method": method, "path": path, "body": body}) + "\n")

    def __enter__(self) -> ScriptedModel:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--log", type=Path, help="append each request to this file")
    options = parser.parse_args()
    server = ScriptedModel(options.port, options.log)
    print(server.url, flush=True)
    try:
        server.serve_forever()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
