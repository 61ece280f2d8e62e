"""Starts jobs in their turn, and takes each through its stages.

    queued -> preparing -> opening -> ready -> prompted -> checking
                                        ^---------------------'  a retry

After a restart a job begins its stage again. That is harmless for every stage: `prompted` only
waits for the reply to a prompt that the journal already holds.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from actp.acp.parts import text_block, without_embedded_context
from actp.acp.settings import Settings
from actp.acp.shapes import Json, mapping, objects, string
from actp.config.catalog import SETUP_SCRIPT
from actp.core import events
from actp.core.records import CommandResult, Job
from actp.errors import ActpError
from actp.server.copies import Copies
from actp.server.hub import Hub
from actp.server.jobs import commands
from actp.server.jobs.book import Book
from actp.server.launcher import Launcher
from actp.system.background import off_loop
from actp.wire.jsontext import value

log = logging.getLogger(__name__)

REVIEW_SECONDS = 1.0  # `max_jobs` may have changed, or a job may have asked a question
SHOWN_OUTPUT_CHARACTERS = 2000  # of a set-up command that failed


class Runner:
    def __init__(self, hub: Hub, book: Book, launcher: Launcher, copies: Copies) -> None:
        self._hub = hub
        self._book = book
        self._launcher = launcher
        self._copies = copies
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._due = asyncio.Event()
        self._stages: dict[str, Callable[[Job], Awaitable[None]]] = {
            "preparing": self._prepare,
            "opening": self._open,
            "ready": self._prompt,
            "prompted": self._await_turn,
            "checking": self._check,
        }

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.JobSubmitted | events.JobEnded):
            self._due.set()
        if isinstance(event, events.JobEnded):
            for job, task in self._tasks.items():
                if job.session == event.session.id:
                    task.cancel()

    async def run(self) -> None:
        try:
            for job in self._book.unfinished():
                if job.stage != "queued":
                    self._start(job, resumed=True)
            while True:
                self._due.clear()
                while due := self._next_in_line():
                    self._book.advance(due, "preparing")
                    self._start(due, resumed=False)
                timer = asyncio.get_running_loop().call_later(REVIEW_SECONDS, self._due.set)
                await self._due.wait()
                timer.cancel()
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _next_in_line(self) -> Job | None:
        """The oldest job of the user who has the fewest at work. A folder takes one at a time."""
        book = self._book
        at_work = [job for job in book.unfinished() if job.stage != "queued"]
        waiting = sum(map(book.needs_an_answer, at_work))  # they must not hold up others for a day
        if len(self._tasks) - waiting >= self._hub.rules.server.max_jobs or self._hub.problem:
            return None
        counts = Counter(book.link(job).user for job in at_work)
        taken = {book.session(job).cwd for job in at_work}
        by_token = Counter(book.link(job).token for job in at_work)
        queued = [job for job in book.unfinished() if job.stage == "queued"]
        free = [job for job in queued if book.session(job).cwd not in taken]
        free = [job for job in free if by_token[book.link(job).token] < book.max_links(job)]
        return min(free, key=lambda job: counts[book.link(job).user], default=None)

    def _start(self, job: Job, *, resumed: bool) -> None:
        def forget(_: object) -> None:
            del self._tasks[job]
            self._due.set()

        self._tasks[job] = asyncio.create_task(self._carry_out(job, resumed))
        self._tasks[job].add_done_callback(forget)

    async def _carry_out(self, job: Job, resumed: bool) -> None:
        try:
            if resumed and job.stage in ("preparing", "checking"):
                await commands.end_leftovers(job.command_tag)
            while self._book.is_unfinished(job):
                await self._stages[job.stage](job)
        except (ActpError, OSError) as error:
            self._book.end(job, "failed", str(error))
        except Exception:
            log.exception("a job failed while %s", job.stage)
            self._book.end(job, "failed", "actp met a fault of its own; see the server's log")

    # The stages

    async def _prepare(self, job: Job) -> None:
        session = self._book.session(job)
        token = self._book.require_rights(job)
        if copy := self._copies.of_job(session):
            await off_loop(partial(self._copies.build, token, session.cwd))
        if job.order.setup:
            await self._set_up(job, job.order.setup, session.cwd)
        elif copy and job.order.setup is None:
            allowed = not self._book.refuses(token, session.agent, job.order)
            if allowed and await off_loop(partial(os.path.lexists, f"{copy}/{SETUP_SCRIPT}")):
                await self._set_up(job, f"sh -e {SETUP_SCRIPT}", copy)
        self._book.advance(job, "opening")

    async def _set_up(self, job: Job, command: str, folder: str) -> None:
        result = await self._run_command(job, command, folder)
        self._book.note_setup(job, result)
        if result.exit_code != 0:
            output = result.output[-SHOWN_OUTPUT_CHARACTERS:]
            raise ActpError(f"the set-up command {_ending(result)}\n{output}".strip())

    async def _open(self, job: Job) -> None:
        await self._book.settle(job)
        setup = {"cwd": self._book.session(job).cwd, "mcpServers": []}
        settings = Settings()
        settings.read(await self._ask(job, "session/resume", setup))
        # The model goes first, since it decides which modes there are.
        for kind, wanted in (("model", job.order.model), ("mode", job.order.mode)):
            if wanted:
                method, params = settings.choose(kind, wanted)
                settings.read(await self._ask(job, method, params))
        self._book.fit_prompt(job, self._fitted_prompt(job))
        self._book.advance(job, "ready")

    def _fitted_prompt(self, job: Job) -> list[Json]:
        abilities = self._book.abilities(job)
        blocks = objects(value(job.order.prompt))
        if "image" not in abilities and any(block.get("type") == "image" for block in blocks):
            raise ActpError("this agent takes no images. Nothing was sent.")
        if "embeddedContext" in abilities:
            return blocks
        return [without_embedded_context(block) for block in blocks]

    async def _prompt(self, job: Job) -> None:
        report = self._book.session(job).job
        failed = report.check if report else None
        blocks = [text_block(_retry_words(failed))] if failed else value(job.order.prompt)
        await self._book.send_prompt(job, blocks)

    async def _await_turn(self, job: Job) -> None:
        outcome, error = await self._book.turn_outcome(job)
        if outcome == "done" and job.order.check:
            self._book.advance(job, "checking")
        else:
            self._book.end(job, outcome, error)

    async def _check(self, job: Job) -> None:
        result = await self._run_command(job, job.order.check, self._book.session(job).cwd)
        self._book.note_check(job, result, f"The check {_ending(result)}")
        report = self._book.session(job).job
        if result.exit_code == 0:
            self._book.end(job, "done")
        elif report and report.turns <= job.order.retries:
            self._book.advance(job, "ready")
        else:
            self._book.end(job, "check_failed")

    async def _ask(self, job: Job, method: str, params: Json) -> Json:
        reply = mapping(value(await self._book.ask(job, method, params)))
        if error := mapping(reply.get("error")):
            raise ActpError(string(error.get("message")))
        return mapping(reply.get("result"))

    async def _run_command(self, job: Job, words: str, folder: str) -> CommandResult:
        book = self._book
        book.require_rights(job)
        timeout = self._hub.rules.server.job_command_timeout
        book.tag_command(job)
        command = commands.Command(words, folder, timeout, job.command_tag)
        return await commands.run_command(
            self._launcher, book.link(job), book.session(job), command
        )


def _ending(result: CommandResult) -> str:
    if result.exit_code is None:
        return f"`{result.command}` was stopped, as it ran for longer than `job_command_timeout`."
    if result.exit_code:
        return f"`{result.command}` failed with exit code {result.exit_code}."
    return f"`{result.command}` passed."


def _retry_words(failed: CommandResult) -> str:
    return (
        f"The check {_ending(failed)} Fix what makes it fail; it will be run again after your "
        f"turn. This is the end of its output:\n\n{failed.output}"
    )
