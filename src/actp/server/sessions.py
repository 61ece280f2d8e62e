"""The session API: what doors, add-ons and the HTTP API may see of sessions, and do to them.

Callers read only a session's plain facts, such as its name, title and times, and ask here for its
state. A `token` of None stands for this machine's owner, who sees every user's sessions.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from actp.config import copies
from actp.config.tokens import Token
from actp.core import events, idling, jobs, outcomes, questions, sessions, turns
from actp.core.effects import Replay
from actp.core.policy import unknown_session
from actp.core.records import Held, JobReport, Link, Question, Request, Session
from actp.core.states import State
from actp.core.tables import MAX_ID as MAX_ID
from actp.core.tables import Cursor as Cursor
from actp.core.tables import Query as Query
from actp.errors import Refused
from actp.server.attachment import Attachment
from actp.server.hub import Hub
from actp.wire import rpc
from actp.wire.jsontext import Json, encode, objects, value

MISSING_BEGINNING = sessions.MISSING_BEGINNING
PERMISSION_MARK = questions.PERMISSION_MARK
ENDINGS = outcomes.ENDINGS
PROMPT = "session/prompt"

PAGE_SESSIONS = 500  # read between two turns of the event loop
MAX_EXAMINED = 2000  # for one page, of sessions that the token may turn out not to see
EVERY_SESSION = Query()


class Page(NamedTuple):
    sessions: list[Session]
    next: Cursor | None  # None at the end of the list


class OpenQuestion(NamedTuple):
    id: int
    agent: str
    session: Session | None
    method: str
    title: str
    since: float
    line: bytes  # the agent's request


class RunningTurn(NamedTuple):
    id: int
    link: int
    token: str


class QueuedPrompt(NamedTuple):
    link: int
    label: str
    blocks: list[Json]


def _is_listed(session: Session) -> bool:
    return not (session.parent or session.state == State.EXPIRED or session.adopting)


class Sessions:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._board = hub.board

    # Finding

    def is_visible(self, token: Token | None, session: Session) -> bool:
        allowed = token is None or self._hub.rules.may_use(token.name, session)
        return allowed and _is_listed(session)

    def _if_visible(self, token: Token | None, session: Session | None) -> Session | None:
        return session if session and self.is_visible(token, session) else None

    def by_name(self, token: Token | None, agent: str, name: str) -> Session | None:
        return self._if_visible(token, self._board.named(agent, name))

    def by_id(self, token: Token | None, id: int) -> Session | None:
        return self._if_visible(token, self._board.session(id))

    def by_label(self, token: Token, label: str) -> Session | None:
        """The session that one of this user's clients made under that label. The oldest wins."""
        found = self.page(token, Query(label=label)).sessions if label else []
        return min(found, key=lambda session: session.id, default=None)

    def require(self, token: Token | None, agent: str, name: str) -> Session:
        """Raises Refused, in the same words for an unknown session and for another user's."""
        if session := self.by_name(token, agent, name):
            return session
        raise Refused(404, "unknown_session", str(unknown_session(name)))

    # Listing

    def _is_abandoned(self, session: Session) -> bool:
        """Editors open a session for each new thread, whether or not it is ever used."""
        attached = (link.state == "attached" for link in self.watchers(session))
        was_used = session.prompted or session.last_turn or session.label or session.job
        return not (was_used or any(attached))

    def page(
        self, token: Token | None, query: Query = EVERY_SESSION, limit: int = PAGE_SESSIONS
    ) -> Page:
        """Up to `limit` sessions, newest first. A short page may still have a next one."""
        if token and query.user not in ("", token.user):
            return Page([], None)
        if token:
            query = replace(query, user=token.user)
        found: list[Session] = []
        cursor = None
        for examined, session in enumerate(self._board.newest(query)):
            if len(found) == limit or examined == MAX_EXAMINED:
                return Page(found, cursor)
            cursor = Cursor.of(session)
            if self.is_visible(token, session) and not self._is_abandoned(session):
                found.append(session)
        return Page(found, None)

    async def pages(
        self, token: Token | None, query: Query, limit: int | None = None
    ) -> AsyncIterator[Page]:
        """Pages that add up to `limit` sessions, or to all. The event loop runs in between."""
        while True:
            page = self.page(token, query, min(limit or PAGE_SESSIONS, PAGE_SESSIONS))
            yield page
            if limit is not None:
                limit -= len(page.sessions)
            if page.next is None or limit == 0:
                return
            query = replace(query, after=page.next)
            await asyncio.sleep(0)

    async def whole_list(self, token: Token | None, query: Query) -> AsyncIterator[list[Session]]:
        """Every session once. One that changes meanwhile moves past the cursor, so comes last."""
        began = time.time()
        given: set[int] = set()
        async for page in self.pages(token, query):
            unseen = [session for session in page.sessions if session.id not in given]
            given.update(session.id for session in unseen)
            yield unseen
        changed = self.page(token, query).sessions
        yield [s for s in changed if s.updated_at >= began and s.id not in given]

    def live(self, token: Token | None, query: Query = EVERY_SESSION) -> list[Session]:
        """The sessions that have an agent process, newest first."""
        board = self._board
        found = [session for run in board.runs.values() for session in board.live_on(run)]
        found = [s for s in found if query.matches(s) and self.is_visible(token, s)]
        return sorted(found, key=Cursor.of, reverse=True)

    def recent(self, token: Token | None, limit: int) -> Page:
        """The newest `limit` sessions, then any older ones that are live or have a job."""
        page = self.page(token, limit=limit)
        if page.next is None:
            return page
        older = Query(after=page.next)
        queued = [s for s in self.with_jobs() if older.matches(s) and self.is_visible(token, s)]
        at_work = {session.id: session for session in (*self.live(token, older), *queued)}
        return Page([*page.sessions, *at_work.values()], page.next)

    def revision(self) -> object:
        """While this stays equal, no session's entry in a list has changed."""
        rules = self._hub.rules
        return self._hub.engine.journal.commits, rules.server, rules.tokens

    # State

    def state(self, session: Session) -> str:
        """One of `stopped`, `idle`, `running` and `waiting`."""
        return sessions.state(self._board, session)

    def outcome(self, session: Session) -> str:
        """How its latest work is going: `queued`, `preparing`, `running`, `needs_you` or
        `checking`. Or how that ended: one of ENDINGS. Empty if it has had none."""
        return outcomes.outcome(self._board, session)

    def progress(self, session: Session) -> str:
        """Its state; or between turns, its job's outcome or `failed`. The pages show this."""
        state = self.state(session)
        if state in ("waiting", "running"):
            return state
        outcome = self.outcome(session)
        return outcome if self.job_report(session) or outcome == "failed" else state

    def failure(self, session: Session) -> str:
        return outcomes.failure(session)

    def job_report(self, session: Session) -> JobReport | None:
        """None if it is no job, or has been prompted since its job ended."""
        return outcomes.current_report(session)

    def has_job(self, session: Session) -> bool:
        """Whether its job has yet to end."""
        return self._board.job_of(session) is not None

    def with_jobs(self) -> list[Session]:
        return [jobs.session_of(self._board, job) for job in self._board.jobs.values()]

    def is_working(self, session: Session) -> bool:
        """Whether a turn is running."""
        return session.working

    def is_busy(self, session: Session) -> bool:
        """Whether it has a turn or a job, or the agent is opening or closing it."""
        return session.working or session.in_transition or self.has_job(session)

    def is_in_client_copy(self, session: Session) -> bool:
        return copies.is_of_client(copies.holding(self._hub.rules.copies, session.cwd))

    def live_run(self, session: Session) -> int:
        """The id of the agent process that has the session. 0 if none, or if it is stopping."""
        run = self._board.runs.get(session.run)
        return run.id if run and run.state != "stopping" else 0

    def is_truncated(self, session: Session) -> bool:
        """Whether the transcript lacks its beginning."""
        return session.truncated

    def choices(self, session: Session) -> Json:
        """Its `modes`, `models` and `configOptions`, as the agent last reported them."""
        offered: Json = value(session.choices.offered)
        return offered

    def watchers(self, session: Session) -> list[Link]:
        return self._board.watchers(session)

    def is_creating(self, user: str, label: str) -> bool:
        """Whether any link of the user, a lost one too, waits for a new session of that label."""
        board = self._board
        unanswered: list[Held | Request] = [*board.held.values(), *board.requests.values()]
        return any(
            turns.label(each) == label and board.links[each.link].user == user
            for each in unanswered
            if each.method == "session/new"
        )

    # History

    def transcript(self, session: Session) -> Iterator[bytes]:
        """All of it, in batches of whole lines, even while the disk is full. Raises Refused."""
        with self._hub.reading():
            yield from self._hub.engine.journal.transcript(session.id)
            return
        raise Refused(503, "unreadable", "the journal cannot be read; the server's log says why")

    def read_transcript(self, session: Session, key: int) -> tuple[int, bytes]:
        """The key to go on from, and the lines that follow `key`. There are no lines at the end.

        Nor are there any while the journal cannot be read.
        """
        with self._hub.reading():
            return self._hub.engine.journal.transcript_after(session.id, key)
        return key, b""

    def subscribe(
        self, link: Link, session: Session, request_id: str, *, replay: bool = True
    ) -> bool:
        """Send the link the transcript, then a result for `request_id`. Starts no agent.

        True if the link now watches the session. One that cannot be shared is only replayed.
        """
        with self._hub.step() as board:
            if not sessions.why_not_shared(board, session, link):
                sessions.join(board, session, link, encode(request_id), replay=replay)
                board.report(events.SessionOpened(link, session, "session/load"))
                return True
            if replay:
                board.outputs.append(Replay(session.id, link.id, marks=True))
            board.send(link, rpc.result(encode(request_id), {}))
            return False

    def unsubscribe_idle(self, link: Link, keep: Collection[int]) -> None:
        """Stop watching idle sessions in other links' processes, which can then be stopped."""
        board = self._board
        for session in [board.sessions[id] for id in link.sessions if id not in keep]:
            run = board.runs.get(session.run)
            if run and run.link != link.id and self.state(session) == "idle":
                with self._hub.step():
                    sessions.unwatch(board, session, link)

    # Turns

    async def prompt(
        self, client: Attachment, session: Session, blocks: list[Json], request_id: str
    ) -> None:
        """Its answer comes on the link. What follows LABEL_SIGN in the id labels the turn."""
        params = {"sessionId": session.client_session_id, "prompt": blocks}
        await client.send(rpc.request(request_id, PROMPT, params) + b"\n")

    def queued_prompts(self, session: Session) -> list[QueuedPrompt]:
        """Those that wait for another turn to end, or for the agent to start."""
        return [
            QueuedPrompt(held.link, turns.label(held), objects(held.line, "params", "prompt"))
            for held in self._board.held.values()
            if held.session == session.id and held.method == PROMPT
        ]

    def running_turns(self, session: Session) -> list[RunningTurn]:
        return [RunningTurn(turn.id, turn.link, turn.token) for turn in session.turns]

    def owns_turn(self, link: Link, session: Session) -> bool:
        return any(turn.link == link.id for turn in session.turns)

    def cancel(self, session: Session) -> bool:
        """Cancel its job or running turn, whoever started it. False if there is none."""
        with self._hub.step() as board:
            if job := board.job_of(session):
                jobs.end(board, job, "cancelled")
                return True
            return turns.cancel(board, session)

    def tell_agent(self, session: Session, words: str) -> None:
        """The words go with the session's next prompt, whichever client sends it."""
        with self._hub.step():
            turns.add_news(session, words)

    def expect_baseline(self, session: Session) -> None:
        """Its next prompt reports `BaselineAwaited`, and waits."""
        self._board.baselines_due.add(session.id)

    def baseline_taken(self, session: Session) -> None:
        with self._hub.step() as board:
            board.baselines_due.discard(session.id)
            board.wake(session.id)

    def stop_sandboxes_of(self, folder: str) -> None:
        """For a folder that was removed: they would go on showing it, even once it is made anew."""
        with self._hub.step() as board:
            for run in list(board.runs.values()):
                if folder in (run.sandbox or ()):
                    idling.retire(board, run, "one of its folders was removed")

    def remove(self, session: Session) -> None:
        """Delete it for every client and for the agent. Raises Refused if it is busy."""
        if self.is_busy(session):
            message = "the session is at work; stop it with `actp sessions cancel`, then try again"
            raise Refused(409, "session_busy", message)
        with self._hub.step() as board:
            sessions.remove(board, session, tell_agent=True)

    # Questions

    def questions(self, session: Session | None = None) -> list[OpenQuestion]:
        """The session's open questions, or with no session all of them. Oldest first."""
        board = self._board
        found = board.questions_in(session) if session else board.questions.values()
        return [self._describe(question) for question in found]

    def _describe(self, question: Question) -> OpenQuestion:
        return OpenQuestion(
            id=question.id,
            agent=self._board.runs[question.run].agent,
            session=self._board.sessions.get(question.session),
            method=question.method,
            title=questions.title(question),
            since=question.since,
            line=question.line,
        )

    def question_behind(self, request_id: int) -> int:
        """The id of the open question that a link was asked under `request_id`, or 0."""
        return next((q.id for q in self._board.questions.values() if request_id in q.asked), 0)

    async def answer(self, client: Attachment, question_id: int, result: Json) -> None:
        """Does nothing if the question is settled. Raises Refused if this link was not asked."""
        question = self._board.questions.get(question_id)
        if question is None:
            return
        for request_id, link in question.asked.items():
            if link == client.link.id:
                await client.send(rpc.result(request_id, result) + b"\n")
                return
        raise Refused(403, "forbidden", "this token may not answer permission requests")
