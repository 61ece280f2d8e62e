"""The dashboard's page, as a person uses it."""

from playwright.sync_api import expect

from .waiting import wait_until

CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page, name)
    page.get_by_role("dialog").locator("[type=submit]").click()


def go(page, tab):
    page.get_by_role("navigation").get_by_role("link", name=tab).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(tab)


def copy(page, name):
    page.evaluate("navigator.clipboard.writeText('')")
    page.get_by_role("button", name=name, exact=True).first.click()
    return wait_until(lambda: page.evaluate("navigator.clipboard.readText()"), "the clipboard")
