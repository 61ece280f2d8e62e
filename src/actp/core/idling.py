"""Decides when a run is stopped.

By default a run is stopped only if nothing would be lost: it has no work, it has left no command
running, and its sessions can be revived. When one must be stopped all the same, its sessions are
told what was lost.
"""

from collections import defaultdict

from actp.core import cancelling, configuring, events, logins, runs, turns
from actp.core.board import Board
from actp.core.effects import InspectRun
from actp.core.records import Link, Run, Session

SETTLE_SECONDS = 2.0  # after a turn, for the agent to show that it goes on in the background
BLIP_SECONDS = 30.0  # a client that is away for less keeps its process
WARM_RUNS = 2  # idle ones that each token keeps for `idle_close`; each holds an agent's memory
INSPECT_EVERY_SECONDS = 5.0
SHOWN_COMMANDS = 3


def links_of(board: Board, run: Run) -> list[Link]:
    """The links that would notice if the run were gone."""
    links = [link for session in board.live_on(run) for link in board.watchers(session)]
    owner = board.links.get(run.link)
    if owner is None or owner.state == "left":
        return links
    asking = (r for r in board.requests.values() if r.run == run.id and r.link == owner.id)
    return [*links, owner] if owner.home == run.id or any(asking) else links


def review_all(board: Board) -> None:
    idle: dict[str, list[Run]] = defaultdict(list)
    for run in list(board.runs.values()):
        if review(board, run):
            idle[run.token].append(run)
    for waiting in idle.values():
        _keep_few_warm(board, waiting)
    for id in board.watches.keys() - board.runs.keys():  # of starts that were rolled back
        del board.watches[id]


def review(board: Board, run: Run) -> bool:
    """Stop the run if that is due. True if it stays only so that a client finds it warm."""
    for session in board.live_on(run):
        configuring.restore_if_due(board, session)
        _limit_unattended_work(board, session)
        cancelling.enforce(board, session)
    if run.state == "stopping":
        return False
    watch = board.watch_of(run)
    links = links_of(board, run)
    attached = any(link.state == "attached" for link in links)
    if has_work(board, run):
        watch.needed_at = board.now
        return False
    if _has_lost_its_folders(board, run):
        _inspect_if_due(board, run)
        if background_work(board, run):
            stop(board, run, "the settings changed, and its token may no longer use its folder")
            return False
    if attached and not (run.abandoned or _may_renew(board, run)):
        watch.needed_at = board.now
        if board.links[run.link].state != "attached" and not is_inspected(board, run):
            _inspect_if_due(board, run)  # a new link may want its place
        return False
    if not run.link:
        _stop_after(board, run, board.rules.server.idle_close, "it was an unused spare")
        return False
    _inspect_if_due(board, run)
    if not _is_quiet(board, run):
        _limit_background_work(board, run, links)
        return False
    return _review_quiet(board, run, links)


def _review_quiet(board: Board, run: Run, links: list[Link]) -> bool:
    idle_close = board.rules.server.idle_close
    if _sessions_that_would_be_lost(board, run):
        if not links:
            _stop_after(board, run, idle_close, "its clients had quit")
    elif run.abandoned:
        stop(board, run, "it had ignored a request to cancel")
    elif not links:
        stop(board, run, "its clients had quit")
    elif _may_renew(board, run):
        stop(board, run, "it has a new login")
    else:
        return not _stop_after(board, run, idle_close, "it was idle, with no client attached")
    return False


def renew(board: Board, run: Run) -> None:
    """Its agent has a new login. Stop it as soon as that loses nothing."""
    link = board.links.get(run.link)
    if not run.link:
        runs.stop(board, run, "it has a new login")
    elif not (link and link.private):  # which would end with it
        board.watch_of(run).outdated = True


def retire(board: Board, run: Run, reason: str) -> None:
    """Stop it now, or if it has work, as soon as that loses nothing."""
    if has_work(board, run) or would_lose_something(board, run):
        board.watch_of(run).outdated = True
    else:
        stop(board, run, reason)


def _may_renew(board: Board, run: Run) -> bool:
    outdated = board.watch_of(run).outdated
    return outdated and all(request.run != run.id for request in board.requests.values())


def _stop_after(board: Board, run: Run, seconds: float, reason: str) -> bool:
    due = board.now - board.watch_of(run).needed_at >= seconds
    if due:
        stop(board, run, reason)
    return due


def _keep_few_warm(board: Board, idle: list[Run]) -> None:
    """An editor that kills its bridges leaves a process for every thread."""
    used = [run for run in idle if run.prompted_at]
    used.sort(key=lambda run: board.watch_of(run).needed_at, reverse=True)
    answering = {request.run for request in board.requests.values() if request.link}
    for run in idle:
        if run not in used[:WARM_RUNS] and run.id not in answering:
            _stop_after(board, run, BLIP_SECONDS, "it was idle, with no client attached")


# What a run is doing


