"""Batch work on the machines of production."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from figures import Figure, medians
from fleet import BINARIES, Fleet
from lab import Lab, Word, open_lab, run, stop, wait_for
from nomad import Nomad
from peers import timed
from services import HTTP_PEER, deploy, remove

CORES = len(os.sched_getaffinity(0))
# The one that a sandbox can see.
PYTHON = "/usr/bin/python3"
SPIN = "while :; do :; done"
RISES = 50
# On each request, it fills memory as fast as it can, and answers with how long that took.
RISING_SERVER = """
import os, socket, time
for_requests = socket.create_server(("", int(os.environ["COVEY_PORT_RISE"])))
while True:
    with for_requests.accept()[0] as connection:
        began = time.monotonic()
        held = b"x" * 480_000_000
        connection.sendall(str(time.monotonic() - began).encode())
        time.sleep(0.3)
        del held
"""
ASK = "import socket, sys; print(socket.create_connection(sys.argv[1:]).makefile().read() or 'nan')"


def fleet_with(lab: Lab, *flags: str) -> Fleet:
    return Fleet(lab, {host: list(flags) for host in lab.hosts})


def batch(fleet: Fleet, count: int, script: str, *flags: str) -> list[Word]:
    return fleet.command("batch", "-a", "--json", "--count", str(count), *flags, "--", script)


def instances(fleet: Fleet, name: str) -> list[dict[str, Any]]:
    lines = run(*fleet.command("workload", "show", name, "--json")).splitlines()
    return [json.loads(line) for line in lines]


def wait_until_running(fleet: Fleet, name: str, count: int) -> None:
    def are_running() -> bool:
        return sum(it["state"] == "running" for it in instances(fleet, name)) >= count

    wait_for(f"{count} instances of {name}", are_running)


def address_of(fleet: Fleet, port: str) -> list[str]:
    endpoint = json.loads(run(*fleet.command("endpoints", "app", "--json")))
    return [endpoint["ip"], str(endpoint["ports"][port])]


@contextmanager
def background_batch(fleet: Fleet, count: int, script: str, *flags: str) -> Iterator[None]:
    run(*batch(fleet, count, script, "--name", "filler", "--detach", *flags))
    try:
        yield
    finally:
        remove(fleet, "filler")


def neighbours(runs: int) -> list[Figure]:
    """The p99 of Python's web server at 100 requests a second, with four busy loops to a core"""
    loops = 4 * CORES
    with open_lab(1, 0) as lab:
        fleet = fleet_with(lab, "--resource", f"cpus={CORES}", "--resource", "memory=1GB")
        server = f"echo 1 >version; exec {PYTHON} -m http.server $COVEY_PORT_HTTP 2>/dev/null"
        run(*deploy(fleet, 1, server, "ports = ['http']\nhealth.tcp = 'http'", cpus=1))
        address = address_of(fleet, "http")

        def alone() -> float:
            # The client stands for another machine, so it never waits for a core.
            client: list[Word] = ["chrt", "--fifo", "1", sys.executable, HTTP_PEER]
            return float(run(*lab.on("source", *client, "p99", *address)))

        def with_batch() -> float:
            with background_batch(fleet, loops, SPIN):
                wait_until_running(fleet, "filler", loops)
                return alone()

        def without_controls() -> float:
            spinners = [lab.start(lab.hosts[0], "sh", "-c", SPIN) for _ in range(loops)]
            p99 = alone()
            for spinner in spinners:
                stop(spinner)
            return p99

        contenders = {"alone": alone, "with a batch": with_batch, "bare loops": without_controls}
        p99 = medians(runs, contenders, "ms")
        remove(fleet)
    return [
        Figure("with a batch / alone", p99["with a batch"] / p99["alone"], at_most=1.25),
        Figure("without covey's controls / alone", p99["bare loops"] / p99["alone"]),
    ]


@contextmanager
def memory_cgroup(lab: Lab, limit_bytes: int) -> Iterator[None]:
    """The processes that are started within share this much memory, as if it were a machine's."""
    own = re.findall(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())[0]
    parent = Path("/sys/fs/cgroup/memory", own)
    folder = parent / f"covey-bench-{os.getpid()}"
    folder.mkdir()
    lab.stack.callback(remove_cgroup, folder)
    (folder / "memory.limit_in_bytes").write_text(str(limit_bytes))
    (folder / "cgroup.procs").write_text("0")
    yield
    (parent / "cgroup.procs").write_text("0")


