"""Drives the console. Usage, in a test fleet's folder: console.py COVEY CHROMIUM SCREENSHOTS"""

import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

COVEY, CHROMIUM, SCREENSHOTS = sys.argv[1:]
MARKUP = "<img src=x onerror=alert(1)>"


def covey(*words, user="master/admin"):
    command = [COVEY, "--profile", f"{user}.toml", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Tab:
    """A browser of its own, which has opened this link."""

    def __init__(self, browser, link):
        size = {"width": 1200, "height": 720}
        self.page = browser.new_context(ignore_https_errors=True, viewport=size).new_page()
        self.origin, self.faults = link.split("#")[0], []
        self.page.on("pageerror", self.faults.append)
        self.page.on("request", self.note_request)
        self.page.on("dialog", self.note_dialog)
        self.page.goto(link)

    def note_request(self, request):
        if not request.url.startswith(self.origin):
            self.faults.append(request.url)

    def note_dialog(self, dialog):
        if dialog.type != "confirm":
            self.faults.append(dialog.message)
        dialog.accept()

    def go(self, path, *texts):
        self.page.goto(f"{self.origin}#/{path}")
        self.shows(*texts)

    def shows(self, *texts):
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text)
        assert self.page.locator("img").count() == 0
        assert not self.faults, self.faults

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def shoot(self, name):
        self.page.screenshot(path=Path(SCREENSHOTS, f"console-{name}.png"))


def watch_jobs(tab):
    command = "test $COVEY_HOST != h7 && echo healthy"
    job = covey("exec", "-w", "h[1-11]", "--detach", command)
    tab.go(f"jobs/{job}", "h[1-6,8-11] (10)", "healthy", "h7 (1)")
    tab.shoot("exec")
    tab.press("Retry")
    tab.shows("on 1 host")

    job = covey("run", "--detach", "flow")
    tab.go(f"jobs/{job}", "greet: ", "h[1-4] (4)", "Go on?")
    tab.shoot("flow")
    tab.press("Continue")
    expect(tab.page.locator(".bar .state")).to_have_text("ok")

    Path("h1").mkdir(exist_ok=True)
    Path("source").rename("h1/app")
    job = covey("push", "-w", "h[2-11]", "--detach", "--limit-rate", "1MB/s", "h1:app", "app")
    tab.go(f"jobs/{job}", "running")
    expect(tab.page.locator("canvas")).to_be_visible()
    tab.page.wait_for_timeout(3000)
    tab.shoot("push")
    tab.press("Cancel")
    tab.shows("cancelled")


def look_around(tab):
    tab.go("overview", "11 of 12", "dmz", "degraded", "echo healthy")
    tab.shoot("overview")
    tab.go("trends", "By zone", "h7")
    tab.shoot("trends")
    tab.go("hosts", "h12")
    tab.shoot("hosts")
    tab.page.get_by_role("searchbox").fill("h[2-4]")
    expect(tab.page.locator("tbody tr")).to_have_count(3)
    tab.go("alerts")
    expect(tab.page.locator("main section")).to_be_visible()


def keep_text_as_text(tab):
    covey("hosts", "label", "h1", f"note={MARKUP}")
    job = covey("exec", "-w", "h1", "--detach", f"echo '{MARKUP}' | tr x y")
    tab.go(f"jobs/{job}", MARKUP, MARKUP.replace("x", "y"))
    for path in ("hosts", "jobs", "audit"):
        tab.go(path, MARKUP)


def keep_to_rights(browser, admin):
    rights = ["--hosts", "h2", "--as", "*", "--can", "exec", "--needs-approval"]
    covey("user", "add", "ada", "--out", "ada.toml", *rights)
    ada = Tab(browser, covey("console", user="ada"))
    ada.shows("1 of 1", "No jobs.")
    ada.go("audit", "lacks the right")
    Path("check.sh").write_text(f"echo approved | rev # {MARKUP}\u202e\n")
    job = covey("exec", "-a", "--detach", "--script", "check.sh", user="ada")
    ada.go(f"jobs/{job}", "Waits for a second person", "h2: waiting for a second person")
    expect(ada.page.get_by_role("button", name="Approve")).to_have_count(0)
    admin.go("jobs", "Waits for a second person", f"echo approved | rev # {MARKUP}\\u{{202e}}")
    admin.press("Approve")
    ada.shows("devorppa")
    covey("user", "revoke", "ada")
    ada.shows("You are not logged in.")


expect.set_options(timeout=60_000)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])
    link = covey("console")
    admin = Tab(browser, link)
    admin.shows("Hosts online")
    assert "login" not in admin.page.url
    Tab(browser, link).shows("That link has been used")
    watch_jobs(admin)
    look_around(admin)
    keep_text_as_text(admin)
    keep_to_rights(browser, admin)
    admin.press("Log out")
    admin.shows("You are not logged in.")
