"""Thousands of agents, many to a process, on the loopback of their relay's machine."""

import json
import os
import signal
import time
from pathlib import Path
from statistics import median

from figures import Figure, medians
from fleet import BINARIES, COVEY, Fleet, memory_mb
from lab import Lab, Process, open_lab, read_line, run, stop, wait_for
from peers import timed

CROWD = BINARIES / "covey-crowd"
# Each agent has two sockets, and a process may have as few as 20,000 files.
AGENTS_A_PROCESS = 5000
SECONDS = 600


class Crowd:
    """The zone `a`, with the lab's hosts as its relays, and stand-ins on the machine of `h1`."""

    def __init__(self, lab: Lab, count: int, weights: str = "", program: Path = COVEY) -> None:
        self.zones = f"[zone.a]\nrelays = '{','.join(lab.hosts)}'\nhosts = 's[1-{count}]'\n"
        self.fleet, self.count = Fleet(lab, zones=self.zones + weights, program=program), count
        self.relay_idle_mb = memory_mb(self.fleet.agents[0].pid, "VmRSS")
        self.processes: list[Process] = []
        for first in range(1, count + 1, AGENTS_A_PROCESS):
            numbers = (first, min(first + AGENTS_A_PROCESS - 1, count))
            words = [*map(str, numbers), f"{lab.address('h1')}:7442", self.fleet.token]
            self.processes.append(lab.start("h1", CROWD, "agents", *words, lab.folder / "agents"))
        self.wait_until_online(len(lab.hosts))

    def wait_until_online(self, relays: int) -> None:
        def are_online() -> bool:
            time.sleep(0.1)
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError("the crowd has died")
            return self.fleet.status("online") == self.count + relays

        wait_for("the crowd", are_online, seconds=300)

    def ping(self) -> float:
        return timed([self.fleet.command("ping", "--quiet", "-w", f"s[1-{self.count}]")])

    def cpu_seconds(self) -> dict[str, float]:
        parts = {"master": [self.fleet.master], "relay": self.fleet.agents, "agent": self.processes}
        return {name: sum(cpu_seconds(it.pid) for it in part) for name, part in parts.items()}


def start_clients(fleet: Fleet, seconds: int, sets: list[str]) -> Process:
    return fleet.lab.start("source", CROWD, "clients", fleet.profile, str(seconds), *sets)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def time_pings(runs: int, agents: Crowd) -> tuple[float, dict[str, float]]:
    """The median time of `ping -a`, and what a host costs each part, in microseconds."""
    before, ping = agents.cpu_seconds(), agents.fleet.command("ping", "--quiet", "-a")
    seconds = medians(3 * runs, {"ping -a": lambda: timed([ping])})["ping -a"]
    spent = {part: now - before[part] for part, now in agents.cpu_seconds().items()}
    return seconds, {part: it / (3 * runs * agents.count) * 1e6 for part, it in spent.items()}


def crowd(runs: int) -> list[Figure]:
    """10,000 agents behind one relay"""
    with open_lab(1, 0) as lab:
        agents = Crowd(lab, 10_000)
        fleet, (seconds, costs) = agents.fleet, time_pings(runs, agents)
        grown_mb = memory_mb(fleet.agents[0].pid, "VmRSS") - agents.relay_idle_mb
        stop(fleet.agents[0])
        began, fleet.agents[0] = time.monotonic(), fleet.start_agent("h1")
        agents.wait_until_online(relays=1)
        back = time.monotonic() - began
        agents.ping()
    return [
        Figure("ping -a, s", seconds, at_most=2),
        *(Figure(f"{part}'s processor time a host, us", cost) for part, cost in costs.items()),
        Figure("relay's memory a link, kB", grown_mb * 1000 / agents.count, at_most=64),
        Figure("all back after the relay's restart, s", back, at_most=60),
    ]


def failover(runs: int) -> list[Figure]:
    """500 agents whose relay is killed, or frozen, until all have answered a ping by its sibling"""

    def after(fault: signal.Signals) -> float:
        with open_lab(2, 0) as lab:
            agents = Crowd(lab, 500, "weights = { h2 = 0 }")
            agents.ping()
            # Hosts that have just learnt of a sibling draw again, within 3 s.
            time.sleep(5)
            agents.fleet.agents[0].send_signal(fault)
            return agents.ping()

    faults = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
    return [
        Figure(f"{name}, s", median(after(fault) for _ in range(runs)), at_most=5)
        for name, fault in faults.items()
    ]


def start_chorus(lab: Lab, count: int) -> Fleet:
    fleet = Fleet(lab, zones=f"[zone.a]\nrelays = 'chorus'\nhosts = 's[1-{count}]'")
    lab.start("source", CROWD, "chorus", str(count), f"{lab.address('master')}:7440", fleet.token)
    wait_for("the chorus", lambda: fleet.status("online") == count + 1, seconds=300)
    return fleet


def recording(_: int) -> list[Figure]:
    """10 minutes of pings of 10,000 hosts, for which a relay answers; then 32 small clients"""
    with open_lab(0, 0) as lab:
        fleet, memory = start_chorus(lab, 10_000), []
        clients = start_clients(fleet, SECONDS, ["s[1-10000]"] * 4)

        def sample() -> float:
            time.sleep(1)
            return memory_mb(fleet.master.pid, "VmRSS")

        for _minute in range(10):
            memory.append(median(sample() for _ in range(SECONDS // 10)))
        print(f"  {'master, each minute, MB':<44}", *(f"{mb:.0f}" for mb in memory))
        large = json.loads(read_line(clients))
        stored = int(run("du", "-sb", fleet.data / "master").split()[0])
        small = json.loads(read_line(start_clients(fleet, 20, [f"s{n + 1}" for n in range(32)])))
    growth = max(memory[-3:]) / max(memory[1:4])
    return [
        Figure("results a second", large["results"] / large["seconds"], at_least=12_000),
        Figure("master's memory, minutes 8-10 / 2-4", growth, at_most=1.1),
        Figure("master's disk a result, bytes", stored / large["results"]),
        Figure("small jobs a second", small["jobs"] / small["seconds"], at_least=200),
    ]
