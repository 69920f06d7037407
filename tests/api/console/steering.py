"""Continuing, retrying, approving and rejecting, on a fleet of 3 hosts."""

from pathlib import Path

from playwright.sync_api import expect
from tab import Tab, chromium, covey, start, start_flow

MARKUP = "<img src=x onerror=alert(1)>"


def pass_one_gate_at_a_time(tab):
    job = start_flow('greet: exec -a echo hello\nconfirm "First?"\nconfirm "Second?"\nping -w h1')
    tab.go(f"jobs/{job}", "greet: ", "h[1-3] (3)", "First?")
    tab.shoot("flow")
    with tab.page.expect_request(lambda it: "/continue" in it.url) as sent:
        tab.button("Continue").dblclick()
    tab.shows("Second?")
    first = sent.value.url.split("pause=")[1]
    covey("job", "continue", job, "--pause", first, exits=2)
    assert "paused" in covey("job", "show", job).splitlines()[0]
    tab.wait_for_requests(f"/v1/jobs/{job}", 2)
    tab.press("Continue")
    expect(tab.page.locator(".bar .state")).to_have_text("ok")


def retry_once(tab):
    job = start("h[1-3]", f"[ $COVEY_HOST != h2 -o -e {Path('mended').absolute()} ]")
    tab.go(f"jobs/{job}", "2 ok, 1 failed")
    Path("mended").touch()
    tab.press("Retry")
    tab.shows(f"A retry of {job}", "on 1 host", "1 ok")
    assert tab.questions[-1] == "Run this job again on h2?"
    retry = tab.page.url.split("/")[-1]
    tab.go(f"jobs/{job}", f"Retried as {retry}")
    expect(tab.button("Retry")).to_have_count(0)

    job = start("h[1-3]", "false")
    covey("job", "watch", job, exits=1)
    covey("job", "retry", job, "-w", "h1", exits=1)
    tab.go(f"jobs/{job}", "Retried as")
    expect(tab.button("Retry")).to_be_visible()

    Path("secret").write_text("word")
    covey("exec", "-w", "h1", "--secret", "KEY=@secret", "false", exits=1)
    tab.go("jobs")
    tab.page.locator("td a").first.click()
    tab.shows("It cannot be retried here", "covey job retry")
    expect(tab.button("Retry")).to_have_count(0)


def review(browser):
    covey(
        "user",
        "add",
        "ada",
        "--out",
        "ada.toml",
        "--hosts",
        "h2",
        "--as",
        "*",
        "--can",
        "exec",
        "--needs-approval",
    )
    covey("user", "add", "bob", "--out", "bob.toml", "--hosts", "h2", "--can", "approve")
    ada, bob = Tab(browser, user="ada"), Tab(browser, user="bob")
    Path("check.sh").write_text(f"echo approved | rev # {MARKUP}\u202e\n")
    job = covey("exec", "-a", "--detach", "--script", "check.sh", user="ada")
    ada.go(f"jobs/{job}", "Waits for a second person", "h2 waiting for a second person")
    expect(ada.button("Approve")).to_have_count(0)
    bob.go(f"jobs/{job}", "Waits for a second person", f"echo approved | rev # {MARKUP}\\u{{202e}}")
    bob.press("Approve")
    bob.shows("no longer waits")
    ada.shows("devorppa")

    job = start("h2", "true", user="ada")
    bob.go("jobs", job)
    bob.agrees = False
    bob.press("Reject")
    assert bob.questions[-1].startswith(f"Reject {job}")
    assert job in covey("job", "pending")
    bob.agrees = True
    bob.press("Reject")
    ada.go(f"jobs/{job}", "rejected by bob")
    expect(ada.page.locator(".bar .state")).to_have_text("rejected")
    ada.lacks("skipped")
    assert not bob.refusals, bob.refusals
    return ada


def ask_once_whether_a_retry_is_over_quota(browser):
    covey("user", "add", "cy", "--out", "cy.toml", "--hosts", "h*", "--as", "*", "--can", "exec")
    job = start("h[1-2]", "false", user="cy")
    covey("user", "grant", "cy", "--max-tasks", "1")
    cy, probes = Tab(browser, user="cy"), []
    cy.page.on("request", lambda it: it.url.endswith("/retry") and probes.append(it))
    cy.go(f"jobs/{job}", "2 failed", "It cannot be retried here")
    cy.wait_for_requests(f"/v1/jobs/{job}", 3)
    assert len(probes) == 1

    # All of a browser's tabs share one session.
    cy.page.context.new_page().goto(covey("console"))
    expect(cy.page.locator("nav")).to_contain_text("admin")


def ask_for_nothing_forbidden(ada):
    for path, text in [
        ("overview", "1 of 1"),
        ("audit", "lacks the right"),
        ("artifacts", "No artifacts"),
    ]:
        ada.go(path, text)
    assert not ada.refusals, ada.refusals
    ada.page.clock.install()
    ada.go(f"jobs/{start('h1', 'true')}", "no job")
    for _ in range(3):
        ada.page.clock.run_for(60_000)
    ada.go("overview", "1 of 1")
    assert len(ada.refusals) == 1, ada.refusals
    covey("user", "revoke", "ada")
    ada.shows("You are not logged in.")


with chromium() as browser:
    admin = Tab(browser)
    pass_one_gate_at_a_time(admin)
    retry_once(admin)
    ask_once_whether_a_retry_is_over_quota(browser)
    ask_for_nothing_forbidden(review(browser))
