"""What a key proxy is told at its start, and how it counts the tokens in a model's answer."""

from typing import Any

import msgspec

from actp.wire.jsontext import dig

MAX_EVENT_BYTES = 8 << 20  # a longer event or body passes, but is not read
BYTES_PER_TOKEN = 4  # to estimate an answer that states no count

_USAGE_PATHS = (("usage",), ("message", "usage"), ("response", "usage"), ("usageMetadata",))
_TOTALS = ("total_tokens", "totalTokenCount")
# Anthropic states no total, and these parts do not overlap.
_PARTS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Route(msgspec.Struct, kw_only=True):
    placeholder: str  # what the agent presents in place of the key; only its run knows it
    base_url: str
    headers: dict[str, str]  # the key, and whatever else the owner's settings add
    query: dict[str, str]
    secrets: list[str]  # removed from the provider's errors, which may quote them
    # Patterns for `METHOD /path`, where the path follows `base_url`.
    paid_requests: str
    free_requests: str
    meter: str  # the file that counts the day's tokens
    environment: dict[str, str]  # the owner's outgoing proxy and certificate authorities


class TokenCounter:
    """Reads one answer, which is server-sent events or a JSON document."""

    def __init__(self, *, events: bool) -> None:
        self._events = events
        self._pending = bytearray()
        self._counts: dict[str, int] = {}
        self._size = 0

    @property
    def tokens(self) -> int:
        """As stated so far. It never falls."""
        totals = [self._counts[name] for name in _TOTALS if name in self._counts]
        return max(totals, default=sum(self._counts.get(name, 0) for name in _PARTS))

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        self._pending += data
        if self._events and b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and b'"usage' in line:
                    self._read(dig(bytes(line.removeprefix(b"data:"))))
        if len(self._pending) > MAX_EVENT_BYTES:
            self._pending.clear()

    def finish(self, request_bytes: int) -> int:
        """The final count. Hanging up before it is stated must not make an answer free."""
        if not self._events:
            document = dig(bytes(self._pending))
            parts = document if isinstance(document, list) else [document]
            for part in parts:
                self._read(part)
        return self.tokens if self._counts else (request_bytes + self._size) // BYTES_PER_TOKEN

    def _read(self, event: Any) -> None:
        if not isinstance(event, dict):
            return
        for path in _USAGE_PATHS:
            for name in (*_TOTALS, *_PARTS):
                if type(count := dig(event, *path, name)) is int:
                    self._counts[name] = max(count, self._counts.get(name, 0))
