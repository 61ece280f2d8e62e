"""The server's signing key, and one subscription for each token, in `state/push.json`."""

import asyncio
import logging
from collections.abc import Collection
from pathlib import Path

import msgspec

from actp.addons.push import protocol
from actp.config.writing import write_private
from actp.errors import ActpError, Refused

log = logging.getLogger(__name__)

FILE = "push.json"


class Subscription(msgspec.Struct, frozen=True):
    endpoint: str
    key: str
    auth: str
    lapsed: bool = False  # the service has dropped it; the page renews it when next opened


class _Stored(msgspec.Struct):
    key: str = ""
    by_token: dict[str, Subscription] = {}  # by its hash, since a name can be given again


class Subscriptions:
    """The methods that change something raise Refused if it cannot be saved."""

    def __init__(self, state_dir: str) -> None:
        self._path = Path(state_dir, FILE)
        self._saving = asyncio.Lock()
        self._stored = self._read()

    def _read(self) -> _Stored:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            protocol.public_key(stored.key)
        except FileNotFoundError:
            return _Stored()
        except (OSError, ValueError) as error:
            log.warning("cannot read %s (%s); turn notifications on again", self._path, error)
            return _Stored()
        return stored

    def get(self, token_hash: str) -> Subscription | None:
        return self._stored.by_token.get(token_hash)

    async def key(self) -> str:
        """It is made at the first use."""
        async with self._saving:
            if not self._stored.key:
                await self._save(_Stored(protocol.new_key()))
        return self._stored.key

    async def put(
        self, token_hash: str, subscription: Subscription | None, in_force: Collection[str]
    ) -> None:
        """Also drops those of revoked tokens, and an older token's for the same browser."""
        key = await self.key()
        async with self._saving:
            endpoint = subscription and subscription.endpoint
            kept = {
                holder: each
                for holder, each in self._stored.by_token.items()
                if holder in in_force and holder != token_hash and each.endpoint != endpoint
            }
            if subscription:
                kept[token_hash] = subscription
            if kept != self._stored.by_token:
                await self._save(_Stored(key, kept))

    async def _save(self, stored: _Stored) -> None:
        try:
            await asyncio.to_thread(write_private, str(self._path), msgspec.json.encode(stored))
        except ActpError as error:
            raise Refused(503, "not_saved", f"The server {error}.") from None
        self._stored = stored
