"""The demonstration agent: real ACP v1 on stdio with no model behind it, so no account is needed.

It behaves like the real agents where that matters to a relay: a session reaches the disk with
its first prompt, and comes back from a load in the default mode.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from actp import __version__
from actp.config.home import home

Json = dict[str, Any]

WORD_PAUSE_SECONDS = 0.015  # makes the greeting visibly stream
FILES_SHOWN = 12
TITLE_LENGTH = 60
CRASH_EXIT_CODE = 3
NOTICE_START = "\n\n[actp] "  # of what the server adds to a prompt, as after `actp undo`

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
NOT_FOUND = -32002

PERMISSION_OPTIONS = [
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
]
SUGGESTIONS = """\
I have no model behind me, but you can try these prompts:

- `stream 100 200` counts to 100, a number every 200 ms. Drop the network meanwhile.
- `permission` asks a question and waits for your answer.
- `edit` shows a diff and asks to apply it. No file is changed.
- `note TEXT` asks to add TEXT to notes.txt, and does.
- `plan` asks you to approve a plan, then ticks off its steps.
- `form` asks you to fill in a form.
- `recall` lists this session's earlier prompts.
- `crash` ends my process. The next prompt brings the session back.
- `echo TEXT` says TEXT.
"""
STEP_PAUSE_SECONDS = 0.4
OLD_CODE = 'def greet(name):\n    print("Hello " + name)\n'
NEW_CODE = 'def greet(name="world"):\n    print(f"Hello, {name}!")\n'
PLAN_STEPS = ("Measure the slow page", "Cache the query", "Measure again")
FORM_SCHEMA = {
    "type": "object",
    "required": ["name", "database"],
    "properties": {
        "name": {"type": "string", "title": "Project name", "minLength": 2},
        "database": {
            "type": "string",
            "title": "Database",
            "oneOf": [
                {"const": "sqlite", "title": "SQLite", "description": "One file, no server"},
                {"const": "postgres", "title": "Postgres", "description": "For many writers"},
            ],
        },
        "email": {"type": "string", "title": "Contact", "format": "email"},
    },
}


class RequestFailed(Exception):
    """Becomes the request's JSON-RPC error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Cancelled(Exception):
    """Unwinds a turn after `session/cancel`."""


