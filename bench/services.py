"""Workloads, beside Nomad."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from artifacts import put, shape_all
from figures import Figure, medians
from fleet import BINARIES, COVEY, Fleet
from lab import Lab, Word, open_lab, read_line, run, wait_for
from nomad import NOMAD, Nomad
from peers import bare_copy, timed
from processor import processes_of
from simulations import simulate

HTTP_PEER = Path(__file__).parent / "http_peer.py"
TASKS = 96
ARTIFACT_BYTES = 100_000_000


def roomy_fleet(lab: Lab) -> Fleet:
    room = ["--resource", "cpus=100", "--resource", "memory=100GB"]
    return Fleet(lab, dict.fromkeys(lab.hosts, room))


def deploy(
    fleet: Fleet,
    count: int,
    script: str,
    more: str = "",
    proof: str = "0s",
    cpus: float = 0.01,
    memory: str = "256MB",
) -> list[Word]:
    """The command that deploys `app`. `more` has further keys of its task."""
    file = fleet.data / "app.toml"
    file.write_text(
        f"name = 'app'\nhosts = 'h*'\ncount = {count}\nupdate.healthy_for = '{proof}'\n"
        f"[task.main]\ncommand = {json.dumps(script)}\ncpus = {cpus}\nmemory = '{memory}'\n{more}"
    )
    return fleet.command("deploy", "--json", file)


def remove(fleet: Fleet, name: str = "app") -> None:
    for verb in ("stop", "remove"):
        run(*fleet.command("workload", verb, name))


def time_marks(lab: Lab, count: int, submit: Callable[[str], object]) -> float:
    """Gives `submit` a script that leaves a mark and sleeps, and times it until all have run."""
    marks = lab.folder / "marks"
    marks.mkdir(mode=0o777)
    began = time.monotonic()
    submit(f": >{marks}/$COVEY_INDEX$NOMAD_ALLOC_INDEX; exec sleep 100000")
    wait_for("the tasks", lambda: len(os.listdir(marks)) >= count, seconds=900)
    seconds = time.monotonic() - began
    shutil.rmtree(marks)
    return seconds


def proportional_mb(program: Path, but: int) -> float:
    """Of all the program's processes but one. A shared page counts once."""
    texts = [
        Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes_of(program) if pid != but
    ]
    return sum(int(re.findall(r"\nPss:\s+(\d+)", text)[0]) for text in texts) * 1024 / 1e6


def start(runs: int) -> list[Figure]:
    """96 `sleep` tasks on 4 hosts, from their submission until all run, beside Nomad"""
    with open_lab(4, 0) as lab:
        fleet, nomad = roomy_fleet(lab), Nomad(lab)
        idle = {COVEY: proportional_mb(COVEY, fleet.master.pid)}
        idle[NOMAD] = proportional_mb(NOMAD, nomad.server.pid)
        used: dict[Path, list[float]] = {COVEY: [], NOMAD: []}

        def weigh(program: Path, server: int) -> None:
            time.sleep(3)
            used[program].append((proportional_mb(program, server) - idle[program]) / TASKS)

        def submit(script: str) -> None:
            run(*deploy(fleet, TASKS, script, f"volumes = ['{lab.folder}']"), "--detach")

        def with_covey() -> float:
            seconds = time_marks(lab, TASKS, submit)
            weigh(COVEY, fleet.master.pid)
            remove(fleet)
            return seconds

        def with_nomad() -> float:
            seconds = time_marks(lab, TASKS, lambda it: nomad.submit("app", TASKS, it))
            weigh(NOMAD, nomad.server.pid)
            nomad.remove("app")
            return seconds

        times = medians(runs, {"covey": with_covey, "nomad": with_nomad})
    covey_mb, nomad_mb = median(used[COVEY]), median(used[NOMAD])
    return [
        Figure("covey's speed / nomad's", times["nomad"] / times["covey"], at_least=5),
        Figure("nomad's memory for each task, MB", nomad_mb),
        Figure("covey's", covey_mb, at_most=round(nomad_mb / 10, 3)),
    ]


