"""Masters that are lost, restarted, and kept at work."""

import json
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

from crowds import CROWD, start_clients
from figures import Figure
from fleet import Fleet, memory_mb
from lab import Lab, Process, Word, open_lab, read_line, run, stop, wait_for
from peers import timed

FOLLOWERS = {"second": [0], "third": [0]}
MILLION = 1_000_000
SOAK_MINUTES = 30
# So that history reaches its limit early in the soak.
SOAK_FLAGS = ["--keep-jobs", "2m", "--keep-audit", "2m"]
# The samples of each figure, by the minute.
Series = dict[str, dict[int, list[float]]]


def grow(fleet: Fleet) -> list[Process]:
    """Makes three masters of one."""
    token = run(*fleet.command("token", "create", "--role", "master", "--uses", "2")).strip()
    join = ["--join", fleet.lab.address("master"), "--token", token]
    followers = [fleet.start_master(machine, *join) for machine in FOLLOWERS]
    roles = fleet.command("cluster", "list", "--json")
    wait_for("the followers", lambda: run(*roles).count('"follower"') == len(followers), 600)
    return [fleet.master, *followers]


def succeeds(command: list[Word]) -> bool:
    return subprocess.run(command, check=False, capture_output=True).returncode == 0


def election(runs: int) -> list[Figure]:
    """The leader of three masters is killed, or unplugged, in a rollout to 8 hosts"""

    def after(fault: str) -> tuple[float, float]:
        with open_lab(8, 0, networks=FOLLOWERS) as lab:
            fleet = Fleet(lab)
            leader = grow(fleet)[0]
            words = fleet.exec("-a", "--batch", "2", "echo a; sleep 1; echo b")
            rollout = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
            lab.stack.callback(stop, rollout)
            first, began = read_line(rollout), time.monotonic()
            stop(leader) if fault == "killed" else lab.unplug("master")
            job = run(*fleet.exec("-a", "--detach", "true")).strip()
            accepted = time.monotonic() - began
            run(*fleet.command("job", "watch", "--quiet", job))
            ran = time.monotonic() - began
            lines = sorted([first, *(rollout.stdout or [])])
            if rollout.wait() or lines != sorted(f"{h}: {x}\n" for h in lab.hosts for x in "ab"):
                raise RuntimeError(f"the rollout went wrong: {lines}")
            return accepted, ran

    figures = []
    for fault in ("killed", "unplugged"):
        accepted, ran = zip(*(after(fault) for _ in range(3 * runs)), strict=True)
        figures += [
            Figure(f"{fault}: a job is accepted, median, s", median(accepted)),
            Figure(f"{fault}: the same, slowest, s", max(accepted), at_most=5),
            Figure(f"{fault}: all have run it, slowest, s", max(ran)),
        ]
    return figures


def restart(runs: int) -> list[Figure]:
    """A master with a million hosts and a million past jobs is killed and started again"""
    with open_lab(1, 0, networks=FOLLOWERS) as lab:
        fleet = Fleet(lab)
        run(*fleet.exec("-a", "true"))
        stop(fleet.master)
        run(CROWD, "fill", fleet.data / "master", str(MILLION))
        times = []
        for _ in range(runs):
            stop(fleet.master)
            os.sync()
            began, fleet.master = time.monotonic(), fleet.start_master("master")
            wait_for("a job", lambda: succeeds(fleet.exec("-w", "h1", "--detach", "true")))
            times.append(time.monotonic() - began)
        check_filled(fleet)
        memory, stored = memory_mb(fleet.master.pid, "VmRSS"), disk_mb(fleet.data / "master")
        began = time.monotonic()
        grow(fleet)
        grown, began = time.monotonic() - began, time.monotonic()
        stop(fleet.master)
        wait_for("a job", lambda: succeeds(fleet.exec("-w", "h1", "--detach", "true")))
        elected = time.monotonic() - began
        check_filled(fleet)
        return [
            Figure("until a job is accepted, slowest, s", max(times), at_most=10),
            Figure("master's memory, MB", memory),
            Figure("master's disk, MB", stored),
            Figure("two more masters have caught up, s", grown),
            Figure("then from the leader's death to a job, s", elected),
        ]


def check_filled(fleet: Fleet) -> None:
    last = run(*fleet.command("job", "list", "--json", "--limit", "100")).splitlines()
    if fleet.status("hosts") != MILLION + 1 or len(last) != 100:
        raise RuntimeError("the leader lacks the hosts or the jobs")


def disk_mb(folder: Path) -> float:
    """Files come and go while they are counted, which `du` takes for a failure."""
    counted = subprocess.run(["du", "-sb", folder], check=False, capture_output=True, text=True)
    return int(counted.stdout.split()[0]) / 1e6


def mixed_jobs(lab: Lab, fleet: Fleet) -> dict[str, list[Word]]:
    script = lab.folder / "script"
    script.write_text("#!/bin/sh\nseq 20000\n")
    copy = f"{lab.inbox('{host}')}/payload"
    return {
        "ping": fleet.command("ping", "--quiet", "-a"),
        "exec": fleet.exec("-a", "true"),
        "script": fleet.exec("-a", "--batch", "1,50%", "--script", str(script)),
        "push": fleet.command("push", "--quiet", "-a", lab.payload, copy),
        "pull": fleet.command("pull", "--quiet", "-a", copy, lab.folder / "pulled"),
    }


