"""Fleets that are too large to run for real."""

import json
from statistics import median

from crowds import Crowd, time_pings
from figures import Figure
from fleet import BINARIES
from lab import open_lab, run


def simulate(command: str, **flags: float) -> dict[str, float]:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return dict(json.loads(run(BINARIES / "covey-sim", command, *words)))


def simulated(runs: int) -> list[Figure]:
    """Simulated: 3 GB to 2,600 hosts at 300 MB/s"""
    seeds = [simulate("push", seed=seed) for seed in range(runs)]

    def middle(field: str) -> float:
        return float(median(seed[field] for seed in seeds))

    return [
        Figure("simulated p50, s", middle("p50_seconds")),
        Figure("simulated p99, s", middle("p99_seconds"), at_most=12.5),
        Figure("simulated GB/s, all hosts", middle("aggregate_bytes_per_second") / 1e9, at_least=6),
    ]


def zoned(_: int) -> list[Figure]:
    """Simulated: 1 GB to 10,000 hosts in 20 zones, over borders of 50 to 100 MB/s"""
    it = simulate("push", hosts=10_000, zones=20, size_bytes=10**9, source_bytes_per_second=3e9)
    return [
        Figure("simulated time / slowest border's copy", it["last_over_one_copy"], at_most=1.3),
        Figure("simulated copies on the busiest border", it["border_copies"], at_most=1.1),
        Figure("simulated GB/s, all hosts", it["aggregate_bytes_per_second"] / 1e9, at_least=35),
    ]


def staggered(_: int) -> list[Figure]:
    """Simulated: the same, with the hosts beginning at random over a minute"""
    fleet = {"hosts": 10_000, "zones": 20, "source_bytes_per_second": 3e9}
    it = simulate("push", **fleet, size_bytes=10**9, begin_within_seconds=60)
    return [Figure("simulated copies on the busiest border", it["border_copies"], at_most=1.1)]


def million(runs: int) -> list[Figure]:
    """Simulated: 1,000,000 hosts in 200 zones, at the costs of a real ping of 10,000"""
    with open_lab(1, 0) as lab:
        costs = {f"{part}_us": us for part, us in time_pings(runs, Crowd(lab, 10_000))[1].items()}
    whole = simulate("job", **costs, relays=4, idle_seconds=300)
    part = simulate("job", **costs, relays=4, targets=50_000)
    half = simulate("job", **costs, relays=2, hosts=500_000, targets=1)
    tenth = simulate("job", **costs, relays=4, hosts=100_000, targets=1, idle_seconds=300)
    wide = simulate("job", **costs, relays=4, hosts=200_000, targets=1, idle_seconds=300, zones=400)
    idle, links = "idle_bytes_per_second", "busiest_relay_links"
    return [
        *(Figure(f"measured {name}", us) for name, us in costs.items()),
        Figure("simulated ping of 50,000, s", part["job_seconds"], at_most=5),
        Figure("simulated ping of all, s", whole["job_seconds"]),
        Figure("simulated idle kB/s at the master", whole[idle] / 1000),
        # A relay passes on at most five hosts' facts a second, and the smaller fleet's only 4.2.
        Figure("  with 10 x the hosts in as many zones", whole[idle] / tenth[idle], at_most=1.25),
        Figure("  with twice the zones", wide[idle] / tenth[idle], at_most=2.2),
        Figure(
            "simulated hosts held by twice the relays", 2 * half[links] / whole[links], None, 1.9
        ),
    ]


def faults(_: int) -> list[Figure]:
    """Simulated: small pushes and commands with seeded faults; it fails on a broken invariant"""
    return [Figure("seeds", simulate("faults", seeds=20_000)["seeds"])]
