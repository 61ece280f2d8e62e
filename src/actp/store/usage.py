"""What turns have used, in a table that is never pruned."""

from collections.abc import Iterable, Iterator

import msgspec

from actp.core.records import Usage
from actp.store.journal import Journal, reading

PAGE_ROWS = 2000  # summed in one query, so that a report never holds traffic up

_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS usage (
    key INTEGER PRIMARY KEY, time REAL, user TEXT, account TEXT, agent TEXT, session TEXT,
    turns, input_tokens, output_tokens, total_tokens, cost REAL, currency TEXT
);
CREATE INDEX IF NOT EXISTS usage_time ON usage (time);
CREATE INDEX IF NOT EXISTS usage_user ON usage (user);
CREATE INDEX IF NOT EXISTS usage_session ON usage (session);
COMMIT;
"""
_COLUMNS = Usage.__struct_fields__
_PUT = f"INSERT INTO usage ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_SUMS = """
SELECT max(key), max(time), user, account, agent, session, sum(turns), sum(input_tokens),
    sum(output_tokens), sum(total_tokens), total(cost), currency
FROM (SELECT * FROM usage {} ORDER BY key LIMIT {})
GROUP BY user, account, agent, session, currency
"""


class UsageJournal(Journal):
    def _prepare(self, path: str) -> None:
        super()._prepare(path)
        self._db.executescript(_SCHEMA)

    def put_usage(self, usage: Iterable[Usage]) -> None:
        self._db.executemany(_PUT, map(msgspec.structs.astuple, usage))

    def tokens_by_account(self, since: float) -> dict[str, int]:
        query = (
            "SELECT account, sum(total_tokens) FROM usage INDEXED BY usage_time "
            "WHERE time >= ? GROUP BY account"
        )
        with reading():
            return dict(self._run(query, (since,)))

    def usage_pages(self, since: float, user: str, session: str) -> Iterator[list[Usage]]:
        """Partial sums. An empty filter matches all. The journal may be written in between."""
        filters = {name: item for name, item in (("user", user), ("session", session)) if item}
        tests = ["key > ?", "time >= ?", *(f"{name} = ?" for name in filters)]
        index = f"INDEXED BY usage_{[*filters][-1]}" if filters else "NOT INDEXED"
        query = _SUMS.format(f"{index} WHERE {' AND '.join(tests)}", PAGE_ROWS)
        after = 0
        while True:
            with reading():
                rows = self._run(query, (after, since, *filters.values())).fetchall()
            if not rows:
                return
            after = max(row[0] for row in rows)
            yield [Usage(**dict(zip(_COLUMNS, row[1:], strict=True))) for row in rows]
