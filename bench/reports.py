"""What people look at: statistics, history, and the console's list of hosts."""

import json
import time
from functools import partial

from crowds import CROWD
from figures import Figure, medians
from fleet import Fleet, memory_mb
from lab import Word, open_lab, run, stop, wait_for
from masters import succeeds
from peers import timed

JOBS, HOSTS = 10_000, 1_000


def refill(fleet: Fleet, how: str, *counts: int) -> None:
    run(*fleet.command("ping", "-w", "h1"))
    stop(fleet.master)
    run(CROWD, how, fleet.data / "master", *map(str, counts))
    fleet.master = fleet.start_master("master")
    wait_for("the master", lambda: succeeds(fleet.command("status")))


def stats(runs: int) -> list[Figure]:
    """`covey stats` over ten million results: 80 days, 200 zones and 50 users"""
    with open_lab(1, 0) as lab:
        fleet = Fleet(lab)
        refill(fleet, "history", JOBS, HOSTS)
        began, command = time.monotonic(), fleet.command("stats", "--since", "90d")

        def has_all() -> bool:
            time.sleep(1)
            return bool(json.loads(run(*command, "--json"))["total"]["results"] > JOBS * HOSTS)

        wait_for("the history to be rolled up", has_all, seconds=900)
        rolled = time.monotonic() - began
        times = medians(3 * runs, {"covey stats": lambda: timed([command])})
        return [
            Figure("covey stats, s", times["covey stats"], at_most=1),
            Figure("results rolled up a second", JOBS * HOSTS / rolled),
            Figure("master's peak memory, MB", memory_mb(fleet.master.pid, "VmHWM")),
        ]


def history(runs: int) -> list[Figure]:
    """`job list` and `audit list` over ten million results: a million jobs on 10 of 1,000 hosts"""
    with open_lab(1, 0) as lab:
        fleet = Fleet(lab)
        refill(fleet, "fill", HOSTS)
        refill(fleet, "jobs", 1_000_000, 10)
        searches = [
            "job list -w filled500",
            "job list -w filled500 --user user7 --since 60d --until 30d",
            "job list -w filled500 --state failed",
            "job list -w filled[1-500]",
            "job list --user user7 --until 70d",
            "job list --user user49 --state failed",
            "job list --state failed",
            "audit list -w filled500 --since 1d",
            "audit list -w filled500",
            "audit list --user user7 --since 31d --until 30d",
        ]
        commands = {search: fleet.command(*search.split(), "--json") for search in searches}
        for search, command in commands.items():
            if not run(*command):
                raise RuntimeError(f"{search} finds nothing")
        times = medians(runs, {search: partial(timed, [it]) for search, it in commands.items()})
    return [Figure(f"{search}, s", seconds, at_most=1) for search, seconds in times.items()]


def search(runs: int) -> list[Figure]:
    """The console's requests with 100,000 hosts, each by a new curl"""
    with open_lab(1, 0) as lab:
        fleet = Fleet(lab)
        refill(fleet, "fill", 100_000)
        token = run(*fleet.command("user", "token", "admin")).strip()
        curl: list[Word] = ["curl", "-sSf", "--noproxy", "*", "-o", "/dev/null"]
        curl += ["--cacert", fleet.data / "master/ca.pem", "--oauth2-bearer", token]
        paths = [
            "status",
            "topology",
            "hosts?limit=100&sort=host",
            "hosts?limit=100&sort=host&search=99999",
            "hosts?limit=100&sort=host&hosts=*7",
            "hosts?limit=100&sort=host&where=cpus%3E0",
        ]
        api = f"https://{lab.address('master')}:7441/v1"
        asks = {it: partial(timed, [lab.on("source", *curl, f"{api}/{it}")]) for it in paths}
        times = medians(3 * runs, {**asks})
    return [Figure(f"{path}, ms", 1000 * it, at_most=250) for path, it in times.items()]
