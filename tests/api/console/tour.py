"""The pages of a fleet of 12 hosts in three zones, of which h12 is offline."""

from datetime import datetime
from pathlib import Path

from playwright.sync_api import expect
from tab import Tab, chromium, covey, start

MARKUP = "<img src=x onerror=alert(1)>"


def watch_jobs(tab):
    job = start("h[1-11]", "test $COVEY_HOST != h7 && echo healthy")
    tab.go(f"jobs/{job}", "h[1-6,8-11] (10)", "healthy", "h7 (1)")
    tab.shoot("exec")

    Path("h1").mkdir(exist_ok=True)
    Path("source").rename("h1/app")
    push = covey("push", "-w", "h[2-11]", "--detach", "--limit-rate", "200kB/s", "h1:app", "app")
    tab.go(f"jobs/{push}", "running", " of 83.9 MB, at ", " left")
    expect(tab.page.locator("canvas")).to_be_visible()
    tab.shoot("push")
    tab.press("Cancel")
    tab.shows("cancelled")
    return job


def look_around(tab):
    tab.go("overview", "11 of 12", "dmz", "degraded", "echo healthy")
    tab.shoot("overview")
    tab.go("trends", "By zone", "h7")
    tab.shoot("trends")
    tab.go("hosts/h7", "east", "Facts", "kernel", "echo healthy", "1 failed")
    tab.shoot("host")


def sort_hosts(tab):
    names = [f"h{number}" for number in range(1, 13)]
    tab.go("hosts")
    tab.has_column("Host", names)
    tab.shoot("hosts")
    tab.press("Host")
    tab.has_column("Host", names[::-1])
    tab.press("State")
    tab.has_column("Host", names[-1:] + names[:-1])
    tab.search(" h[2-4] ")
    tab.has_column("Host", names[1:4])
    tab.page.reload()
    tab.has_column("Host", names[1:4])
    expect(tab.page.get_by_role("searchbox")).to_have_value("h[2-4]")


def search_history(tab, job):
    other = start("h1", "echo Zebra")
    today = datetime.now().astimezone().strftime("%Y-%m-%d")
    tab.go("jobs", job, other)
    for typed, found in [
        ("  zEBRA ", [other]),
        (job[:14], [job]),
        ("H7 healthy", [job]),
        (f"ADMIN zebra yesterday {today}", [other]),
        ("h[8-9] echo", [job]),
        ("2020-01-01", []),
    ]:
        tab.search(typed)
        tab.has_column("Job", found)
    tab.shows("No job matches.")
    tab.go(f"audit?search={other}+ZEBRA")
    tab.has_column("Job", [other])

    tab.go("alerts", "hosts_down")
    tab.search("H12")
    tab.has_column("Alert", ["hosts_down"])
    tab.search("nonesuch")
    tab.shows("Nothing matches “nonesuch”.")


def search_far_back(tab):
    """The master gives an empty page for each 20,000 records. Here a stand-in gives two."""
    empty_pages = [{"items": [], "next": "1000000"}] * 2
    tab.page.route(
        "**/v1/audit?*",
        lambda route: route.fulfill(json=empty_pages.pop()) if empty_pages else route.continue_(),
    )
    with tab.page.expect_request(lambda it: "after=1000000" in it.url):
        tab.go("audit?search=zebra", "Zebra")


def keep_text_as_text(tab):
    covey("hosts", "label", "h1", f"note={MARKUP}")
    job = start("h1", f"echo '{MARKUP}' | tr x y")
    tab.go(f"jobs/{job}", MARKUP, MARKUP.replace("x", "y"))
    for path in ("hosts", "hosts/h1", "jobs", "audit"):
        tab.go(path, MARKUP)


def fit_a_phone(tab):
    tab.page.set_viewport_size({"width": 375, "height": 700})
    for path in ("audit", "hosts", "jobs"):
        tab.go(path, MARKUP)
        widest = "(cells) => Math.max(...cells.map((it) => it.getBoundingClientRect().right))"
        assert tab.page.locator("td").evaluate_all(widest) <= 375, path
    tab.shoot("phone")


with chromium() as browser:
    admin = Tab(browser)
    first_job = watch_jobs(admin)
    look_around(admin)
    sort_hosts(admin)
    search_history(admin, first_job)
    search_far_back(admin)
    keep_text_as_text(admin)
    fit_a_phone(admin)
