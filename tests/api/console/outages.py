"""Logging in and out, and a master that does not answer, on a fleet of 1 host."""

import os
import signal

from playwright.sync_api import expect
from tab import MASTER_PID, Tab, chromium, covey

SESSION = "**/v1/console/session"


def fail_once(page):
    page.route(SESSION, lambda route: route.abort(), times=1)


def log_in(browser):
    link = covey("console")
    tab = Tab(browser, link, prepare=fail_once)
    tab.shows("You could not be logged in: the master does not answer.")
    tab.press("Try again")
    tab.shows("Hosts online")
    assert "login" not in tab.page.url
    Tab(browser, link).shows("That link has been used")
    return tab


def notice_a_frozen_master(tab):
    tab.go("overview", "1 of 1")
    os.kill(int(MASTER_PID), signal.SIGSTOP)
    try:
        expect(tab.page.get_by_role("alert")).to_contain_text(
            "the master does not answer. What is shown is from 20"
        )
        tab.shoot("stale")
    finally:
        os.kill(int(MASTER_PID), signal.SIGCONT)
    tab.lacks("out of date")


def log_out(tab):
    token = tab.page.evaluate("localStorage.getItem('covey-session')")

    def status():
        return tab.page.request.get(
            f"{tab.origin}v1/status", headers={"authorization": f"Bearer {token}"}
        ).status

    fail_once(tab.page)
    with tab.page.expect_event("dialog"):
        tab.press("Log out")
    assert tab.faults.pop() == "You are still logged in: the master does not answer."
    tab.shows("Hosts online")
    assert status() == 200
    tab.press("Log out")
    tab.shows("You are not logged in.")
    assert status() == 401


with chromium() as browser:
    admin = log_in(browser)
    notice_a_frozen_master(admin)
    log_out(admin)
