"""What people look at: statistics, and the console's list of hosts."""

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
    run(*fleet.command("ping", "-a"))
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
            "hosts?limit=100",
            "hosts?limit=100&search=99999",
            "hosts?limit=100&hosts=*7",
            "hosts?limit=100&where=cpus%3E0",
        ]
        api = f"https://{lab.address('master')}:7441/v1"
        asks = {it: partial(timed, [lab.on("source", *curl, f"{api}/{it}")]) for it in paths}
        times = medians(3 * runs, {**asks})
    return [Figure(f"{path}, ms", 1000 * it, at_most=250) for path, it in times.items()]
