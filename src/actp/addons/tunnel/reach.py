"""Whether the server answers at its public URL."""

from urllib.parse import urlsplit

import aiohttp

from actp.wire.jsontext import dig

TIMEOUT_SECONDS = 10.0
RESOLVER_SECONDS = 3.0
LONGEST_ANSWER_BYTES = 4096
RESOLVER = "https://1.1.1.1/dns-query"
NO_SUCH_NAME = 3  # DNS's NXDOMAIN


async def problem(url: str, *, new_name: bool) -> str:
    """Why the URL does not answer, or "" if it does."""
    timeout = aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
        if new_name and await _unpublished(session, urlsplit(url).hostname or ""):
            return "its name is not in the DNS yet"
        try:
            async with session.get(f"{url}/health", allow_redirects=False) as answer:
                body = await answer.content.read(LONGEST_ANSWER_BYTES)
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or f"no answer in {TIMEOUT_SECONDS:.0f} s"
    return "" if dig(body, "ok") is True else f"something else answers, with HTTP {answer.status}"


async def _unpublished(session: aiohttp.ClientSession, host: str) -> bool:
    """Asks Cloudflare's resolver, since this machine's would remember "not found" for long."""
    try:
        async with session.get(
            RESOLVER,
            params={"name": host, "type": "A"},
            headers={"Accept": "application/dns-json"},
            timeout=aiohttp.ClientTimeout(RESOLVER_SECONDS),
        ) as answer:
            body = await answer.content.read(LONGEST_ANSWER_BYTES)
    except (aiohttp.ClientError, TimeoutError):
        return False
    return bool(dig(body, "Status") == NO_SUCH_NAME)
