"""What a DBA does with a data directory."""

import os
from functools import partial
from pathlib import Path

from figures import Figure, medians
from fleet import Fleet
from lab import Lab, Word, open_lab, run
from peers import Ssh, timed
from transfers import make_tree


def make_data_directory(root: Path, files: int) -> Path:
    """Small files of two owners. A tenth have an ACL, and another tenth an attribute."""
    make_tree(root, files, lambda n: os.urandom(1 + n * 7919 % 8000))
    run("chown", "-R", "www-data:www-data", root)
    for number, folder in enumerate(sorted(root.iterdir())):
        if number % 10 == 0:
            run("setfacl", "-R", "-m", "u:backup:rX", folder)
        elif number % 10 == 1:
            for path in folder.iterdir():
                os.setxattr(path, "user.checked", b"2026-01-31")
        elif number % 10 == 2:
            run("chown", "-R", "backup:", folder)
    return root


def archiving(lab: Lab, tree: Path, commands: list[list[Word]]) -> float:
    """Times commands that must leave each host a copy in which rsync sees no difference."""
    seconds = timed(commands)
    for host in lab.hosts:
        if differences := run("rsync", "-naHAXci", "--delete", f"{tree}/", lab.inbox(host)):
            raise RuntimeError(f"the copy on {host} differs: {differences[:200]}")
        run("rm", "-rf", lab.inbox(host))
    return seconds


def archive(runs: int) -> list[Figure]:
    """50,000 files with --archive to 8 hosts, beside rsync -aHAX"""
    with open_lab(8, 0) as lab:
        fleet, tree = Fleet(lab), make_data_directory(lab.folder / "data", 50_000)
        lab.inbox("h1").parent.mkdir(exist_ok=True)
        push = fleet.command("push", "-a", "--quiet", "--archive", f"{tree}/", lab.inbox("{host}"))
        rsync: list[Word] = ["rsync", "-aHAX", "-e", Ssh(lab).ssh, f"{tree}/"]
        rsyncs = [lab.on("source", *rsync, f"{lab.address(h)}:{lab.inbox(h)}") for h in lab.hosts]
        times = medians(
            runs,
            {
                "covey": partial(archiving, lab, tree, [push]),
                "rsync": partial(archiving, lab, tree, rsyncs),
            },
        )
        return [
            Figure("covey's speed / rsync's", times["rsync"] / times["covey"], at_least=2.5),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=100),
        ]