def cold(runs: int) -> list[Figure]:
    """A service with an artifact of 100 MB on 16 hosts at 50 Mbit/s, beside Nomad and one server"""
    with open_lab(16, ARTIFACT_BYTES) as lab:
        fleet = roomy_fleet(lab)
        names = [put(fleet, lab.payload) for _ in range(runs)]
        shape_all(lab, 50)

        def with_covey() -> float:
            check = f"health.command = '[ $(stat -c %s payload) = {ARTIFACT_BYTES} ]'"
            task = f"artifact = '{names.pop()}:1'\n{check}"
            seconds = timed([deploy(fleet, 16, "exec sleep 100000", task)])
            copies = list(fleet.data.glob("h*/workloads/instances/*/payload"))
            hashes = run("b3sum", "--no-names", lab.payload, *copies).split()
            if hashes != hashes[:1] * 17:
                raise RuntimeError("a copy differs from the payload")
            remove(fleet)
            return seconds

        times = medians(runs, {"bare TCP copy": lambda: bare_copy(lab), "covey": with_covey})
        # Its idle clients would take from Covey's cores, so it has its turn afterwards.
        nomad, address = Nomad(lab), lab.address("master")
        server: list[Word] = [sys.executable, "-m", "http.server", "-b", address, "-d", lab.folder]
        lab.start("master", *server, stderr=lab.log)
        url = f"http://{address}:8000/payload"
        times |= medians(
            1, {"nomad": lambda: time_marks(lab, 16, lambda it: nomad.submit("app", 16, it, url))}
        )
        nomad.remove("app")
    return [
        Figure("covey / bare copy", times["covey"] / times["bare TCP copy"], at_most=1.25),
        Figure("covey's speed / nomad's", times["nomad"] / times["covey"], at_least=8),
    ]


def serving(runs: int) -> list[Figure]:
    """Python's web server, 8 times on 4 hosts: its return when killed, and updates under load"""
    with open_lab(4, 0) as lab:
        fleet = roomy_fleet(lab)

        def release(version: int) -> None:
            script = (
                f"echo {version} >version; echo $$ >{lab.folder}/pid$COVEY_INDEX; "
                f"exec {sys.executable} -m http.server -b $COVEY_IP $COVEY_PORT_HTTP"
            )
            task = "ports = ['http']\nhealth.http = '/version'\nisolation = 'none'"
            run(*deploy(fleet, 8, script, task, "1s"))

        def kill_next() -> float:
            it = endpoints.pop()
            pid = (lab.folder / f"pid{it['index']}").read_text()
            words = ["kill", pid, it["ip"], str(it["ports"]["http"])]
            return float(run(*lab.on("source", sys.executable, HTTP_PEER, *words)))

        release(0)
        watch = fleet.command("endpoints", "app", "--json")
        endpoints = [json.loads(line) for line in run(*watch).splitlines()]
        back = medians(len(endpoints), {"from a kill to an answer": kill_next})
        clients = lab.start("source", sys.executable, HTTP_PEER, "load", *watch, "--watch")
        read_line(clients)
        for version in range(1, runs + 1):
            release(version)
        counts = json.loads(clients.communicate()[0])
        remove(fleet)
    return [
        Figure("a killed task serves again, s", back["from a kill to an answer"], at_most=0.5),
        Figure("requests served during the updates", counts["served"], at_least=1000),
        Figure("requests failed", counts["failed"], at_most=0),
    ]


def placements(_: int) -> list[Figure]:
    """Simulated: 100,000 instances on 10,000 hosts, by the real scheduler and master's core"""
    few, it = (simulate("services", count=count) for count in (10, 1000))
    placing, until_healthy = it["placing_seconds"], it["until_healthy_seconds"]
    work_limit = round(2 * few["idle_seconds"] + 0.01, 3)
    return [
        Figure("placements a second of the core's time", it["instances"] / placing, at_least=20000),
        Figure("with their reports, until healthy", it["instances"] / until_healthy),
        Figure(
            "idle traffic / that with 1,000", it["idle_bytes"] / few["idle_bytes"], at_most=1.05
        ),
        Figure("the core's work in an idle minute, s", it["idle_seconds"], at_most=work_limit),
        Figure("that with 1,000", few["idle_seconds"]),
        Figure("restarts under a new leader", it["restarts_under_new_leader"], at_most=0),
    ]


def packing(_: int) -> list[Figure]:
    """Simulated: the machines that the tasks of the trace in $OPENB need, in 11 shuffles"""
    if "OPENB" not in os.environ:
        print("  skipped: OPENB does not name the trace's folder")
        return []
    files = ("openb_node_list_all_node.csv", "openb_pod_list_default.csv")
    paths = [Path(os.environ["OPENB"], name) for name in files]
    counts = json.loads(run(BINARIES / "covey-sim", "pack", *paths))

    def ratio(trace: str, other: str) -> float:
        pairs = zip(counts[trace]["covey"], counts[trace][other], strict=True)
        return float(median(own / its for own, its in pairs))

    return [
        Figure("machines, with GPUs", median(counts["with_gpus"]["covey"])),
        Figure("  / best fit's", ratio("with_gpus", "best_fit"), at_most=1),
        Figure("machines, by CPU and memory alone", median(counts["without_gpus"]["covey"])),
        Figure("  / best fit's", ratio("without_gpus", "best_fit"), at_most=1),
        Figure("  / the lower bound", ratio("without_gpus", "lower_bound"), at_most=1.03),
    ]
