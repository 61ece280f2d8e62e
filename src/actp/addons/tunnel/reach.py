"""Whether the server answers at its public URL."""

import asyncio
from collections.abc import Mapping
from urllib.parse import urlencode, urlsplit

from actp.errors import ActpError
from actp.net import http_client, tcp
from actp.system.background import off_loop
from actp.wire.jsontext import dig

TIMEOUT_SECONDS = 10.0
RESOLVER_SECONDS = 3.0
LONGEST_ANSWER_BYTES = 4096
RESOLVER = "https://1.1.1.1/dns-query"
NO_SUCH_NAME = 3  # DNS's NXDOMAIN


async def problem(url: str, *, new_name: bool) -> str:
    """Why the URL does not answer, or "" if it does."""
    if new_name and await _unpublished(urlsplit(url).hostname or ""):
        return "its name is not in the DNS yet"
    try:
        body = await _get(f"{url}/health", TIMEOUT_SECONDS)
    except http_client.StatusError as error:
        return f"something else answers, with HTTP {error.status}"
    except TimeoutError:
        return f"no answer in {TIMEOUT_SECONDS:.0f} s"
    except OSError as error:
        return tcp.describe(error)
    except ActpError as error:
        return str(error)
    return "" if dig(body, "ok") is True else "something else answers, with HTTP 200"


async def _unpublished(host: str) -> bool:
    """Asks Cloudflare's resolver, since this machine's would remember "not found" for long."""
    url = f"{RESOLVER}?{urlencode({'name': host, 'type': 'A'})}"
    try:
        body = await _get(url, RESOLVER_SECONDS, {"Accept": "application/dns-json"})
    except (OSError, ActpError):
        return False
    return bool(dig(body, "Status") == NO_SUCH_NAME)


async def _get(url: str, timeout: float, headers: Mapping[str, str] = {}) -> bytes:
    def get() -> bytes:
        with http_client.get(url, timeout, headers) as response:
            return response.read(LONGEST_ANSWER_BYTES)

    return await asyncio.wait_for(off_loop(get), timeout)
