"""What the console's tests share.

Each runs in a test fleet's folder, as: TEST.py COVEY CHROMIUM SCREENSHOTS MASTER_PID
"""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

COVEY, CHROMIUM, SCREENSHOTS, MASTER_PID = sys.argv[1:]
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


def covey(*words, user="master/admin", exits=0):
    command = [COVEY, "--profile", f"{user}.toml", *words]
    ended = subprocess.run(
        command, check=False, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert ended.returncode == exits, (words, ended.stderr)
    return ended.stdout.strip()


def start(hosts, command, *flags, user="master/admin"):
    return covey("exec", "-w", hosts, "--detach", *flags, command, user=user)


def start_flow(text):
    Path("flow").write_text(text)
    return covey("run", "--detach", "flow")


def wait_for_file(name):
    """A shell command that ends once the fleet's folder has this file, or is gone."""
    return f"until [ -e {Path(name).absolute()} -o ! -e {Path.cwd()} ]; do sleep 0.1; done"


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


class Tab:
    """A browser of its own, which has opened a link to the console."""

    def __init__(self, browser, link=None, user="master/admin", prepare=None):
        link = link or covey("console", user=user)
        size = {"width": 1200, "height": 720}
        self.page = browser.new_context(ignore_https_errors=True, viewport=size).new_page()
        self.page.set_default_timeout(TIMEOUT_MS)
        self.origin, self.faults, self.questions = link.split("#")[0], [], []
        self.refusals, self.agrees = [], True
        self.page.on("pageerror", self.faults.append)
        self.page.on("request", self.note_request)
        self.page.on("response", self.note_response)
        self.page.on("dialog", self.note_dialog)
        if prepare:
            prepare(self.page)
        self.page.goto(link)
        expect(self.page.locator("main")).to_be_visible()

    def note_request(self, request):
        if not request.url.startswith(self.origin):
            self.faults.append(request.url)

    def note_response(self, response):
        if response.status in (403, 404):
            self.refusals.append(response.url)

    def note_dialog(self, dialog):
        (self.questions if dialog.type == "confirm" else self.faults).append(dialog.message)
        if self.agrees:
            dialog.accept()
        else:
            dialog.dismiss()

    def go(self, path, *texts):
        self.page.goto(f"{self.origin}#/{path}")
        self.shows(*texts)

    def shows(self, *texts):
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text)
        assert self.page.locator("img").count() == 0
        assert not self.faults, self.faults

    def lacks(self, text):
        expect(self.page.locator("main")).not_to_contain_text(text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def search(self, text):
        self.page.get_by_role("searchbox").fill(text)

    def has_column(self, name, texts):
        expect(self.page.locator(f"td[data-label='{name}']")).to_have_text(texts)

    def wait_for_requests(self, pattern, count):
        """Lets the page poll this many times."""
        for _ in range(count):
            self.page.wait_for_event("response", lambda it: pattern in it.url)

    def shoot(self, name):
        self.page.screenshot(path=Path(SCREENSHOTS, f"console-{name}.png"), full_page=True)