def has_work(board: Board, run: Run) -> bool:
    """Whether it has a turn, a question, a job, or a message that waits for it."""
    if board.held_for(run.id) or any(q.run == run.id for q in board.questions.values()):
        return True
    if any(held.link == run.link and held.waits_for == held.id for held in board.held.values()):
        return True  # it comes to the run once its folders are looked up
    return any(s.working or board.held_for(s.id) or board.job_of(s) for s in board.live_on(run))


def _has_lost_its_folders(board: Board, run: Run) -> bool:
    used = [session for session in board.live_on(run) if session.prompted]
    return bool(used) and not any(s.watchers or board.rules.may_use(s.token, s) for s in used)


def _is_quiet(board: Board, run: Run) -> bool:
    """Whether it is known to do nothing in the background."""
    if not run.prompted_at:
        return True
    return _has_settled(board, run) and is_inspected(board, run) and not background_work(board, run)


def _has_settled(board: Board, run: Run) -> bool:
    waited = board.now - board.watch_of(run).turn_ended_at
    return waited >= min(SETTLE_SECONDS, board.rules.server.idle_close)


def _inspect_if_due(board: Board, run: Run) -> None:
    """Ask for a look at its processes."""
    watch = board.watch_of(run)
    again = watch.commands and board.now - watch.inspected_at >= INSPECT_EVERY_SECONDS
    due = (again or not is_inspected(board, run)) and _has_settled(board, run)
    if due and not watch.inspecting:
        watch.inspecting = True
        board.commands.append(InspectRun(run))


def is_inspected(board: Board, run: Run) -> bool:
    """Whether we know what commands its turns have left running."""
    watch = board.watch_of(run)
    return not run.prompted_at or watch.inspected_at >= watch.turn_ended_at


def inspected(board: Board, run: Run, commands: list[str], started_at: float) -> None:
    """The answer to an InspectRun."""
    if run.id in board.runs:
        watch = board.watch_of(run)
        watch.inspecting = False
        watch.inspected_at = started_at
        if watch.commands and not commands:  # Claude Code then asks its model what to do next
            watch.spoke_at = board.now
        watch.commands = commands
        review(board, run)


def background_work(board: Board, run: Run) -> str:
    """What is known to go on in the run outside any turn, in words."""
    watch = board.watch_of(run)
    if watch.commands:
        return "; ".join(watch.commands[:SHOWN_COMMANDS])
    if any(map(board.has_working_subagent, board.live_on(run))):
        return "a subagent"
    spoke_lately = board.now - watch.spoke_at < board.rules.server.idle_close
    return "work that sends updates" if watch.spoke_at and spoke_lately else ""


def _sessions_that_would_be_lost(board: Board, run: Run) -> list[Session]:
    """The sessions that a new process could not revive."""
    can_revive = run.can_revive and logins.can_repeat_all(board, run)

    def would_be_lost(session: Session) -> bool:
        if session.version == 1:
            return session.prompted and not can_revive
        return bool(session.watchers)  # an ACP v2 client must resume its session itself

    return list(filter(would_be_lost, board.live_on(run)))


def would_lose_something(board: Board, run: Run) -> bool:
    return bool(background_work(board, run) or _sessions_that_would_be_lost(board, run))


def stop(board: Board, run: Run, reason: str) -> None:
    """Stop it, and say in its sessions what that costs."""
    if run.state == "stopping":
        return
    work = background_work(board, run)
    lost = _sessions_that_would_be_lost(board, run)
    for session in board.live_on(run):
        costs = [f"That ended its background work: {work}."] if work and session.prompted else []
        if session in lost:
            costs.append("This session cannot come back by itself.")
        if costs:
            board.record_notice(session, f"The agent was stopped, as {reason}. {' '.join(costs)}")
    runs.stop(board, run, reason)


# The owner's limits on unwatched work


def _allowed_unattended(board: Board, agent_id: str) -> float:
    agent = board.rules.server.agent(agent_id)
    if agent is None or agent.on_client_exit == "cancel":
        return 0.0
    return agent.max_unattended or float("inf")


def _limit_unattended_work(board: Board, session: Session) -> None:
    allowed = _allowed_unattended(board, session.agent)
    waits_for_a_person = allowed and board.questions_in(session)
    if session.watchers or not session.working or waits_for_a_person:
        session.unattended_at = 0.0
        return
    if not session.unattended_at:
        session.unattended_at = board.now
        board.report(events.TurnUnattended(session))
    if board.now - session.unattended_at >= allowed and not session.cancelled_at:
        setting = "max_unattended" if allowed else "on_client_exit"
        board.record_notice(session, f"No client watched this turn, so `{setting}` cancelled it.")
        turns.cancel(board, session)
        session.cancelled_at = board.now  # also for background work, which a client's cancel spares


def _limit_background_work(board: Board, run: Run, links: list[Link]) -> None:
    if not links:
        allowed = _allowed_unattended(board, run.agent)
        _stop_after(board, run, allowed, "its clients had quit and its settings allow no more")
