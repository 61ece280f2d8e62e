"""`/metrics`, for Prometheus. Labels name agents and kinds, never users, folders or sessions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiohttp import web

from actp.config.tokens import Token
from actp.core import events
from actp.errors import Refused
from actp.server.auth import Routes
from actp.server.context import Context, context, token_of
from actp.server.feature import Feature

if TYPE_CHECKING:
    from prometheus_client import Metric

routes = Routes()

Values = Mapping[tuple[str, ...], float]  # by the values of the labels
STOP_REASONS = ("end_turn", "cancelled", "refusal", "max_tokens", "max_turn_requests")


@dataclass(frozen=True)
class Family:
    name: str  # without `actp_`. One that ends in `_total` is a counter.
    help: str
    labels: tuple[str, ...]
    values: Values


class _Collector:
    def __init__(self, families: Iterable[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for family in self._families:
            kind = CounterMetricFamily if family.name.endswith("_total") else GaugeMetricFamily
            metric = kind(f"actp_{family.name}", family.help, labels=family.labels)
            for labels, value in family.values.items():
                metric.add_metric(labels, value)
            yield metric


def check_allowed(enabled: bool, token: Token, how_to_enable: str) -> None:
    """Raises Refused."""
    if not enabled:
        raise Refused(404, "not_found", f"metrics are off; {how_to_enable}")
    if token.sandboxed:
        raise Refused(403, "forbidden", "metrics cover every user, so use a token with no sandbox")


def response(families: Iterable[Family]) -> web.Response:
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    body = generate_latest(_Collector(families))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


class Counts:
    """What has happened since the server started."""

    def __init__(self) -> None:
        self.links: Counter[tuple[str, ...]] = Counter()
        self.resumes: Counter[tuple[str, ...]] = Counter()
        self.turns: Counter[tuple[str, ...]] = Counter()
        self.answers: Counter[tuple[str, ...]] = Counter()
        self.refusals: Counter[tuple[str, ...]] = Counter()
        self.exits: Counter[tuple[str, ...]] = Counter()

    def observe(self, event: events.Event) -> None:
        match event:
            case events.LinkOpened(link=link):
                self.links[link.agent,] += 1
            case events.LinkResumed(link=link):
                self.resumes[link.agent,] += 1
            case events.TurnEnded(session=session):
                outcome = session.last_turn.outcome if session.last_turn else None
                reason = outcome.stop_reason if outcome else ""
                self.turns[session.agent, reason if reason in STOP_REASONS else "error"] += 1
            case events.PermissionAnswered(who=who):
                self.answers[who["by"],] += 1
            case events.RequestRefused(kind=kind):
                self.refusals[kind,] += 1
            case events.AgentExited(agent=agent):
                self.exits[agent,] += 1

    def families(self) -> list[Family]:
        agent = ("agent",)
        return [
            Family("links_opened_total", "Links opened.", agent, self.links),
            Family("links_resumed_total", "Links resumed on a new socket.", agent, self.resumes),
            Family("turns_total", "Turns ended.", ("agent", "outcome"), self.turns),
            Family("permissions_total", "Permission requests answered.", ("by",), self.answers),
            Family("refusals_total", "Messages that policy refused.", ("kind",), self.refusals),
            Family("agent_exits_total", "Agent processes that ended.", agent, self.exits),
        ]


COUNTS = web.AppKey("metrics", Counts)


def _gauges(server: Context) -> list[Family]:
    status = server.status.describe(server.url)
    by_state = ("agent", "state")

    def count(key: str, labels: tuple[str, ...]) -> Values:
        return Counter(tuple(row[label] for label in labels) for row in status[key])

    sessions = server.sessions
    live = Counter((session.agent, sessions.state(session)) for session in sessions.live(None))
    backlog = sum(link["backlogBytes"] for link in status["links"])
    return [
        Family("info", "The server's version.", ("version",), {(status["version"],): 1}),
        Family("start_time_seconds", "When the server started.", (), {(): status["startedAt"]}),
        Family("problem", "1 if `actp status` shows a problem.", (), {(): bool(status["problem"])}),
        Family("links", "Links.", by_state, count("links", by_state)),
        Family("runs", "Agent processes.", by_state, count("runs", by_state)),
        Family("sessions", "Live sessions.", by_state, dict(live.items())),
        Family("questions", "Open questions.", ("agent",), count("questions", ("agent",))),
        Family("backlog_bytes", "Output that waits for clients.", (), {(): backlog}),
    ]


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    server = context(request)
    check_allowed(server.settings.metrics, token_of(request), "set `metrics: true` under `server`")
    return response([*_gauges(server), *request.config_dict[COUNTS].families()])


def feature() -> Feature:
    counts = Counts()
    return Feature(routes=[routes], state={COUNTS: counts}, listener=counts.observe)