def mixed_workloads(lab: Lab, fleet: Fleet) -> Callable[[], dict[str, float]]:
    """Returns a round of a release by a sync, an update of a service, and a batch."""
    service = fleet.data / "app.toml"
    service.write_text(
        "name = 'app'\nhosts = 'h*'\ncount = 8\nupdate.healthy_for = '0s'\n"
        "[task.main]\nargv = ['sleep', '1000{version}']\ncpus = 0.01\n"
        "health = { command = 'true' }\n"
    )
    batch = fleet.data / "batch.toml"
    batch.write_text(
        "name = 'batch'\nkind = 'batch'\nhosts = 'h*'\ncount = 16\n"
        "[task.main]\ncommand = 'echo $COVEY_INDEX'\ncpus = 0.01\n"
    )
    versions = count(1)

    def publish(version: int) -> float:
        put = timed([fleet.command("artifact", "put", "--quiet", f"app:{version}", lab.payload)])
        return put + timed([fleet.command("artifact", "tag", f"app:{version}", "prod")])

    def one_round() -> dict[str, float]:
        version = next(versions)
        seconds = {
            "release": publish(version) + timed([fleet.command("sync", "wait", "app")]),
            "update": timed(
                [fleet.command("deploy", "--json", service, "--param", f"version={version}")]
            ),
            "batch": timed([fleet.command("deploy", "--json", batch, "--restart")]),
        }
        run(*fleet.command("artifact", "remove", f"app:{version - 1}"))
        return seconds

    publish(0)
    dest = f"{lab.inbox('{host}')}/synced"
    run(*fleet.command("sync", "add", "app", "-a", "artifact://app:prod", dest, "--every", "10s"))
    return one_round


def show_fives(name: str, minutes: dict[int, list[float]]) -> list[float]:
    """The median of each 5 minutes."""
    fives = [
        median(it for m in range(at, at + 5) for it in minutes[m])
        for at in range(0, SOAK_MINUTES, 5)
    ]
    print(f"  {name + ', each 5 minutes':<44}", *(f"{it:.0f}" for it in fives))
    return fives


def soak(_: int) -> list[Figure]:
    """30 minutes of jobs, syncs, services and batches, on three masters, a relay and 7 hosts"""
    with open_lab(8, 4 << 20, networks=FOLLOWERS) as lab:
        flags = dict.fromkeys(("master", *FOLLOWERS), SOAK_FLAGS)
        flags |= dict.fromkeys(lab.hosts, ["--resource", "cpus=4", "--resource", "memory=4GB"])
        fleet = Fleet(lab, flags, zones="[zone.a]\nrelays = 'h5'\nhosts = 'h[6-8]'")
        leader, *followers = grow(fleet)
        parts = {"leader": [leader], "followers": followers, "agents": fleet.agents}
        jobs, workloads, rounds = mixed_jobs(lab, fleet), mixed_workloads(lab, fleet), 0
        clients = start_clients(fleet, 60 * SOAK_MINUTES, ["h1"])
        samples: Series = defaultdict(lambda: defaultdict(list))
        beside: Series = defaultdict(lambda: defaultdict(list))
        began = time.monotonic()
        while (minute := int(time.monotonic() - began) // 60) < SOAK_MINUTES:
            lab.make_payload(4 << 20)
            for kind, command in jobs.items():
                samples[f"{kind}, ms"][minute].append(1000 * timed([command]))
            for kind, seconds in workloads().items():
                samples[f"{kind}, ms"][minute].append(1000 * seconds)
            for part, daemons in parts.items():
                memory = max(memory_mb(it.pid, "VmRSS") for it in daemons)
                descriptors = max(len(os.listdir(f"/proc/{it.pid}/fd")) for it in daemons)
                samples[f"{part}, MB"][minute].append(memory)
                samples[f"{part}, descriptors"][minute].append(descriptors)
            # These tell a slower machine, or which agent has grown.
            yardstick = timed([["b3sum", "--num-threads=1", lab.payload]])
            beside["b3sum of the payload, us"][minute].append(1e6 * yardstick)
            for host, agent in zip(lab.hosts, fleet.agents, strict=True):
                beside[f"{host}'s heap, MB"][minute].append(memory_mb(agent.pid, "RssAnon"))
            samples["leader's disk, MB"][minute].append(disk_mb(fleet.data / "master"))
            rounds += 1
        total = rounds * len(jobs) + json.loads(read_line(clients))["jobs"]
        # Tasks would outlive the fleet.
        run(*fleet.command("workload", "stop", "app"))

    lasts = {name: show_fives(name, minutes)[-1] for name, minutes in beside.items()}
    figures = [
        Figure("jobs", total),
        Figure("releases, updates and batches, of each", rounds),
        Figure("the relay's heap, MB", lasts["h5's heap, MB"], at_most=25),
    ]
    for name, minutes in samples.items():
        fives = show_fives(name, minutes)
        limit = 1.1 if name.split(",")[0] in parts else 1.25
        figures.append(
            Figure(f"{name}: minutes 26-30 / 11-15", fives[-1] / fives[2], at_most=limit)
        )
    return figures
