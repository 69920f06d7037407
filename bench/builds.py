"""This build beside another, such as the last release, on the work that the processor limits.

Each build has a fleet of its own, and the two take turns. So the ratios hold even where the
machine's speed changes from one minute to the next.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from commands import counted
from crowds import Crowd, time_pings
from figures import Figure
from fleet import COVEY, Fleet
from lab import open_lab
from peers import timed
from transfers import make_tree, pushing_tree, updating
from zones import ONE_BORDER, ONE_ZONE, behind_one_border

MIB = 1 << 20
# Below this, a loss is more than the noise of a median of ratios.
LEAST_SPEED = 0.93

# Does a piece of work once, and returns its seconds.
Trial = Callable[[], float]
Workload = Callable[[Path], AbstractContextManager[Trial]]


@contextmanager
def command(program: Path) -> Iterator[Trial]:
    with open_lab(32, 0) as lab:
        yield partial(timed, [Fleet(lab, program=program).exec("-a", "true")])


@contextmanager
def flow(program: Path) -> Iterator[Trial]:
    with open_lab(1, 0) as lab:
        lab.payload.write_text("exec -w h1 true\n" * 50)
        yield partial(timed, [Fleet(lab, program=program).command("run", "--quiet", lab.payload)])


@contextmanager
def output(program: Path) -> Iterator[Trial]:
    with open_lab(1, 0) as lab:
        lines = 2_000_000
        lab.payload.write_bytes((b"x" * 99 + b"\n") * lines)
        cat = Fleet(lab, program=program).exec("-a", f"cat {lab.payload}")
        yield partial(counted, cat, lines * (len("h1: ") + 100))


@contextmanager
def file(program: Path) -> Iterator[Trial]:
    with open_lab(8, 128 * MIB) as lab:
        yield partial(Fleet(lab, program=program).push, lab.hosts)


@contextmanager
def folder(program: Path) -> Iterator[Trial]:
    with open_lab(2, 0) as lab:
        tree = make_tree(lab.folder / "tree", 20_000, lambda n: os.urandom(n % 4000).hex().encode())
        yield partial(pushing_tree, Fleet(lab, program=program), tree)


@contextmanager
def delta(program: Path) -> Iterator[Trial]:
    with open_lab(1, 256 * MIB) as lab:
        old, copy = lab.payload.read_bytes(), lab.folder / "copy"
        lab.payload.write_bytes(old[:5000] + os.urandom(100) + old[5000:])
        push = Fleet(lab, program=program).command("push", "-a", "--quiet", lab.payload, copy)
        yield partial(updating, lab, copy, old, push)


@contextmanager
def border(program: Path) -> Iterator[Trial]:
    with open_lab(3, 256 * MIB, networks=ONE_BORDER) as lab:
        fleet = behind_one_border(lab, ONE_ZONE, program=program)
        yield partial(fleet.push, lab.hosts[1:], only_those=True)


@contextmanager
def ping(program: Path) -> Iterator[Trial]:
    with open_lab(1, 0) as lab:
        yield Crowd(lab, 5000, program=program).ping


# Each with its number of turns for every run that is asked for.
WORKLOADS: list[tuple[str, Workload, int]] = [
    ("`true` on 32 hosts", command, 30),
    ("a flow of 50 steps", flow, 8),
    ("200 MB of output", output, 5),
    ("128 MiB to 8 hosts", file, 5),
    ("20,000 files to 2 hosts", folder, 4),
    ("a delta of 256 MiB", delta, 4),
    ("256 MiB through a relay", border, 4),
    ("a ping of 5,000 hosts", ping, 8),
]


def speed_ratios(own: Trial, other: Trial, turns: int) -> list[float]:
    """After a turn to warm up, each build goes first in every other turn."""
    own()
    other()
    ratios = []
    for turn in range(turns):
        seconds = {trial: trial() for trial in ((own, other) if turn % 2 else (other, own))}
        ratios.append(seconds[other] / seconds[own])
    return ratios


def other_program() -> Path | None:
    if program := os.environ.get("BESIDE"):
        return Path(program).resolve()
    print("  SKIPPED: BESIDE is not set")
    return None


def master(runs: int) -> list[Figure]:
    """The master's processor time for a host of a ping of 10,000, beside that of $BESIDE"""
    if not (program := other_program()):
        return []
    with open_lab(1, 0) as lab, open_lab(1, 0) as other_lab:
        crowds = [Crowd(lab, 10_000), Crowd(other_lab, 10_000, program=program)]
        turns = [[time_pings(runs, crowd)[1]["master"] for crowd in crowds] for _ in range(3)]
    own, other = map(median, zip(*turns, strict=True))
    return [
        Figure("this build, us", own),
        Figure("the other, us", other),
        Figure("this build's / the other's", own / other, at_most=0.5),
    ]


def beside(runs: int) -> list[Figure]:
    """This build's speed / that of the program that $BESIDE names"""
    if not (program := other_program()):
        return []
    figures = []
    for name, workload, turns in WORKLOADS:
        with workload(COVEY) as own, workload(program) as other:
            ratios = speed_ratios(own, other, turns * runs)
        low, _, high = quantiles(ratios)
        print(
            f"  {name}: half of {len(ratios)} ratios are from {low:.2f} to {high:.2f}", flush=True
        )
        figures.append(Figure(name, median(ratios), at_least=LEAST_SPEED))
    return figures
