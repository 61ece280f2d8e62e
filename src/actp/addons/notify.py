"""Notifications, through Apprise: a question has waited, or a turn ended with nobody attached.

They name the agent and the host, and link to the chat page. They leave this machine, so they hold
nothing that was said in the session, not even its title.
"""

import logging
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from importlib.util import find_spec

from actp.addons.attention import Attention, News
from actp.doors.chat.address import chat_url
from actp.errors import install_extra
from actp.server.context import Context
from actp.server.feature import Feature
from actp.system.background import in_background

log = logging.getLogger(__name__)

THREAD_NAME = "actp-notify"
MAX_DELIVERIES = 16  # under way at once for each URL; past that, a service that hangs loses some
UNREADABLE = "Apprise cannot read %s; check it against Apprise's manual"
NOT_INSTALLED = f"a token has `notify`, but nothing is sent until you {install_extra('notify')}"


class Notifier:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._slots: dict[str, threading.Semaphore] = {}

    def announce(self, news: News) -> None:
        session = news.session
        for url in self._server.rules.notify_urls(session, time.time()):
            link = chat_url(self._server, agent=session.agent, session=session.client_session_id)
            slots = self._slots.setdefault(url, threading.Semaphore(MAX_DELIVERIES))
            if slots.acquire(blocking=False):
                # A daemon, so that a service which hangs cannot hold up a restart either.
                delivery = partial(_deliver, url, news.title, link, slots)
                threading.Thread(target=delivery, name=THREAD_NAME, daemon=True).start()
            else:
                log.warning("dropped a notification: %s is not answering", _service(url))


def _service(url: str) -> str:
    """All of a URL that may be logged: the rest is a secret."""
    scheme, found, _ = url.partition("://")
    return f"the {scheme}:// URL under `notify`" if found else "a URL under `notify`"


def unreadable(urls: Iterable[str]) -> list[str]:
    """A message for each that Apprise cannot use. Needs Apprise."""
    import apprise

    logging.getLogger("apprise").propagate = False  # its lines quote the URL
    bad = [url for url in urls if apprise.Apprise.instantiate(url) is None]
    return [UNREADABLE % _service(url) for url in bad]


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """Apprise, and the libraries under it, quote the URL in their lines."""
    return record.name == log.name or record.threadName != THREAD_NAME


def _deliver(url: str, title: str, link: str, slots: threading.Semaphore) -> None:
    try:
        import apprise

        # Not Apprise.notify: the interpreter would wait for that one's threads at exit.
        sender = apprise.Apprise.instantiate(url)
        if sender is None:
            log.warning(UNREADABLE, _service(url))
        elif not sender.notify(
            title=title, body=link or title, body_format=apprise.NotifyFormat.TEXT
        ):
            log.warning("a notification to %s failed; try it with `apprise -vv`", _service(url))
    except ImportError:
        log.warning(NOT_INSTALLED)
    except Exception as error:  # its message may hold the URL
        log.warning("a notification to %s failed: %s", _service(url), type(error).__name__)
    finally:
        slots.release()


@asynccontextmanager
async def _running(server: Context, attention: Attention) -> AsyncIterator[None]:
    logging.getLogger("apprise").propagate = False  # also from threads of its own
    for handler in logging.getLogger().handlers:
        handler.addFilter(_is_safe_to_log)
    if any(token.notify for token in server.rules.tokens.values()) and not find_spec("apprise"):
        log.warning(NOT_INSTALLED)
    async with in_background(attention.watch_questions()):
        yield


def feature(server: Context) -> Feature:
    attention = Attention(server, Notifier(server).announce)
    return Feature(listener=attention.observe, running=partial(_running, server, attention))
