"""An editor under a test's control: it starts a command and speaks ACP on its stdio."""

import itertools
import json
import os
import subprocess
import threading
import time
from contextlib import suppress

from .waiting import PATIENCE_SECONDS

LINES_SHOWN_ON_FAILURE = 8


def counted(count):
    """The text of `stream COUNT`."""
    return "".join(f"{number} " for number in range(count))


def updates_in(messages, session=None, kind=None):
    return [
        m["params"]["update"]
        for m in messages
        if m.get("method") == "session/update"
        and session in (None, m["params"].get("sessionId"))
        and kind in (None, m["params"]["update"].get("sessionUpdate"))
    ]


def text_in(messages, session=None, kind="agent_message_chunk"):
    return "".join(u["content"].get("text", "") for u in updates_in(messages, session, kind))


class Call:
    """A request that has been sent. Each method but `done` waits for the reply."""

    def __init__(self, client, request):
        self.client = client
        self.id = request["id"]
        self._request = request
        self._start = len(client.messages)

    def _is_reply(self, message):
        # repr keeps 1, 1.0, True and "1" apart.
        return "method" not in message and repr(message.get("id")) == repr(self.id)

    def _end(self, timeout):
        what = f"the reply to {self._request['method']}"
        return self.client.wait_for_index(self._is_reply, what, self._start, timeout)

    def done(self):
        return any(map(self._is_reply, self.client.messages[self._start :]))

    def reply(self, timeout=PATIENCE_SECONDS):
        return self.client.messages[self._end(timeout)]

    def result(self, timeout=PATIENCE_SECONDS):
        reply = self.reply(timeout)
        assert "result" in reply, f"{self._request['method']} failed: {reply}"
        return reply["result"]

    def error(self, timeout=PATIENCE_SECONDS):
        reply = self.reply(timeout)
        assert "error" in reply, f"{self._request['method']} did not fail: {reply}"
        return reply["error"]

    def messages(self, timeout=PATIENCE_SECONDS):
        """What arrived between the request and its reply."""
        return self.client.messages[self._start : self._end(timeout)]

    def text(self, timeout=PATIENCE_SECONDS):
        """What the agent said in that time, in the request's session. The request must succeed."""
        self.result(timeout)
        return text_in(self.messages(), self._request["params"].get("sessionId"))


