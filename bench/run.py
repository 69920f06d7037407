"""Runs Covey beside its peers and checks its targets. It needs root, and an idle machine."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import peers
from artifacts import artifact, idle, registry, roomy_artifact, switch
from backups import archive, collect, dump, long_dump, piped, verify
from builds import beside, master
from commands import latency, loud, short, stream
from crowds import crowd, failover, recording
from figures import Figure, medians
from fleet import Fleet
from flows import flow
from lab import open_lab
from masters import election, restart, soak
from processor import Load
from reports import history, search, stats
from services import cold, packing, placements, serving, start
from sharing import batches, lending, neighbours, preemption, rises, sandbox
from simulations import faults, million, simulated, staggered, zoned
from syncs import inserted, unchanged
from terminals import shell
from threads import threads
from transfers import cloned, delta, guest, large, scale, sparse, tree
from zones import borders, capped, lossy, through

MIB = 1 << 20
# Above this share, hosts wait for a core more than for their links.
MAX_BUSY = 0.85


def on_shaped_links(runs: int, slow_hosts: int, limit: float) -> list[Figure]:
    with open_lab(32, 64 * MIB) as lab:
        for machine in lab.machines:
            lab.shape(machine, 5 if machine in lab.hosts[:slow_hosts] else 50)
        fleet, awaited, sent = Fleet(lab), lab.hosts[slow_hosts:], []

        def covey() -> float:
            before = lab.sent_bytes("source")
            seconds = fleet.push(awaited)
            sent.append(lab.sent_bytes("source") - before)
            return seconds

        contenders = {
            "bare TCP copy": lambda: peers.bare_copy(lab),
            "covey": covey,
            "libtorrent": lambda: peers.libtorrent(lab, "shaped", awaited),
        }
        chain = Load()
        # A chain goes at the pace of its slowest host.
        if not slow_hosts:
            contenders["TLS chain"] = lambda: peers.tls_chain(lab, chain)
        times = medians(runs, contenders)
    busy = fleet.push_load.median_share()
    if busy > MAX_BUSY:
        print("  THE CORES HAD NO ROOM: these times depend on them as well as on the links")
    figures = [
        Figure("share of the cores that covey kept busy", busy),
        Figure("covey / bare copy", times["covey"] / times["bare TCP copy"], at_most=limit),
        Figure("libtorrent / bare copy", times["libtorrent"] / times["bare TCP copy"]),
        Figure("source's bytes / file", median(sent) / (64 * MIB), at_most=1.1),
    ]
    if not slow_hosts:
        seconds = fleet.push_load.median_seconds()
        figures += [
            Figure("covey / TLS chain", times["covey"] / times["TLS chain"], at_most=1.15),
            Figure("covey's processor time for each GB, s", seconds / (32 * 64 * MIB / 1e9)),
            Figure("that / the TLS chain's", seconds / chain.median_seconds(), at_most=1.15),
        ]
    return figures


def shaped(runs: int) -> list[Figure]:
    """64 MiB to 32 hosts, links at 50 Mbit/s"""
    return on_shaped_links(runs, slow_hosts=0, limit=1.15)


def slow(runs: int) -> list[Figure]:
    """The same with one host at 5 Mbit/s, timing the other 31"""
    return on_shaped_links(runs, slow_hosts=1, limit=1.25)


def roomy(runs: int) -> list[Figure]:
    """64 MiB to 32 hosts, on links so slow (20 Mbit/s) that the cores have room"""
    with open_lab(32, 64 * MIB) as lab:
        for machine in lab.machines:
            lab.shape(machine, 20)
        fleet = Fleet(lab)
        contenders = {
            "bare TCP copy": lambda: peers.bare_copy(lab),
            "covey": lambda: fleet.push(lab.hosts),
        }
        times = medians(runs, contenders)
    busy = fleet.push_load.median_share()
    return [
        Figure("share of the cores that covey kept busy", busy, at_most=MAX_BUSY),
        Figure("covey / bare copy", times["covey"] / times["bare TCP copy"], at_most=1.05),
    ]


def unshaped(runs: int) -> list[Figure]:
    """512 MiB to 8 hosts, unshaped; and 50 MB"""
    with open_lab(8, 512 * MIB) as lab, open_lab(8, 50_000_000) as small_lab:
        fleet, small_fleet = Fleet(lab), Fleet(small_lab)
        times = medians(
            runs,
            {
                "bare loop": lambda: peers.bare_loop(lab),
                "covey": lambda: fleet.push(lab.hosts),
                "covey, 50 MB": lambda: median(small_fleet.push(lab.hosts) for _ in range(5)),
                "libtorrent": lambda: peers.libtorrent(lab, "unshaped", lab.hosts),
                "rsync": peers.Ssh(lab).rsync,
            },
        )
        peak = fleet.memory_mb("VmHWM")
    rate, small_rate = 512 * MIB / times["covey"], 50e6 / times["covey, 50 MB"]
    return [
        Figure("covey's MB/s, all hosts together", 8 * rate / 1e6),
        Figure("covey's speed / libtorrent's", times["libtorrent"] / times["covey"], at_least=1),
        Figure("covey's speed / rsync's", times["rsync"] / times["covey"], at_least=1.6),
        Figure(
            "covey's speed / the bare loop's", times["bare loop"] / times["covey"], at_least=0.85
        ),
        Figure("the rate of 50 MB / that of 512 MiB", small_rate / rate, at_least=0.75),
        Figure("agent's peak memory, MB", peak, at_most=100),
    ]


def memory(_: int) -> list[Figure]:
    """20 GB to 2 hosts on disk, once; it needs 60 GB free under /var/tmp"""
    with open_lab(2, 20_000_000_000, under=Path("/var/tmp")) as lab:
        fleet = Fleet(lab)
        idle, seconds = fleet.memory_mb("VmRSS"), fleet.push(lab.hosts)
        return [
            Figure("covey, s", seconds),
            Figure("agent's memory when idle, MB", idle, at_most=20),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=100),
            Figure("agent's memory when idle again, MB", fleet.memory_mb("VmRSS"), at_most=20),
        ]


def main() -> int:
    pushes, commands = (
        (shaped, slow, roomy, unshaped, memory),
        (short, latency, stream, loud, flow, shell),
    )
    transfers = (tree, large, unchanged, inserted, delta, cloned, scale, sparse, guest, threads)
    zones = (borders, through, capped, lossy, crowd, failover, recording)
    masters = (election, restart, soak, stats, history, search)
    simulations = (simulated, zoned, staggered, million, faults)
    backups = (archive, dump, piped, long_dump, verify, collect)
    artifacts, builds = (artifact, roomy_artifact, switch, idle, registry), (beside, master)
    services = (start, cold, serving, placements, packing)
    sharing = (neighbours, rises, preemption, batches, sandbox, lending)
    groups = (pushes, transfers, backups, artifacts, services, sharing, commands, zones, masters)
    cases = {case.__name__: case for group in (*groups, simulations, builds) for case in group}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--runs", type=int, default=3, help="how many runs a median is of")
    args = parser.parse_args()
    chosen = args.cases or list(cases)
    if unknown := set(chosen) - set(cases):
        parser.error(f"there is no case named {', '.join(unknown)}")
    unprivileged = {"simulated", "zoned", "staggered", "faults", "placements", "packing"}
    if os.geteuid() != 0 and not set(chosen) <= unprivileged:
        parser.error("making network namespaces needs root")

    missed = False
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        # A client's hash index goes here, and not into the user's own cache.
        os.environ["XDG_CACHE_HOME"] = cache
        for name in chosen:
            print(f"{name}: {cases[name].__doc__}", flush=True)
            for figure in cases[name](args.runs):
                print(figure, flush=True)
                missed |= figure.is_missed()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
