"""What a DBA does with a data directory, a dump and their copies."""

import os
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from figures import Figure, medians
from fleet import Fleet, memory_mb
from lab import Lab, Word, open_lab, run, wait_for
from peers import Ssh, bare_copy, timed
from transfers import make_tree

GIB = 1 << 30
ON_DISK = Path("/var/tmp")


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


class Client:
    """Runs commands at the source, and keeps the peak memory of the last one."""

    def __init__(self) -> None:
        self.peak_mb = 0.0

    def timed(self, command: list[Word], inputs: list[Path] | None = None) -> float:
        """`cat` gives the command any `inputs` on a pipe."""
        began = time.monotonic()
        with subprocess.Popen(["cat", "/dev/null", *(inputs or [])], stdout=subprocess.PIPE) as cat:
            process = subprocess.Popen(command, stdin=cat.stdout, stdout=subprocess.DEVNULL)
            while process.poll() is None:
                # A process that has just ended has no figure.
                with suppress(IndexError):
                    self.peak_mb = memory_mb(process.pid, "VmHWM")
                time.sleep(0.01)
        if process.returncode != 0:
            raise RuntimeError(f"this failed: {command}")
        return time.monotonic() - began


def streaming(lab: Lab, client: Client, command: list[Word]) -> float:
    with lab.copies_to(lab.hosts):
        return client.timed(command, [lab.payload])


def push_of_stdin(fleet: Fleet) -> list[Word]:
    return fleet.command("push", "-a", "--quiet", "-", fleet.lab.inbox("{host}") / "payload")


def dump(runs: int) -> list[Figure]:
    """A 2 GiB stream to 8 hosts, links at 160 Mbit/s; it needs 18 GiB free under /var/tmp"""
    with open_lab(8, 2 * GIB, under=ON_DISK) as lab:
        for machine in lab.machines:
            lab.shape(machine, 160)
        fleet, client = Fleet(lab), Client()
        covey = partial(streaming, lab, client, push_of_stdin(fleet))
        times = medians(runs, {"bare TCP copy": lambda: bare_copy(lab), "covey": covey})
        return [
            Figure("covey / bare copy", times["covey"] / times["bare TCP copy"], at_most=1.15),
            Figure("source's peak memory, MB", client.peak_mb, at_most=100),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=100),
        ]


def piped(runs: int) -> list[Figure]:
    """A 2 GiB stream to one host, unshaped, beside ssh host 'cat >f'"""
    with open_lab(1, 2 * GIB) as lab:
        words = [*Ssh(lab).ssh.split(), lab.address("h1"), f"cat >{lab.inbox('h1')}/payload"]
        commands = {"covey": push_of_stdin(Fleet(lab)), "ssh": lab.on("source", *words)}
        client = Client()
        times = medians(
            runs, {n: partial(streaming, lab, client, it) for n, it in commands.items()}
        )
    return [Figure("covey's speed / ssh's", times["ssh"] / times["covey"], at_least=1.3)]


def long_dump(_: int) -> list[Figure]:
    """Streams of 2 and 20 GiB to one host, once; it needs 22 GiB free under /var/tmp"""
    figures = []
    with open_lab(1, 2 * GIB, under=ON_DISK) as lab:
        fleet, client, copy = Fleet(lab), Client(), lab.inbox("h1") / "payload"
        for count in (1, 10):
            client.timed(push_of_stdin(fleet), [lab.payload] * count)
            run("sh", "-c", 'cat "$@" | cmp - "$0" && rm "$0"', copy, *[lab.payload] * count)
            for end, peak_mb in (("source", client.peak_mb), ("agent", fleet.memory_mb("VmHWM"))):
                figures.append(Figure(f"{2 * count} GiB: {end}'s peak memory, MB", peak_mb, 100))
    return figures


def verify(runs: int) -> list[Figure]:
    """verify of 4 GiB that both ends have in memory, beside rsync -nc"""
    with open_lab(1, 4 * GIB) as lab:
        copy, sent = lab.folder / "copy", []
        run("cp", "-p", lab.payload, copy)
        command = Fleet(lab).command("verify", "-a", "--quiet", lab.payload, copy)
        rsync = [
            "rsync",
            "-nc",
            "-e",
            Ssh(lab).ssh,
            str(lab.payload),
            f"{lab.address('h1')}:{copy}",
        ]

        def covey() -> float:
            before = sum(map(lab.received_bytes, lab.machines))
            seconds = timed([command])
            sent.append(sum(map(lab.received_bytes, lab.machines)) - before)
            return seconds

        times = medians(runs, {"covey": covey, "rsync": lambda: timed([lab.on("source", *rsync)])})
    return [
        Figure("covey's speed / rsync's", times["rsync"] / times["covey"], at_least=2),
        Figure("all bytes on the network, % of the file", 100 * max(sent) / (4 * GIB), at_most=0.1),
    ]


def collect(runs: int) -> list[Figure]:
    """A pull of 20 files from each of 250 hosts, and of 1,000; every host is a real agent"""
    with open_lab(1, 0) as lab:
        fleet, client, peaks = Fleet(lab), Client(), {}
        logs = make_tree(lab.folder / "logs", 20, lambda _: os.urandom(10_000))
        for number in range(1, 1001):
            name = f"n{number}"
            fleet.flags[name] = ["--listen", f"{lab.address('h1')}:{10_000 + number}"]
            fleet.start_agent(name, machine="h1")
            if number % 50 == 0:
                wait_for("the agents", partial(fleet.has_online, number + 1))

        def pull(hosts: int) -> float:
            pulled = lab.folder / "pulled"
            words: list[Word] = ["pull", "--quiet", "-w", f"n[1-{hosts}]", f"{logs}/", pulled]
            seconds = client.timed(fleet.command(*words))
            peaks[hosts] = client.peak_mb
            for number in range(1, hosts + 1):
                run("diff", "-r", logs, pulled / f"n{number}")
            run("rm", "-r", pulled)
            return seconds

        few, many = medians(runs, {f"{n} hosts": partial(pull, n) for n in (250, 1000)}).values()
    return [
        Figure("time for each host, of 1,000 / of 250", many / few / 4, at_most=1.25),
        Figure("sink's peak memory for 1,000, MB", peaks[1000], at_most=100),
        Figure("that / its peak for 250", peaks[1000] / peaks[250], at_most=1.25),
    ]