class Client:
    """`messages` holds all that arrived, and `lines` the same as bytes. It answers nothing.

    With `terminal`, stdin and stderr are a terminal: `write` types, and `stderr` is the screen.
    """

    def __init__(self, argv, env, cwd, terminal=False):
        self.cwd = str(cwd)
        self.lines = []
        self.messages = []
        self.stderr = ""
        self.initialized = None  # the result of `initialize`
        self._ids = itertools.count(1)
        self._questions_from = {}
        self._changed = threading.Condition()
        self._ended = False
        self._reading = threading.Event()
        self._reading.set()
        self.process = spawn(argv, env, terminal)
        self._readers = [
            threading.Thread(target=read, daemon=True)
            for read in (self._read_stdout, self._read_stderr)
        ]
        for reader in self._readers:
            reader.start()

    # Sending

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def notify(self, method, /, **params):
        self.send(method=method, params=params)

    def start(self, method, /, id=..., **params):
        """Send a request, and return its Call."""
        request = {"id": next(self._ids) if id is ... else id, "method": method, "params": params}
        call = Call(self, request)
        self.send(**request)
        return call

    def request(self, method, /, **params):
        """Send a request, and return its result."""
        return self.start(method, **params).result()

    # ACP

    def initialize(self, capabilities=None, **params):
        defaults = {"protocolVersion": 1, "clientCapabilities": capabilities or {}}
        self.initialized = self.request("initialize", **defaults | params)
        return self.initialized

    def setup(self, method, **params):
        """Start `session/new`, `load`, `resume` or `fork`, with the required params filled in."""
        return self.start(method, **{"cwd": self.cwd, "mcpServers": [], **params})

    def new_session(self, **params):
        return self.setup("session/new", **params).result()["sessionId"]

    def load(self, session, **params):
        """Load a session, and return what the agent says in the replay."""
        return self.setup("session/load", sessionId=session, **params).text()

    def resume(self, session, **params):
        return self.setup("session/resume", sessionId=session, **params).result()

    def prompt(self, session, text, *blocks):
        """Start a turn, and return its Call."""
        prompt = [{"type": "text", "text": text}, *blocks]
        return self.start("session/prompt", sessionId=session, prompt=prompt)

    def ask(self, session, text, *blocks):
        """Run a turn, and return what the agent said."""
        return self.prompt(session, text, *blocks).text()

    def ask_json(self, session, text, *blocks):
        return json.loads(self.ask(session, text, *blocks))

    def cancel(self, session):
        self.notify("session/cancel", sessionId=session)

    def question(self, method="session/request_permission"):
        """Wait for the next request with that method which this has not returned before."""
        start = self._questions_from.get(method, 0)
        index = self.wait_for_index(lambda m: m.get("method") == method, method, start)
        self._questions_from[method] = index + 1
        return self.messages[index]

    def answer(self, question, result):
        self.send(id=question["id"], result=result)

    def choose(self, question, kind="allow_once"):
        """Answer a permission with its first option of that kind."""
        option = next(o for o in question["params"]["options"] if o["kind"] == kind)
        self.answer(question, {"outcome": {"outcome": "selected", "optionId": option["optionId"]}})

    # What arrived

    def received(self, method):
        return [m for m in self.messages if m.get("method") == method]

    def updates(self, session=None, kind=None):
        return updates_in(self.messages, session, kind)

    def text(self, session=None, kind="agent_message_chunk"):
        return text_in(self.messages, session, kind)

    def wait_for(self, matches, what="a message", timeout=PATIENCE_SECONDS):
        """Return the first message, past or future, that `matches`."""
        return self.messages[self.wait_for_index(matches, what, 0, timeout)]

    def wait_for_update(self, kind, session=None):
        return self.wait_for(lambda m: updates_in([m], session, kind), kind)["params"]["update"]

    def wait_for_text(self, text, session=None, timeout=PATIENCE_SECONDS):
        """Wait until the agent has said `text`, in one chunk or across several."""
        tail = ""

        def completes(message):
            nonlocal tail
            tail = tail[-len(text) :] + text_in([message], session)
            return text in tail

        self.wait_for(completes, f"the text {text!r}", timeout)

    def wait_for_index(self, matches, what, start=0, timeout=PATIENCE_SECONDS):
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        for index in itertools.count(start):
            if index >= len(self.messages) and not self._wait_for_arrival(index, deadline):
                cause = "the output ended" if self._ended else f"{timeout} s passed"
                last = [line[:300] for line in self.lines[-LINES_SHOWN_ON_FAILURE:]]
                shown = b"\n".join(line.rstrip() for line in last).decode(errors="replace")
                raise AssertionError(f"{cause} before {what}\n{shown}\nstderr: {self.stderr}")
            if matches(self.messages[index]):
                return index
        return None

    def _wait_for_arrival(self, index, deadline):
        with self._changed:
            self._changed.wait_for(
                lambda: index < len(self.messages) or self._ended, deadline - time.monotonic()
            )
        return index < len(self.messages)

    # The process

    def stop_reading(self):
        """Leave the output unread, as a frozen editor does. One more line may still be taken."""
        self._reading.clear()

    def resume_reading(self):
        self._reading.set()

    def wait(self):
        """Wait for the command to end by itself, and return its exit code."""
        self.resume_reading()
        code = self.process.wait(PATIENCE_SECONDS)
        for reader in self._readers:
            reader.join(PATIENCE_SECONDS)
        return code

    def close(self):
        """Quit as an editor does, by closing stdin. Returns the exit code."""
        with suppress(OSError):
            self.process.stdin.close()
        return self.wait()

    def kill(self):
        self.process.kill()
        return self.close()

    def _read_stdout(self):
        with self.process.stdout as output:
            for line in output:
                try:
                    message = dict(json.loads(line))
                except (TypeError, ValueError, RecursionError):
                    message = {"unreadable": line}
                with self._changed:
                    self.lines.append(line)
                    self.messages.append(message)
                    self._changed.notify_all()
                if not self._reading.is_set():
                    self._reading.wait()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read_stderr(self):
        with self.process.stderr as output, suppress(OSError):  # a terminal ends with EIO
            while data := output.read1():
                self.stderr += data.decode(errors="replace")


def spawn(argv, env, terminal):
    ours, theirs = os.openpty() if terminal else (None, subprocess.PIPE)
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": theirs}
    process = subprocess.Popen(argv, env=env, cwd=env["HOME"], **pipes)
    if terminal:
        os.close(theirs)
        process.stdin, process.stderr = os.fdopen(os.dup(ours), "wb"), os.fdopen(ours, "rb")
    return process
