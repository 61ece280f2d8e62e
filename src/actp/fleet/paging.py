"""One page of the session list that a gateway joins from its hosts' lists.

Hosts' record ids cannot be compared, so a gateway's cursor holds the time of the last session
given, and how many sessions of exactly that time have been given.
"""

from dataclasses import dataclass

from actp.server.api import MAX_LIMIT
from actp.server.sessions import MAX_ID, Cursor, Query
from actp.wire.jsontext import Json


def _updated_at(row: Json) -> float:
    moment = row.get("updatedAt")
    return moment if isinstance(moment, int | float) else 0.0


@dataclass(frozen=True)
class JoinedPage:
    query: Query
    limit: int | None
    live: bool

    @property
    def _given(self) -> int:
        return self.query.after.id if self.query.after else 0

    def host_parameters(self) -> dict[str, str]:
        parameters = {
            "prefix": self.query.prefix,
            "title": self.query.title,
            "user": self.query.user,
        }
        if self.live:
            parameters["live"] = "true"
        if self.query.after:
            parameters["cursor"] = str(Cursor(self.query.after.updated_at, MAX_ID))
        # The extra row shows whether there is a next page.
        if self.limit and self._given + self.limit < MAX_LIMIT:
            parameters["limit"] = str(self._given + self.limit + 1)
        return {name: value for name, value in parameters.items() if value}

    def join(self, rows: list[Json]) -> Json:
        """`rows` has each host's list in turn. Sessions of one time keep that order."""
        rows = sorted(filter(self._matches, rows), key=_updated_at, reverse=True)
        given = self._given
        if after := self.query.after:
            given = min(given, sum(_updated_at(row) == after.updated_at for row in rows))
        if self.limit is None or len(rows) <= given + self.limit:
            return {"sessions": rows[given:]}
        rows = rows[: given + self.limit]
        last = _updated_at(rows[-1])
        cursor = Cursor(last, sum(_updated_at(row) == last for row in rows))
        return {"sessions": rows[given:], "nextCursor": str(cursor)}

    def _matches(self, row: Json) -> bool:
        """A 0.2.0 host ignores the filters."""
        query = self.query
        return (
            query.agent in ("", row["agent"])
            and query.user in ("", row.get("user"))
            and str(row.get("id")).startswith(query.prefix)
            and query.title in ("", row.get("titleGiven") and row.get("title"))
            and not (self.live and row.get("state") == "stopped")
            and (query.after is None or _updated_at(row) <= query.after.updated_at)
        )
