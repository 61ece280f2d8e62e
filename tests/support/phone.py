"""The chat page, as a person with a phone uses it."""

from urllib.parse import urlencode

from playwright.sync_api import expect

_SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Phone:
    """Paired on creation, with `url` or else a code for the token `laptop`."""

    def __init__(self, browser, server, url=None, *, via=None, **options):
        self.page = browser.page(phone=True, reduced_motion="reduce", **options)
        url = url or server.admin("POST", "/pair?token=laptop").json()["url"]
        if via:
            url = url.replace(server.url, via.url)
        self.alert = self.page.get_by_role("alert")
        self.draft = self.page.get_by_label("Prompt")
        self.badge = self.page.locator("#badge")
        self.address = url.partition("#")[0]
        self.log, self.tail = self.page.locator("#log"), self.page.locator("#tail")
        self.page.goto(url)
        self.page.get_by_label("Device name").fill("Phone")
        self.tap("Pair")
        expect(self.page.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def tap(self, name):
        self.button(name).tap()

    def double_tap(self, name):
        """Two taps on one spot, whatever is there by the second."""
        expect(self.button(name)).to_be_enabled()
        self.button(name).scroll_into_view_if_needed()
        box = self.button(name).bounding_box()
        for _ in range(2):
            self.page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def reload(self):
        self.page.reload()
        self.wait_until_live()

    def open(self, session, agent="test"):
        self.page.goto(f"{self.address}#{urlencode({'agent': agent, 'session': session})}")
        self.wait_until_live()

    def wait_until_live(self):
        expect(self.page.locator("#session[data-live]")).to_be_attached()

    def start_session(self):
        self.tap("New session")
        self.tap("Start")
        self.wait_until_live()

    def back(self):
        self.page.get_by_role("link", name="Sessions", exact=True).tap()

    def prompt(self, text):
        self.page.get_by_label("Prompt").fill(text)
        self.tap("Send")

    def sleep(self):
        self.page.evaluate(_SET_HIDDEN, True)

    def wake(self):
        self.page.evaluate(_SET_HIDDEN, False)
