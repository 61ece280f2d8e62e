"""What turns use, and the budget that is checked between them.

Each `Usage` is part of the step that reads the agent's report, so it counts exactly once.
"""

import math
import re
from typing import Any

from actp.config.budgets import explain_spent
from actp.core import events
from actp.core.board import Board
from actp.core.policy import Denied
from actp.core.records import Cost, Link, Session, Usage
from actp.wire.jsontext import Json, dig, objects, text, value

MAX_COUNT = 10**12  # a greater number is nonsense, and sums must fit the journal's integers
MAX_MODELS = 100
_CURRENCY = re.compile(r"[A-Z]{3}")  # ISO 4217


def admit_turn(board: Board, session: Session, link: Link) -> None:
    """Raises Denied if the link's token has nothing left for today."""
    token = board.grant(link).token
    if token.budget and (spent := board.spent_on_day(board.now)[token.account]) >= token.budget:
        raise Denied("budget_spent", explain_spent(token.budget, spent), budget=token.budget)
    run = board.runs[session.run]
    if run.sandbox is not None and (payer := board.rules.tokens.get(run.token)):
        spent = board.spent_on_day(board.now)[payer.account]
        board.report(events.SandboxTurnBegan(payer.account, payer.budget, spent))


def turn_ended(board: Board, session: Session, token: str, report: Any) -> None:
    """`report` is the agent's last word on the turn, if it had one."""
    usage = _new(board, session, token)
    usage.turns = 1
    for counts in _token_counts(report):
        sent = _count(counts, "inputTokens", "input_tokens")
        received = _count(counts, "outputTokens", "output_tokens")
        cached = _count(counts, "cachedReadTokens", "cachedInputTokens")
        cached += _count(counts, "cachedWriteTokens")
        usage.input_tokens += sent
        usage.output_tokens += received
        usage.total_tokens += _count(counts, "totalTokens") or sent + received + cached
    board.add_usage(usage)


def follow_cost(board: Board, session: Session, update: Any) -> None:
    """Agents state a session's cost so far, so each increase is recorded."""
    amount = dig(update, "cost", "amount")
    currency = text(update, "cost", "currency")
    if type(amount) not in (int, float) or not 0 <= amount <= MAX_COUNT:
        return
    if not _CURRENCY.fullmatch(currency):
        return
    before = session.cost if session.cost and session.cost.currency == currency else Cost(currency)
    same_run = before.run == session.run
    baseline = before.amount
    if amount < baseline:  # cleared, or a killed process had not saved its total
        baseline = before.at_start if not same_run and before.at_start <= amount else 0.0
    at_start = min(before.at_start, baseline) if same_run else baseline
    session.cost = Cost(currency, float(amount), session.run, at_start)
    if not math.isclose(amount, baseline):
        usage = _new(board, session, session.token)
        usage.cost = amount - baseline
        usage.currency = currency
        board.add_usage(usage)


def _new(board: Board, session: Session, token: str) -> Usage:
    holder = board.rules.tokens.get(token)
    return Usage(
        time=board.now,
        user=session.user,
        account=holder.account if holder else token,
        agent=session.agent,
        session=session.client_session_id,
    )


def _token_counts(report: Any) -> list[Json]:
    """The counts for each model include subagents and side calls, which ACP's `usage` omits."""
    report = value(report) if report else None
    if not isinstance(report, dict):
        return []
    found = [report.get("usage")]
    if "_meta" in report:
        models = objects(report, "_meta", "quota", "model_usage")[:MAX_MODELS]
        found = [model.get("token_count") for model in models] or found
    return [counts for counts in found if isinstance(counts, dict)]


def _count(counts: Json, *names: str) -> int:
    for name in names:
        count = counts.get(name)
        if type(count) is int and 0 < count <= MAX_COUNT:
            return count
    return 0
