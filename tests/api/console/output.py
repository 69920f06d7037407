"""A job's output, on a fleet of 3 hosts."""

from pathlib import Path

from playwright.sync_api import expect
from tab import Tab, chromium, start, start_flow, wait_for_file


def name_silent_and_waiting_hosts(tab):
    job = start("h[1-3]", wait_for_file("quiet"), "-f", "2")
    tab.go(f"jobs/{job}", "h[1-2] running", "2 running, 1 waiting")
    expect(tab.page.locator(".open-hosts")).to_contain_text("h3 waiting")
    job = start_flow(f"exec -w h2 '{wait_for_file('quiet')}'")
    tab.go(f"jobs/{job}", "h2 running")
    Path("quiet").touch()
    tab.lacks("running")
    tab.shows("h2 (1)")


def fold_on_all_of_a_long_output(tab):
    # Only h3 differs, and only in a part that is not shown.
    middle = "if [ $COVEY_HOST = h3 ]; then echo B; else echo A; fi"
    job = start("h[1-3]", f"echo early error | rev >&2; seq 50000; {middle}; seq 50000")
    tab.go(f"jobs/{job}", "3 ok", "h[1-2] (2)", "h3 (1)", "characters are left out here")
    expect(tab.page.locator("pre.stderr")).to_have_text(["rorre ylrae"] * 2)
    expect(tab.page.locator("details .state.good")).to_have_count(2)
    tab.shoot("long")
    with tab.page.expect_download() as download:
        tab.button("Download stdout").last.click()
    numbers = "".join(f"{number}\n" for number in range(1, 50001))
    assert Path(download.value.path()).read_text() == f"{numbers}B\n{numbers}"


def mark_what_is_not_read(tab):
    """The console stops reading at 64 MiB. Here a stand-in for the master stops sooner."""
    job = start("h[1-2]", "echo same | rev")
    pattern = f"**/v1/jobs/{job}/events?output=true"
    tab.page.route(pattern, lambda it: it.continue_(url=it.request.url.replace("true", "false")))
    tab.go(f"jobs/{job}", "h1 (1)", "h2 (1)", "0 B of 5 B have been read here")
    tab.button("Read on").first.click()
    tab.shows("emas")
    tab.press("Read on")
    tab.shows("h[1-2] (2)")


def keep_the_readers_place(tab):
    steps = f"seq 100; {wait_for_file('1')}; seq 101 200; {wait_for_file('2')}; seq 201 50000"
    job = start("h1", f"{steps}; {wait_for_file('3')}; seq 50001 90000; {wait_for_file('4')}")
    tab.go(f"jobs/{job}")
    box = tab.page.locator("pre.stdout")
    expect(box).to_contain_text("100")
    Path("1").touch()
    expect(box).to_contain_text("200")
    assert box.evaluate("(it) => it.scrollHeight - it.scrollTop - it.clientHeight") < 2

    box.evaluate("(it) => { it.scrollTop = 300 }")
    box.evaluate("({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, 5)")
    Path("2").touch()
    # Whether the first cut already holds the box depends on how the output is split on its way.
    expect(tab.page.locator("pre.held").or_(box.filter(has_text="50000"))).to_be_visible()
    expect(box).to_contain_text("201")
    Path("3").touch()
    expect(tab.page.locator("pre.held")).to_be_visible()
    assert box.evaluate("(it) => [it.scrollTop, `${getSelection()}`]") == [300, "1\n2\n3"]
    box.evaluate("(it) => { getSelection().empty(); it.scrollTop = it.scrollHeight }")
    expect(box).to_contain_text("90000")
    Path("4").touch()


def show_every_try(tab):
    count = "echo x >>tries; echo try number $(wc -l <tries); [ $(wc -l <tries) = 3 ]"
    job = start_flow(f"retry 3 exec -w h1 '{count}'")
    tab.go(f"jobs/{job}", "try number 1", "try number 2", "try number 3")
    expect(tab.page.locator(".step > .state")).to_have_text(["failed", "failed", "ok"])
    tab.shoot("tries")


with chromium() as browser:
    admin = Tab(browser)
    name_silent_and_waiting_hosts(admin)
    fold_on_all_of_a_long_output(admin)
    mark_what_is_not_read(admin)
    keep_the_readers_place(admin)
    show_every_try(admin)