def remove_cgroup(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def rises(_: int) -> list[Figure]:
    """Production's memory rises to its 500 MB 50 times, on a host of 640 MB that a batch fills"""
    if Path("/run/systemd/system").exists() or not Path("/sys/fs/cgroup/memory/tasks").exists():
        print("  skipped: it needs cgroups v1 without systemd, to stand for a small machine")
        return []
    with open_lab(1, 0) as lab:
        fleet = fleet_with(lab, "--resource", "memory=560MB", "--reclaim-after", "200ms")
        stop(fleet.agents[0])
        with memory_cgroup(lab, 640_000_000):
            fleet.start_agent(lab.hosts[0])
        wait_for("the agent", lambda: fleet.has_online(1))
        task = f"ports = ['rise']\nenv.PROGRAM = {json.dumps(RISING_SERVER)}"
        run(*deploy(fleet, 1, f'exec {PYTHON} -c "$PROGRAM"', task, "1s", memory="500MB"))
        address, seconds = address_of(fleet, "rise"), []
        hold = f"exec {PYTHON} -c \"import time; held = b'x' * 118_000_000; time.sleep(1e6)\""
        with background_batch(fleet, 4, hold, "--memory", "128MB", "--retries", "0"):
            for _rise in range(RISES):
                wait_until_running(fleet, "filler", 4)
                time.sleep(1)
                seconds.append(float(run(*lab.on("source", sys.executable, "-c", ASK, *address))))
            failed = sum(it["state"] == "failed" for it in instances(fleet, "filler"))
        killed = instances(fleet, "app")[0]["restarts"]
        remove(fleet)
    return [
        Figure("the slowest rise, s", max(seconds), at_most=1),
        Figure("production tasks killed", killed, at_most=0),
        Figure("evictions that counted as failures", failed, at_most=0),
    ]


def preemption(runs: int) -> list[Figure]:
    """A deploy on 4 hosts that are full of batch work, which ignores TERM for its 2 s"""
    with open_lab(4, 0) as lab:
        fleet = fleet_with(lab, "--resource", "cpus=4", "--resource", "memory=4GB")
        deaf = "trap '' TERM; exec sleep 100000"

        def until_it_runs() -> float:
            wait_until_running(fleet, "filler", 16)
            time.sleep(0.5)
            seconds = timed([deploy(fleet, 4, "exec sleep 100000", cpus=3)])
            remove(fleet)
            return seconds

        with background_batch(fleet, 16, deaf, "--cpus", "1", "--stop-within", "2s"):
            seconds = medians(runs, {"until it runs": until_it_runs})["until it runs"]
    return [Figure("after stop_within, s", seconds - 2, at_least=0, at_most=1)]


def batches(runs: int) -> list[Figure]:
    """2,000 instances of `true` on 8 hosts, beside `xargs -P` and 200 in a batch of Nomad's"""
    count, nomads_count = 2000, 200
    with open_lab(8, 0) as lab:
        fleet = fleet_with(lab, "--resource", f"cpus={CORES}")
        xargs: list[Word] = ["sh", "-c", f"seq {count} | xargs -P {CORES} -n 1 /bin/sh -c true"]
        contenders = {
            "covey": lambda: count / timed([batch(fleet, count, "true")]),
            "xargs": lambda: count / timed([xargs]),
        }
        rates = medians(runs, contenders, "a second")
        # Its idle clients would take from Covey's cores, so it has its turn afterwards.
        nomad = Nomad(lab)
        contenders = {"nomad": lambda: nomads_count / nomad.time_batch(nomads_count, "true")}
        rates |= medians(1, contenders, "a second")
    return [
        Figure("covey's rate / nomad's", rates["covey"] / rates["nomad"], at_least=10),
        Figure("covey's rate / xargs's", rates["covey"] / rates["xargs"]),
    ]


def sandbox(runs: int) -> list[Figure]:
    """200 instances of `true`, one after another, with the sandbox and without"""
    count = 200
    with open_lab(1, 0) as lab:
        fleet = fleet_with(lab, "--resource", "cpus=1")

        def each_ms(*flags: str) -> float:
            return timed([batch(fleet, count, "true", "--cpus", "1", *flags)]) / count * 1000

        contenders = {"sandboxed": each_ms, "bare": lambda: each_ms("--isolation", "none")}
        each = medians(runs, contenders, "ms")
    return [Figure("what the sandbox adds, ms", each["sandboxed"] - each["bare"], at_most=10)]


def lending(_: int) -> list[Figure]:
    """Simulated: the machines that the usage series in $GCD_VMS and batch work need"""
    if "GCD_VMS" not in os.environ:
        print("  skipped: GCD_VMS does not name the trace's folder")
        return []
    outcomes = json.loads(run(BINARIES / "covey-sim", "share", os.environ["GCD_VMS"]))
    figures = []
    for batch_memory in ("as_in_borg", "as_the_machines"):
        it = outcomes[batch_memory]
        figures += [
            Figure(f"machines apart, memory {batch_memory}", it["apart"]),
            Figure("  / shared", it["apart"] / it["shared"], at_least=1.2),
            Figure("  batch evicted an hour, %", it["evictions_per_hour"] * 100, at_most=1),
        ]
    return figures
