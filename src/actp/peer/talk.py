"""One session of the coding agent that answers for a node. It blocks, so it runs in a thread."""

import logging
import threading
from dataclasses import dataclass

from actp.acp.conversation import Change, Conversation, Json, Turn, mapping, string
from actp.client import api, questions, sessions
from actp.client.follower import Follower
from actp.client.paths import Paths
from actp.client.rpc import result_of
from actp.client.screen import Screen
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError
from actp.wire import acp
from actp.wire.jsontext import dig, objects

log = logging.getLogger(__name__)

ASKING_MODES = ("read-only", "default")  # as Codex and Claude Code name them


@dataclass
class Agent:
    target: Target
    name: str
    cwd: str | None
    allow: bool  # what the agent asks permission for
    trust_peers: bool

    def check(self) -> str:
        """Gives the sessions' folder. Raises ActpError unless peers may use this agent."""
        sandboxed = api.get_json(self.target, "/api/v1/info").get("sandboxed") is True
        if not (sandboxed or self.trust_peers):
            raise ActpError(
                f"your token for {self.target.name} has no sandbox, so a peer's words could act on "
                "that whole machine. Make one there with `actp token create --name peers "
                "--workspaces NAME`, or pass --trust-peers."
            )
        default = sessions.default_folder(self.target, self.name)
        return self.cwd or default

    def cancel(self, session_id: str) -> None:
        path = sessions.session_path({"agent": self.name, "id": session_id})
        api.request(self.target, "POST", path + "/cancel")


class Talk(Follower):
    """Raises ActpError if the server cannot be reached, or refuses."""

    def __init__(self, agent: Agent, name: str) -> None:
        self._agent, self._cwd = agent, agent.check()  # each time: a token can be changed
        super().__init__(agent.target, agent.name, Screen(answer_only=True), name, Paths(), None)
        self.ended = False
        self._takes_context = False
        self._modes: Json = {}
        self._asking: str | None = None
        self._turn: Turn | None = None
        self._bridge.start()
        threading.Thread(target=self._watch_bridge, daemon=True).start()

    def _watch_bridge(self) -> None:
        super()._watch_bridge()
        self.ended = True

    def close(self) -> None:
        self._bridge.close()

    def begin(self, session_id: str | None) -> None:
        """Open the session. If it has been removed, start a new one. Raises ActpError."""
        known = sessions.list_sessions(self._agent.target, self._agent.name) if session_id else []
        session_id = session_id if any(s["id"] == session_id for s in known) else None
        self.open("actp-peer", session_id, self._cwd, {"_meta": {acp.WANTS_MARKS: True}})
        # Some agents start in a mode that edits without asking, which leaves nothing to refuse.
        offered = [mode.get("id") for mode in objects(self._modes, "availableModes")]
        asking = next((mode for mode in ASKING_MODES if mode in offered), None)
        if asking and not self._agent.allow and asking != self._modes.get("currentModeId"):
            self.call("session/set_mode", {"sessionId": self.session_id, "modeId": asking})

    def prompt(self, note: str, text: str) -> str:
        """Run one turn, and give the answer. Raises ActpError."""
        while self._lines or not self._events.empty():  # what others did in this session meanwhile
            self.step()
        if not self.conversation.running:
            self.conversation = Conversation(self.session_id)  # earlier turns need no memory
        # A leading slash would make the peer's words a command, such as /logout.
        text = f"The message:\n{text}" if text.lstrip().startswith("/") else text
        about: Json = {"type": "text", "text": note + "\n\n"}
        if self._takes_context:
            about = {"type": "resource", "resource": {"uri": "actp:peer", "text": note}}
        params = {"sessionId": self.session_id, "prompt": [about, {"type": "text", "text": text}]}
        replies: list[Json] = []
        self._asking, self._turn = text, None
        self.request("session/prompt", params, replies.append)
        try:
            while not replies:
                self.step()
        finally:
            self._asking = None
        if (reason := string(result_of(replies[0]).get("stopReason"))) != "end_turn":
            raise ActpError(f"the turn stopped early: {one_line(reason)}")
        return self._turn.answer if self._turn else ""

    def interrupt(self) -> None:
        """From any thread."""
        self._post(self.cancel_turn)

    def on_message(self, message: Json, line: bytes) -> None:
        can = dig(message, "result", "agentCapabilities", "promptCapabilities", "embeddedContext")
        self._takes_context |= can is True
        self._modes = mapping(dig(message, "result", "modes")) or self._modes
        super().on_message(message, line)

    def on_change(self, change: Change) -> None:
        # A person may join the session. Their turn is not our answer, nor ours to approve.
        if change.kind == "prompt" and not change.subagent and change.text == self._asking:
            self._turn = change.turn

    def on_question(self, request: Json) -> None:
        if self._asking is None or self._turn is None:
            return
        if request["method"] == acp.PERMISSION:
            verdict = "allowed" if self._agent.allow else "refused (--yes would allow it)"
            log.info("%s: %s", verdict, one_line(self.tool_of(request).title))
            kind = "allow_once" if self._agent.allow else "reject_once"
            self.reply(request, questions.pick(mapping(request.get("params")), kind))
        elif request["method"] == acp.ELICITATION:
            self.reply(request, {"action": "decline"})
        else:
            self.refuse(request)
