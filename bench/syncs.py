"""Pushes to a host that already has all, or nearly all, of what is sent."""

import os
from functools import partial
from itertools import count
from pathlib import Path

from figures import Figure, medians
from fleet import Fleet
from lab import Lab, Word, open_lab, run
from peers import Ssh, timed
from transfers import make_tree, updating

MIB = 1 << 20


class Mirrors:
    """A tree, of which Covey and rsync each keep a copy on the one host."""

    def __init__(self, lab: Lab, fleet: Fleet, ssh: Ssh, tree: Path) -> None:
        self.lab, self.tree, self.names = lab, tree, count()
        self.copies = {name: tree.with_suffix(f".{name}") for name in ("covey", "rsync")}
        remote = f"{lab.address('h1')}:{self.copies['rsync']}"
        self.commands: dict[str, list[Word]] = {
            "covey": fleet.command("push", "-a", "--quiet", f"{tree}/", self.copies["covey"]),
            "rsync": lab.on("source", "rsync", "-a", "-e", ssh.ssh, f"{tree}/", remote),
        }
        os.sync()
        for command in self.commands.values():
            timed([command])
        os.sync()

    def time_ratio(self, runs: int, adds_a_file: bool = False) -> float:
        """Covey's time / rsync's. A new file comes first, and so moves all the others."""

        def covey() -> float:
            if adds_a_file:
                (self.tree / "0" / f"+{next(self.names)}").write_bytes(os.urandom(3000))
            return timed([self.commands["covey"]])

        times = medians(runs, {"covey": covey, "rsync": lambda: timed([self.commands["rsync"]])})
        for copy in self.copies.values():
            run("diff", "-rq", self.tree, copy)
        return times["covey"] / times["rsync"]

    def received_bytes(self) -> int:
        before = self.lab.received_bytes("h1")
        timed([self.commands["covey"]])
        return self.lab.received_bytes("h1") - before


def unchanged(runs: int) -> list[Figure]:
    """Folders that a host already has, beside rsync -a; it needs ext4 or XFS under /var/tmp"""
    with open_lab(1, 0, under=Path("/var/tmp")) as lab:
        fleet, ssh = Fleet(lab), Ssh(lab)
        few = make_tree(lab.folder / "few", 11, lambda _: os.urandom(1024 * MIB // 11))
        large = Mirrors(lab, fleet, ssh, few)
        many = make_tree(lab.folder / "many", 50_000, lambda n: os.urandom(1 + n * 7919 % 8000))
        small = Mirrors(lab, fleet, ssh, many)
        turns = 3 * runs
        return [
            Figure("11 files, 1 GiB: time / rsync's", large.time_ratio(turns), at_most=1),
            Figure("11 files, 1 GiB: kB received", large.received_bytes() / 1e3, at_most=40),
            Figure("50,000 files: time / rsync's", small.time_ratio(turns), at_most=1),
            Figure("50,000 files: kB received", small.received_bytes() / 1e3),
            Figure("and one new file: time / rsync's", small.time_ratio(turns, True), at_most=1),
        ]


def inserted(runs: int) -> list[Figure]:
    """8 bytes inserted near the start of 384 MiB, and then also near the end, beside rsync -I"""
    with open_lab(1, 384 * MIB) as lab:
        copy, old = lab.folder / "copy", lab.payload.read_bytes()
        rsync = ["rsync", "-I", "-e", Ssh(lab).ssh, str(lab.payload), f"{lab.address('h1')}:{copy}"]
        commands = {
            "covey": Fleet(lab).command("push", "-a", "--quiet", lab.payload, copy),
            "rsync": lab.on("source", *rsync),
        }

        def time_ratio(*parts: bytes) -> float:
            lab.payload.write_bytes(b"inserted".join(parts))
            updates = {name: partial(updating, lab, copy, old, it) for name, it in commands.items()}
            times = medians(runs, updates)
            return times["covey"] / times["rsync"]

        once = time_ratio(old[:5000], old[5000:])
        twice = time_ratio(old[:5000], old[5000:-5000], old[-5000:])
        return [
            Figure("near the start: time / rsync's", once, at_most=1),
            Figure("near both ends: time / rsync's", twice),
        ]