class StdioPeer:
    """JSON-RPC output, from any thread, and the replies to our own requests."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_id = 0
        self._waiting: dict[int, SimpleQueue[Json]] = {}

    def write(self, data: bytes) -> None:
        with self._lock:
            try:
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                os._exit(0)

    def send(self, **message: Any) -> None:
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def start_request(self, method: str, params: Json) -> tuple[int, SimpleQueue[Json]]:
        """Send a request, and return its id and the queue that its reply will arrive on."""
        reply: SimpleQueue[Json] = SimpleQueue()
        with self._lock:
            request_id = self._next_id
            self._next_id += 1
            self._waiting[request_id] = reply
        self.send(id=request_id, method=method, params=params)
        return request_id, reply

    def receive_reply(self, reply: Json) -> None:
        if waiting := self._waiting.pop(reply.get("id", -1), None):
            waiting.put(reply)


class Session:
    """One conversation. Its file holds a line with the folder and title, then one an update."""

    def __init__(self, connection: StdioPeer, session_id: str, cwd: str) -> None:
        self.connection = connection
        self.id = session_id
        self.cwd = cwd
        self.path = os.path.join(sessions_folder(), f"{session_id}.ndjson")
        self.mode = "default"
        self.busy = False
        self.cancelled = threading.Event()
        self._question: SimpleQueue[Json] | None = None

    def history(self) -> Iterator[Json]:
        if os.path.exists(self.path):
            with open(self.path, "rb") as file:
                file.readline()
                # A kill can leave half a line at the end.
                yield from (json.loads(line) for line in file if line.endswith(b"\n"))

    def record(self, entry: Json) -> None:
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def record_prompt(self, text: str) -> None:
        if not os.path.exists(self.path):
            os.makedirs(sessions_folder(), mode=0o700, exist_ok=True)
            self.record({"cwd": self.cwd, "title": " ".join(text[:TITLE_LENGTH].split())})
        self.record(text_update("user_message_chunk", text))

    def notify(self, update: Json) -> None:
        params = {"sessionId": self.id, "update": update}
        self.connection.send(method="session/update", params=params)

    def update(self, update: Json) -> None:
        self.record(update)
        self.notify(update)

    def say(self, text: str) -> None:
        self.update(text_update("agent_message_chunk", text))

    def pause(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    def ask(self, method: str, **params: Any) -> Json:
        """Send the client a request and return its whole reply. Raises Cancelled."""
        _, self._question = self.connection.start_request(method, {"sessionId": self.id, **params})
        self.pause(0)
        reply = self._question.get()
        self.pause(0)
        return reply

    def ask_permission(self, **details: Any) -> str:
        """Show a tool call and ask to run it. Returns the chosen option. Raises Cancelled."""
        call_id = {"toolCallId": f"call-{os.urandom(4).hex()}"}
        call = call_id | details
        self.update({"sessionUpdate": "tool_call", **call, "status": "pending"})
        reply = self.ask("session/request_permission", toolCall=call, options=PERMISSION_OPTIONS)
        choice: str = reply.get("result", {}).get("outcome", {}).get("optionId", "cancelled")
        status = "completed" if choice == "allow" else "failed"
        self.update({"sessionUpdate": "tool_call_update", **call_id, "status": status})
        return choice

    def cancel(self) -> None:
        self.cancelled.set()
        if self._question:
            self._question.put({})


class DemoAgent:
    """The method `a/b` is handled by `on_a_b`, and a prompt that starts with `x` by `do_x`."""

    MODES: tuple[tuple[str, str], ...] = (("default", "Ask first"), ("plan", "Plan only"))

    def __init__(self) -> None:
        self.connection = StdioPeer()
        self.sessions: dict[str, Session] = {}

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            self.receive(line)

    def receive(self, line: bytes) -> None:
        try:
            message = dict(json.loads(line))
        except (TypeError, ValueError):
            print("demo agent: skipped a line that is not JSON-RPC", file=sys.stderr)
            return
        if "method" in message:
            self.answer(message, lambda: self.handle(message["method"], message.get("params", {})))
        else:
            self.connection.receive_reply(message)

    def answer(self, request: Json, work: Callable[[], Any]) -> None:
        """Reply with what `work` returns. If that is a function, a thread runs it and replies."""
        try:
            reply = {"result": work()}
        except RequestFailed as error:
            reply = {"error": {"code": error.code, "message": str(error)}}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reply = {"error": {"code": INVALID_PARAMS, "message": f"invalid params: {error}"}}
        except OSError as error:
            reply = {"error": {"code": INTERNAL_ERROR, "message": str(error)}}
        if callable(rest := reply.get("result")):
            threading.Thread(target=self.answer, args=(request, rest), daemon=True).start()
        elif "id" in request:
            self.connection.send(id=request["id"], **reply)

    def handle(self, method: str, params: Json) -> Any:
        handler = getattr(self, "on_" + method.replace("/", "_"), None)
        if handler is None:
            raise RequestFailed(METHOD_NOT_FOUND, f"method not found: {method}")
        return handler(params)

    # Methods

    def on_initialize(self, params: Json) -> Json:
        return {
            "protocolVersion": 1,
            "agentInfo": {"name": "actp-demo", "title": "Demo agent", "version": __version__},
            "agentCapabilities": {
                "loadSession": True,
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "sessionCapabilities": {"resume": {}, "list": {}, "close": {}, "delete": {}},
            },
            "authMethods": [],
        }

    def on_session_new(self, params: Json) -> Json:
        session = self.open(os.urandom(16).hex(), params)
        return {"sessionId": session.id, **self.describe(session)}

    def on_session_resume(self, params: Json) -> Json:
        return self.describe(self.reopen(params))

    def on_session_load(self, params: Json) -> Json:
        session = self.reopen(params)
        for update in session.history():
            session.notify(update)
        return self.describe(session)

    def on_session_list(self, params: Json) -> Json:
        found = [s for s in stored_sessions() if params.get("cwd") in (None, s["cwd"])]
        return {"sessions": sorted(found, key=lambda s: s["updatedAt"], reverse=True)}

    def on_session_close(self, params: Json) -> Json:
        self.live(params).cancel()
        del self.sessions[params["sessionId"]]
        return {}

    def on_session_delete(self, params: Json) -> Json:
        if params["sessionId"] in self.sessions:
            self.on_session_close(params)
        if is_stored(params["sessionId"]):
            os.remove(Session(self.connection, params["sessionId"], "").path)
        return {}

    def on_session_set_mode(self, params: Json) -> Json:
        if params["modeId"] not in dict(self.MODES):
            raise RequestFailed(INVALID_PARAMS, f"no mode named {params['modeId']}")
        self.live(params).mode = params["modeId"]
        return {}

    def on_session_cancel(self, params: Json) -> None:
        self.live(params).cancel()

    def on_session_prompt(self, params: Json) -> Any:
        session = self.live(params)
        text = "\n".join(block["text"] for block in params["prompt"] if block["type"] == "text")
        if session.busy:
            raise RequestFailed(INTERNAL_ERROR, "a turn is already running in this session")
        session.record_prompt(text)
        session.busy = True
        session.cancelled.clear()
        return lambda: self.run_turn(session, text)

    # Sessions and turns

    def open(self, session_id: str, params: Json) -> Session:
        session = self.sessions[session_id] = Session(self.connection, session_id, params["cwd"])
        return session

    def reopen(self, params: Json) -> Session:
        if params["sessionId"] not in self.sessions and is_stored(params["sessionId"]):
            return self.open(params["sessionId"], params)
        return self.live(params)

    def live(self, params: Json) -> Session:
        if params["sessionId"] not in self.sessions:
            raise RequestFailed(NOT_FOUND, f"session not found: {params['sessionId']}")
        return self.sessions[params["sessionId"]]

    def describe(self, session: Session) -> Json:
        modes = [{"id": mode, "name": name} for mode, name in self.MODES]
        return {"modes": {"currentModeId": session.mode, "availableModes": modes}}

    def run_turn(self, session: Session, text: str) -> Json:
        try:
            self.obey(session, text)
        except Cancelled:
            return {"stopReason": "cancelled"}
        finally:
            session.busy = False
        return {"stopReason": "end_turn"}

    def obey(self, session: Session, text: str) -> None:
        prompt = text.partition(NOTICE_START)[0]
        word, _, argument = prompt.strip().partition(" ")
        if command := getattr(self, "do_" + word.replace("-", "_"), None):
            command(session, argument)
        else:
            self.greet(session)

    # Prompts

    def greet(self, session: Session) -> None:
        names = sorted(name for name in os.listdir(session.cwd) if not name.startswith("."))
        listing = ", ".join(f"`{name}`" for name in names[:FILES_SHOWN]) or "no files"
        if len(names) > FILES_SHOWN:
            listing += f" and {len(names) - FILES_SHOWN} more"
        greeting = f"Hello from actp's demo agent. I am in `{session.cwd}`, which holds {listing}."
        for word in re.findall(r"\S+\s*", f"{greeting}\n\n{SUGGESTIONS}"):
            session.say(word)
            session.pause(WORD_PAUSE_SECONDS)

    def do_echo(self, session: Session, text: str) -> None:
        session.say(text)

    def do_stream(self, session: Session, argument: str) -> None:
        if not (numbers := re.fullmatch(r"(\d+)(?: +(\d+))?", argument)):
            raise RequestFailed(INVALID_PARAMS, "say `stream COUNT` or `stream COUNT MILLISECONDS`")
        count, milliseconds = map(int, numbers.groups("0"))
        for number in range(count):
            session.pause(milliseconds / 1000 if number else 0)
            session.say(f"{number} ")

    def do_permission(self, session: Session, title: str) -> None:
        choice = session.ask_permission(title=title or "Pretend to edit a file", kind="edit")
        session.say(f"permission: {choice}")

    def do_edit(self, session: Session, _: str) -> None:
        path = os.path.join(session.cwd, "greet.py")
        diff = {"type": "diff", "path": path, "oldText": OLD_CODE, "newText": NEW_CODE}
        choice = session.ask_permission(
            title="Edit greet.py", kind="edit", content=[diff], locations=[{"path": path}]
        )
        verb = "would now have written" if choice == "allow" else "would not write"
        session.say(f"A real agent {verb} that. I changed nothing.")

    def do_note(self, session: Session, text: str) -> None:
        path = os.path.join(session.cwd, "notes.txt")
        details = {"title": "Add a line to notes.txt", "locations": [{"path": path}]}
        if session.ask_permission(kind="edit", **details) != "allow":
            session.say("I left notes.txt alone.")
            return
        with open(path, "a", encoding="utf-8") as notes:
            notes.write(f"{text}\n")
        session.say("I added that to notes.txt.")

    def do_plan(self, session: Session, _: str) -> None:
        tasks = "".join(f"- [ ] {step}\n" for step in PLAN_STEPS)
        plan = f"## Make the page **faster**\n\n{tasks}"
        choice = session.ask_permission(
            title="Approve this plan?", kind="switch_mode", rawInput={"plan": plan}
        )
        if choice != "allow":
            session.say("The plan was not approved.")
            return
        for done in range(len(PLAN_STEPS) + 1):
            states = ["completed"] * done + ["in_progress"] + ["pending"] * len(PLAN_STEPS)
            entries = [
                {"content": step, "status": state, "priority": "medium"}
                for step, state in zip(PLAN_STEPS, states, strict=False)
            ]
            session.pause(STEP_PAUSE_SECONDS if done else 0)
            session.update({"sessionUpdate": "plan", "entries": entries})
        session.say("That is how a plan looks. I did none of it.")

    def do_form(self, session: Session, _: str) -> None:
        form = {"mode": "form", "message": "Set up the project", "requestedSchema": FORM_SCHEMA}
        result = session.ask("elicitation/create", **form).get("result", {})
        if result.get("action") == "accept":
            session.say(f"You answered `{json.dumps(result.get('content'))}`.")
        else:
            session.say("The form was not filled in.")

    def do_recall(self, session: Session, _: str) -> None:
        prompts = [u for u in session.history() if u["sessionUpdate"] == "user_message_chunk"]
        session.say("recall: " + json.dumps([u["content"]["text"] for u in prompts[:-1]]))

    def do_crash(self, session: Session, _: str) -> None:
        session.say("Crashing now.")
        print("demo agent: crashed on request", file=sys.stderr, flush=True)
        os._exit(CRASH_EXIT_CODE)


def text_update(kind: str, text: str) -> Json:
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}


def sessions_folder() -> str:
    return os.path.join(home(), "demo-sessions")


def stored_ids() -> list[str]:
    names = os.listdir(sessions_folder()) if os.path.isdir(sessions_folder()) else []
    return [name.removesuffix(".ndjson") for name in names if name.endswith(".ndjson")]


def is_stored(session_id: str) -> bool:
    # Compared with the listing, so that an id is never taken for a path.
    return session_id in stored_ids()


def stored_sessions() -> Iterator[Json]:
    for session_id in stored_ids():
        with open(os.path.join(sessions_folder(), f"{session_id}.ndjson"), "rb") as file:
            changed = time.gmtime(os.fstat(file.fileno()).st_mtime)
            heading = json.loads(file.readline())
        updated = time.strftime("%Y-%m-%dT%H:%M:%SZ", changed)
        yield {"sessionId": session_id, **heading, "updatedAt": updated}


if __name__ == "__main__":
    DemoAgent().serve()
    os._exit(0)  # a turn's thread may hold stdout's lock, which an orderly exit would wait for
