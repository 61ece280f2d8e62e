"""Real Chromium, driven by Playwright.

    with chromium() as browser:
        page = browser.page(phone=True)
        page.goto(url)
        expect(page.get_by_role("heading")).to_have_text("Sessions")

Leaving the block fails the test if a page threw, broke its content security policy, or asked for
anything that is not on loopback. Playwright runs an event loop in this thread for that long.
"""

from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from .programs import need

PATIENCE_MS = 30_000
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1200, "height": 800}}
# Chromium itself then reaches nothing but loopback, whatever a page or its own updater wants.
FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

expect.set_options(timeout=PATIENCE_MS)


class Browser:
    def __init__(self, browser):
        self._browser = browser
        self.faults = []

    def page(self, *, phone=False, dark=False, **options):
        """A page with cookies and storage of its own. `options` go to `new_context`."""
        context = self._browser.new_context(
            **(PHONE if phone else DESKTOP)
            | {"color_scheme": "dark" if dark else "light"}
            | options
        )
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: self.faults.append(str(error.error)))
        context.on("console", self._logged)
        context.on("request", self._requested)
        return context.new_page()

    def close_pages(self):
        """So that one browser can serve several tests. Fails as leaving the block does."""
        for context in self._browser.contexts:
            context.close()
        faults, self.faults = self.faults, []
        assert not faults

    def _logged(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _requested(self, request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            self.faults.append(f"asked for {request.url}")


@contextmanager
def chromium():
    path = str(need("chromium"))
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=FLAGS)
        browser = Browser(launched)
        try:
            yield browser
        finally:
            launched.close()
    assert not browser.faults
