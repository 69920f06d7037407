"""Pushes across borders."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError

import peers
from figures import Figure, medians
from fleet import COVEY, Fleet, memory_mb
from lab import Lab, open_lab, run, wait_for

MIB = 1 << 20
ONE_BORDER = {"h1": [0, 1], "h2": [1], "h3": [1]}
ONE_ZONE = "[zone.a]\nrelays = 'h1'\nhosts = 'h[2-3]'\n"


def wait_for_transport(fleet: Fleet, host: str, transport: str) -> None:
    """On every border before `host`, which is no relay."""

    def is_ready() -> bool:
        try:
            hops = json.loads(run(*fleet.command("topology", "route", host, "--json")))["hops"]
        except CalledProcessError:
            return False
        return {hop["transport"] for hop in hops[:-1]} == {transport}

    wait_for(transport, is_ready)


def behind_one_border(
    lab: Lab, zones: str = ONE_ZONE, relay: list[str] | None = None, program: Path = COVEY
) -> Fleet:
    """Waits for QUIC only if `zones` asks for it."""
    joins = {host: ["--join", lab.address("h1", 1)] for host in lab.hosts[1:]}
    fleet = Fleet(lab, {"h1": relay or [], **joins}, zones, program)
    if "quic" in zones:
        wait_for_transport(fleet, "h2", "quic")
    return fleet


def three_borders(runs: int, transport: str) -> list[Figure]:
    size, relays = 128 * MIB, {"h1": [0, 1], "h2": [1, 2], "h3": [2, 3]}
    hosts = {f"h{number}": [3] for number in range(4, 12)}
    rule = f"transport = '{transport}'\n"
    zones = f"[zone.a]\nrelays = 'h1'\n{rule}[zone.b]\nparent = 'a'\nrelays = 'h2'\n{rule}"
    zones += f"[zone.c]\nparent = 'b'\nrelays = 'h3'\nhosts = 'h[4-11]'\n{rule}"
    with open_lab(11, size, networks=relays | hosts) as lab:
        for net, mbit in enumerate((200, 100, 200)):
            lab.shape(f"h{net + 1}", mbit, net)
        joins = {h: ["--join", lab.address(f"h{n}", n)] for h, [n, *_] in lab.networks.items() if n}
        fleet, shares = Fleet(lab, joins, zones), []
        wait_for_transport(fleet, "h4", transport)

        def crossed() -> list[int]:
            return [lab.sent_bytes("switch", f"h{net + 1}-port{net}") for net in range(3)]

        def covey() -> float:
            before, seconds = crossed(), fleet.push(list(hosts), only_those=True)
            shares.append(max(now - was for now, was in zip(crossed(), before, strict=True)) / size)
            return seconds

        name = f"covey over {transport}"
        times = medians(
            runs, {"bare copy": lambda: peers.bare_copy(lab, "h1", "h2", 1), name: covey}
        )
    return [
        Figure(f"{name} / bare copy", times[name] / times["bare copy"], at_most=1.3),
        Figure("busiest border's bytes / file", median(shares), at_most=1.1),
    ]


def borders(runs: int) -> list[Figure]:
    """128 MiB to 8 hosts, over borders of 200, 100 and 200 Mbit/s, beside one copy at 100"""
    return three_borders(runs, "quic") + three_borders(runs, "tcp")


def through(runs: int) -> list[Figure]:
    """2 GiB to 2 hosts, unshaped, through a relay whose disk has 320 MiB"""
    size, fleets = 2048 * MIB, {}
    with ExitStack() as stack:
        for transport in ("auto", "quic", "tcp"):
            lab = stack.enter_context(open_lab(3, size, networks=ONE_BORDER))
            disk = ["--data", str(lab.mount("xfs", 320 * MIB) / "data")]
            zones = f"{ONE_ZONE}transport = '{transport}'"
            fleets[transport] = behind_one_border(lab, zones, disk)
        pushes = {name: partial(it.push, ["h2", "h3"], True) for name, it in fleets.items()}
        times = medians(runs, pushes)
        fastest = min(times["quic"], times["tcp"])
        figures = [Figure("auto's speed / the faster one's", fastest / times["auto"], at_least=0.9)]
        for transport, fleet in fleets.items():
            share = fleet.lab.received_bytes("h1") / runs / size
            figures += [
                Figure(f"MB/s with {transport}", size / 1e6 / times[transport]),
                Figure("border's bytes / file", share, at_most=1.1),
                Figure("relay's peak memory, MB", memory_mb(fleet.agents[0].pid, "VmHWM"), 100),
            ]
    return figures


def capped(runs: int) -> list[Figure]:
    """200 MB to 2 hosts in a zone with rate = 20MB/s"""
    with open_lab(3, 200_000_000, networks=ONE_BORDER) as lab:
        fleet = behind_one_border(lab, ONE_ZONE + "rate = '20MB/s'")
        seconds = median(fleet.push(lab.hosts[1:], only_those=True) for _ in range(runs))
    return [Figure("speed / rate", 10 / seconds, at_most=1.02, at_least=0.9)]


def on_a_long_link(runs: int, size: int, rival: str, at_least: float | None) -> list[Figure]:
    with open_lab(3, size, networks=ONE_BORDER) as lab:
        lab.shape("h1", 100)
        lab.lengthen("h1", one_way_ms=50, loss_percent=1)
        lab.ip("source", f"route add {lab.address('h1')} dev eth0 congctl {rival}")
        fleet, name = behind_one_border(lab), f"rsync with {rival}"
        wait_for_transport(fleet, "h2", "quic")
        rsync = peers.Ssh(lab, ["h1"]).rsync
        times = medians(runs, {name: rsync, "covey": lambda: fleet.push(lab.hosts[1:], True)})
    return [
        Figure(f"covey's MB/s, for {size // MIB} MiB", size / 1e6 / times["covey"]),
        Figure(f"covey's speed / {name}", times[name] / times["covey"], at_least=at_least),
    ]


def lossy(runs: int) -> list[Figure]:
    """100 Mbit/s with a round trip of 100 ms and 1% loss each way: 2 hosts, beside rsync to one"""
    return on_a_long_link(runs, 8 * MIB, "cubic", 3) + on_a_long_link(runs, 128 * MIB, "bbr", None)
