"""The jobs' records. Each method that changes one commits a step."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from actp.config.tokens import Token
from actp.core import admission, events, folders, from_client, jobs, outcomes
from actp.core.policy import Grant
from actp.core.records import CommandResult, Job, JobOrder, JobStage, Link, Outcome, Session
from actp.core.states import State
from actp.errors import ActpError, Refused
from actp.server.hub import Hub
from actp.store.journal import Unwritable
from actp.system.background import off_loop
from actp.wire import rpc
from actp.wire.jsontext import Json, dig, encode, text
from actp.wire.rpc import RpcError

MAX_JOBS_PER_USER = 200  # that have not ended
MAX_PROMPT_BYTES_PER_USER = 128 << 20  # in those jobs
RETRY_SECONDS = 1.0  # while the disk is full, or `max_links` is reached


class Placed(NamedTuple):
    id: str  # of its session
    cwd: str
    order: JobOrder


class Book:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._board = hub.board
        self._changed = asyncio.Event()
        hub.listeners.append(self._observe)

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.JobAnswered):
            self._changed.set()
            self._changed = asyncio.Event()

    # Reading

    def unfinished(self) -> list[Job]:
        """Oldest first."""
        return list(self._board.jobs.values())

    def session(self, job: Job) -> Session:
        return jobs.session_of(self._board, job)

    def link(self, job: Job) -> Link:
        return self._board.links[job.link]

    def is_unfinished(self, job: Job) -> bool:
        return self._board.jobs.get(job.id) is job

    def needs_an_answer(self, job: Job) -> bool:
        return bool(self._board.questions_in(self.session(job)))

    def max_links(self, job: Job) -> int:
        token = self._hub.rules.tokens.get(self.link(job).token)
        return token.max_links if token else 0

    def abilities(self, job: Job) -> tuple[str, ...]:
        """Those of the agent process that has its session open."""
        run = self._board.runs.get(self.session(job).run)
        return run.abilities if run else ()

    def is_taken(self, agent: str, name: str) -> bool:
        return self._board.named(agent, name) is not None

    # Submitting

    def check(self, token: Token, agent: str, order: JobOrder, count: int = 1) -> None:
        """Raises Refused unless the token may submit so many such jobs now."""
        try:
            jobs.check_order(self._grant(token, agent), order)
        except RpcError as problem:
            raise Refused(403, "job_refused", str(problem)) from None
        own = [job.order for job in self.unfinished() if self.link(job).user == token.user]
        size = sum(len(each.prompt) for each in own) + count * len(order.prompt)
        if len(own) + count > MAX_JOBS_PER_USER or size > MAX_PROMPT_BYTES_PER_USER:
            raise Refused(
                429,
                "too_many_jobs",
                f"a user may have {MAX_JOBS_PER_USER} unfinished jobs, with "
                f"{MAX_PROMPT_BYTES_PER_USER >> 20} MiB of prompts, and you have {len(own)}. "
                "Wait for some, or stop them with `actp sessions cancel`",
            )
        if self._hub.problem:
            raise Refused(503, "disk_full", f"{self._hub.rules.host} {self._hub.problem}")

    def _grant(self, token: Token, agent: str) -> Grant:
        """Raises Refused."""
        if grant := self._hub.rules.find_grant(token.name, agent):
            return grant
        raise Refused(403, "forbidden", f"this token may not use agent {agent}")

    async def resolve(self, token: Token, agent: str, cwd: str) -> str:
        """The real path of a client's folder. Raises Refused."""
        known: dict[str, folders.Found] = {}
        while True:
            lookups = folders.Lookups(known)
            try:
                real = folders.resolve(self._grant(token, agent), lookups, cwd)
                if not lookups.guessed:
                    return real
            except RpcError as problem:
                if not lookups.guessed:
                    raise Refused(403, "cwd_rejected", str(problem)) from None
            known |= await off_loop(partial(self._hub.look_up, token.name, lookups.asked))

    def may_copy(self, token: Token, agent: str) -> bool:
        return self._grant(token, agent).may_copy

    def refuses(self, token: Token, agent: str, order: JobOrder) -> bool:
        """Whether the job's agent would be allowed nothing."""
        return order.answer == "no" or self._grant(token, agent).permissions == "auto_deny"

    def add(self, token: Token, agent: str, placed: Sequence[Placed]) -> None:
        """Queues all or none. Raises Refused."""
        self.check(token, agent, placed[0].order, len(placed))
        if any(self.is_taken(agent, each.id) for each in placed):
            raise Refused(409, "id_taken", "an id is in use; choose random ones")
        grant = self._grant(token, agent)
        with self._hub.step() as board:
            for each in placed:
                jobs.create(board, grant, each.order, each.id, each.cwd)

    async def sync(self) -> None:
        """Returns once every step so far would outlast a power cut."""
        journal = self._hub.engine.journal
        while True:
            await self._hub.writable.wait()
            try:
                journal.fold()
                await asyncio.to_thread(journal.sync_log)
                journal.sync()
                return
            except Unwritable:
                await asyncio.sleep(RETRY_SECONDS)

    # Progress

    def advance(self, job: Job, stage: JobStage) -> None:
        with self._hub.step():
            job.stage = stage
            job.request = ""
            job.reply = b""

    def tag_command(self, job: Job) -> None:
        with self._hub.step() as board:
            job.command_tag = f"job-{board.new_secret(8)}"

    def require_rights(self, job: Job) -> Token:
        """Raises ActpError if its token could no longer submit it."""
        session = self.session(job)
        try:
            grant = self._board.grant(self.link(job))
            jobs.check_order(grant, job.order)
        except RpcError as problem:
            raise ActpError(str(problem)) from None
        if not grant.may_use(session):
            raise ActpError(f"token {grant.token.name} can no longer use {session.cwd}")
        return grant.token

    def fit_prompt(self, job: Job, blocks: list[Json]) -> None:
        with self._hub.step():
            job.order = replace(job.order, prompt=encode(blocks))

    def note_check(self, job: Job, result: CommandResult, words: str) -> None:
        with self._hub.step() as board:
            session = self.session(job)
            session.job = session.job and replace(session.job, check=result)
            board.record_notice(session, words, "info" if result.exit_code == 0 else "warning")
            board.report(events.JobCommandEnded(self.link(job), session, result))

    def note_setup(self, job: Job, result: CommandResult) -> None:
        with self._hub.step() as board:
            board.report(events.JobCommandEnded(self.link(job), self.session(job), result))

    def end(self, job: Job, outcome: str, error: str = "") -> None:
        if self.is_unfinished(job):
            with self._hub.step() as board:
                jobs.end(board, job, outcome, error)

    # Requests to the agent

    async def settle(self, job: Job) -> None:
        """Waits out a request that the last server made. It may fail with that server's agent."""
        if job.request:
            await self._reply(job)

    async def ask(self, job: Job, method: str, params: Json) -> bytes:
        """A request that may be repeated after a restart. Gives the whole reply."""
        await self._send(job, method, params)
        return await self._reply(job)

    async def send_prompt(self, job: Job, blocks: object) -> None:
        """One step holds the prompt and the job's next stage, so no restart sends it again."""
        await self.sync()
        await self._send(job, "session/prompt", {"prompt": blocks})

    async def _send(self, job: Job, method: str, params: Json) -> None:
        """Waits for a place among `max_links`."""
        while True:
            await self._hub.writable.wait()
            if not self._board.closing and self._try_to_send(job, method, params):
                return
            await asyncio.sleep(RETRY_SECONDS)

    def _try_to_send(self, job: Job, method: str, params: Json) -> bool:
        link = self.link(job)
        session = self.session(job)
        try:
            with self._hub.step() as board:
                if link.token_hash and not session.run:
                    admission.make_room(board, board.rules.tokens[link.token], link.agent)
                if session.state == State.PREPARING:
                    board.move(session, State.STOPPED)
                job.request = f"job-{board.new_id()}"
                job.reply = b""
                link.since = board.now
                if method == "session/prompt":
                    job.stage = "prompted"
                    job.order = replace(job.order, prompt=b"")
                    assert session.job
                    turns = session.job.turns + 1
                    session.job = replace(session.job, turns=turns, check=None, unsent="")
                named = {"sessionId": session.client_session_id, **params}
                from_client.receive(board, link, rpc.request(job.request, method, named) + b"\n")
        except Refused:
            return False
        return True

    async def _reply(self, job: Job) -> bytes:
        """Waits for the job's reply. One that comes while the server stops is left for the next."""
        while not job.reply or self._board.closing:
            await self._changed.wait()
        return job.reply

    async def turn_outcome(self, job: Job) -> tuple[str, str]:
        """Waits for the end of the prompt's turn. Gives its outcome, and why it failed."""
        reply = await self._reply(job)
        if error := dig(reply, "error"):  # the turn may never have begun
            code = rpc.CANCELLED if dig(error, "code") == rpc.CANCELLED else rpc.INTERNAL_ERROR
            return outcomes.judge(Outcome(error_code=code, error=text(error, "message")))
        turn = self.session(job).last_turn
        ended = Outcome(stop_reason=text(reply, "result", "stopReason"))
        return outcomes.judge(ended, turn.problem if turn else "")
