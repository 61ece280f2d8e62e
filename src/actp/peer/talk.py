"""One session of the coding agent that answers for a node. It blocks, so it runs in a thread."""

import logging
from contextlib import closing
from dataclasses import dataclass

from actp.acp.client import Call
from actp.acp.parts import text_block
from actp.acp.questions import Permission, Question
from actp.acp.shapes import Json
from actp.client import api, folders, sessions
from actp.client.follower import BlockingFollower
from actp.client.link import LinkOptions
from actp.client.target import Target
from actp.client.text import one_line
from actp.errors import ActpError

log = logging.getLogger(__name__)


@dataclass
class Agent:
    target: Target
    name: str
    cwd: str | None
    allow: bool  # what the agent asks permission for
    trust_peers: bool

    def check(self) -> str:
        """Returns the sessions' folder. Raises ActpError unless peers may use this agent."""
        sandboxed = api.get_json(self.target, "/api/v1/info").get("sandboxed") is True
        if not (sandboxed or self.trust_peers):
            raise ActpError(
                f"your token for {self.target.name} has no sandbox, so a peer's words could act on "
                "that whole machine. Make one there with `actp token create --name peers "
                "--workspaces NAME`, or pass --trust-peers."
            )
        default = sessions.default_folder(self.target, self.name)
        return self.cwd or default

    def check_at_start(self) -> None:
        """As `check`, and asks the server about `cwd`."""
        if not self.cwd:
            self.check()
            return
        with closing(Talk(self, "a peer node")) as talk:
            talk.initialize("actp-peer", folders=[self.cwd])
            folders.real_path(self.cwd, talk.follower.client.agent)

    def cancel(self, session_id: str) -> None:
        path = sessions.session_path({"agent": self.name, "id": session_id})
        api.request(self.target, "POST", path + "/cancel")


class Talk(BlockingFollower):
    """Raises ActpError if the server cannot be reached, or refuses.

    A person may join the session. Their turns are not our answer, nor ours to approve.
    """

    def __init__(self, agent: Agent, name: str) -> None:
        self._agent = agent
        self._cwd = agent.check()  # each time: a token can be changed
        self._prompt: Call | None = None
        super().__init__(agent.target, agent.name, LinkOptions(name=name))
        self.connect()

    @property
    def session_id(self) -> str:
        return self.follower.session_id

    def begin(self, session_id: str | None) -> None:
        """Open the session. If it has been removed, start a new one. Raises ActpError."""
        target = self._agent.target
        listed = []
        if session_id:
            listed = sessions.list_sessions(target, self._agent.name, prefix=session_id)
        known = next((session for session in listed if session["id"] == session_id), None)
        self.initialize("actp-peer", refuses=not self._agent.allow)
        if known:
            self.open(session_id, known["cwd"])
        else:
            self.open(None, self._cwd)

    def ask(self, note: str, text: str) -> str:
        """Run one turn, and return the answer. Raises ActpError."""
        self.catch_up()
        self.follower.forget_history()
        # A leading slash would make the peer's words a command, such as /logout.
        if text.lstrip().startswith("/"):
            text = f"The message:\n{text}"
        self._prompt = self.prompt([self._note_block(note), text_block(text)])
        self.follower.require_success(self.wait_for(self._prompt))
        turn = self.follower.turn_for(self._prompt.label)
        if turn is None:
            raise ActpError("the server did not mark the turn, so its answer is not known")
        return turn.answer

    def _note_block(self, note: str) -> Json:
        if self.follower.client.agent.takes_embedded_context:
            return {"type": "resource", "resource": {"uri": "actp:peer", "text": note}}
        return text_block(note + "\n\n")

    def interrupt(self) -> None:
        """Cancel the prompt that `ask` waits for. Safe to call from any thread."""
        if prompt := self._prompt:
            self.cancel_prompt(prompt)

    def on_status(self, text: str) -> None:
        log.info("%s", one_line(text))

    def on_question(self, question: Question) -> None:
        if not self.follower.must_answer(question):
            return
        result = question.decline()
        if isinstance(question, Permission):
            title = one_line(question.tool.heading)
            allow = question.option("allow_once")
            if not self._agent.allow:
                log.info("refused (--yes would allow it): %s", title)
            elif allow is None:
                log.info("refused (it cannot be allowed just once): %s", title)
            else:
                log.info("allowed: %s", title)
                result = question.select(allow)
        self.follower.answer(question, result)
