"""How much of a transfer's work falls on one thread, which bounds its rate on many cores."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from figures import Figure
from fleet import Fleet
from lab import Word, open_lab
from peers import timed
from zones import ONE_BORDER, behind_one_border

SIZE_BYTES = 2 << 30
# A transfer's threads end with it, so each loses at most this much of its time.
SAMPLE_EVERY_SECONDS = 0.02


def thread_seconds(pid: int) -> dict[str, float]:
    seconds = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            thread = f"{(task / 'comm').read_text().strip()} {task.name}"
            seconds[thread] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def join_border(seconds: dict[str, float]) -> dict[str, float]:
    """A border is one task, which moves between threads. Its time counts as one thread's."""
    others = {name: it for name, it in seconds.items() if not name.startswith("tunnels")}
    return others | {"border": sum(seconds.values()) - sum(others.values())}


@contextmanager
def watching(pids: dict[str, int], spent: dict[str, list[dict[str, float]]]) -> Iterator[None]:
    """Adds to `spent`, for each process, the processor time of each of its threads."""
    first = {name: thread_seconds(pid) for name, pid in pids.items()}
    last: dict[str, dict[str, float]] = {name: {} for name in pids}
    has_ended = threading.Event()

    def sample() -> None:
        while not has_ended.wait(SAMPLE_EVERY_SECONDS):
            for name, pid in pids.items():
                last[name].update(thread_seconds(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        has_ended.set()
        sampler.join()
    for name, threads in last.items():
        spent[name].append(
            join_border({it: now - first[name].get(it, 0) for it, now in threads.items()})
        )


def costs(
    runs: int, fleet: Fleet, source: Word, hosts: list[str], pids: dict[str, int]
) -> list[Figure]:
    spent: dict[str, list[dict[str, float]]] = {name: [] for name in pids}
    push = fleet.command(
        "push", "--quiet", "-w", ",".join(hosts), source, f"{fleet.lab.inbox('{host}')}/"
    )
    for _ in range(runs):
        with fleet.lab.copies_to(hosts), watching(pids, spent):
            timed([push])
    figures = []
    for name, samples in spent.items():
        whole, busiest = (
            median(of(it.values()) for it in samples) / (SIZE_BYTES / 1e9) for of in (sum, max)
        )
        figures += [
            Figure(f"{name}: all threads, s a GB", whole),
            Figure(f"{name}: busiest thread, s a GB", busiest),
            Figure("  the GB/s that allows, by arithmetic", 1 / busiest),
        ]
    return figures


def threads(runs: int) -> list[Figure]:
    """2 GiB from host to host, and through a relay to 2 hosts: processor time by thread"""
    with open_lab(2, SIZE_BYTES) as lab:
        fleet = Fleet(lab)
        ends = {"source": fleet.agents[0].pid, "host": fleet.agents[1].pid}
        figures = costs(runs, fleet, f"h1:{lab.payload}", ["h2"], ends)
    with open_lab(3, SIZE_BYTES, networks=ONE_BORDER) as lab:
        fleet = behind_one_border(lab)
        relay = {"relay": fleet.agents[0].pid}
        return figures + costs(runs, fleet, lab.payload, lab.hosts[1:], relay)
