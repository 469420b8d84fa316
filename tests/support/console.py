"""Chromium, and the steps that the console's tests are written in."""

import contextlib
import re

from playwright.sync_api import expect, sync_playwright

from load import programs
from tests.support.services import required

PATIENCE_MS = 90_000
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@contextlib.contextmanager
def open_browser():
    """Not for long: Playwright runs an event loop, beside which asyncio.run fails."""
    with required():
        chromium = programs.find("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


def sign_in(page, key, route=""):
    page.goto(f"console#/{route}")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def figure(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def confirm(page, verb, fields=()):
    """Fill in the open dialog, and wait until the server has taken it."""
    dialog = page.get_by_role("dialog").filter(has=page.get_by_role("button", name=verb))
    for label, value in dict(fields).items():
        dialog.get_by_label(label).fill(value)
    press(dialog, verb)
    expect(dialog).to_have_count(0)


def read_secret(page):
    secret = page.locator("dialog pre").inner_text()
    press(page, "Done")
    return secret


def choose_folder(page, folder, summary=r"\d+ files|no weights"):
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a folder")
    chooser.value.set_files(folder)
    expect(page.locator(".drop")).to_contain_text(re.compile(summary))


def say(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def assert_no_markup(page):
    expect(page.locator("body b, img[src=x]")).to_have_count(0)
