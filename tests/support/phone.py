"""The chat page, as a person with a phone uses it."""

from urllib.parse import urlencode

from playwright.sync_api import expect

_SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Phone:
    """Paired on creation, with `url` or else a code for the token `laptop`."""

    def __init__(self, browser, server, url=None, **options):
        self.page = browser.page(phone=True, reduced_motion="reduce", **options)
        url = url or server.admin("POST", "/pair?token=laptop").json()["url"]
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

    def open(self, session, agent="test"):
        self.page.goto(f"{self.address}#{urlencode({'agent': agent, 'session': session})}")
        self.wait_until_live()

    def wait_until_live(self):
        expect(self.page.locator("#tail:not([inert]) > [data-key=status]")).to_be_attached()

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
