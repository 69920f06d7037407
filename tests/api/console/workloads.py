"""Artifacts, syncs, services, batches and quotas, on a fleet of 2 hosts that each offer 4 CPUs."""

from pathlib import Path

from tab import Tab, chromium, covey

SERVICE = """
name = "shop"
hosts = "h*"
count = 2
[task.server]
command = "echo serving {word}; exec sleep 1000"
cpus = 0.5
[update]
batch = 1
pause = "confirm"
healthy_for = "100ms"
"""


def publish(tab):
    Path("app").write_text("content")
    for version in ("9", "10"):
        covey("artifact", "put", f"app:{version}", "app")
    covey("artifact", "tag", "app:10", "prod")
    tab.go("artifacts?sort=Artifact", "prod", "Keepers")
    tab.has_column("Artifact", ["app:9", "app:10"])
    tab.shoot("artifacts")
    covey("sync", "add", "app", "-a", "artifact://app:prod", "app")
    tab.go("syncs", "2 of 2")
    tab.go("syncs/app", "Destination")
    tab.has_column("State", ["current"] * 2)
    tab.press("Pause")
    tab.shows("paused")
    tab.shoot("sync")


def update_and_roll_back(tab):
    Path("shop.toml").write_text(SERVICE)
    covey("deploy", "shop.toml", "--param", "word=apples")
    tab.go("workloads", "healthy", "2 of 2", "Requested", "Lent")
    tab.go("workloads/shop", "2 of 2 instances are healthy", "server: serving apples")
    covey("deploy", "shop.toml", "--param", "word=pears", "--detach")
    tab.shows("paused", "1 of 2 are done, at version 2", "server: serving pears")
    tab.shoot("workload")
    tab.press("Promote")
    tab.lacks("are done")
    tab.press("Roll back to 1")
    tab.shows("rollback to 1")
    tab.go("hosts/h1", "shop", "Offered")
    covey("workload", "stop", "shop")


def explain_a_queue(tab):
    covey("user", "add", "ada", "--out", "ada.toml", "--hosts", "h*", "--can", "audit")
    covey("quota", "set", "ada", "--priority", "batch", "--cpus", "3")
    covey("batch", "-a", "--name", "huge", "--count", "3", "--cpus", "5", "--detach", "--", "true")
    tab.go("batches", "0 CPUs of 3 CPUs")
    tab.has_column("Queued", ["3"])
    tab.shoot("batches")
    tab.go("workloads/huge", "Why instances wait", "2 hosts", "What would fit")
    tab.shoot("why")


with chromium() as browser:
    admin = Tab(browser)
    publish(admin)
    update_and_roll_back(admin)
    explain_a_queue(admin)
    auditor = Tab(browser, user="ada")
    auditor.go("workloads/huge", "3 queued", "Only admin and admins can see its instances")
    assert not auditor.refusals, auditor.refusals
