"""The cases for folders, huge files, deltas and limits."""

import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from figures import Figure, medians
from fleet import Fleet
from lab import Lab, Word, open_lab, run
from peers import BASELINE, Ssh, timed

MIB = 1 << 20
GIB = 1 << 30


def result_of(command: list[Word]) -> dict[str, Any]:
    """The one host's result, of a job that must succeed."""
    events = map(json.loads, run(*command, "--json").splitlines())
    return dict(next(event for event in events if event["event"] == "result"))


def b3sum(path: Path) -> str:
    return run("b3sum", "--no-names", path).strip()


def copying_tree(lab: Lab, tree: Path, commands: list[list[Word]]) -> float:
    """Times commands that must leave a true copy of `tree` in every host's inbox."""
    for host in lab.hosts:
        lab.inbox(host).mkdir(parents=True)
    seconds = timed(commands)
    timed([["diff", "-rq", "--no-dereference", tree, lab.inbox(host)] for host in lab.hosts])
    timed([["rm", "-r", lab.inbox(host)] for host in lab.hosts])
    return seconds


def pushing_tree(fleet: Fleet, tree: Path) -> float:
    push = fleet.command("push", "-a", "--quiet", f"{tree}/", fleet.lab.inbox("{host}"))
    return copying_tree(fleet.lab, tree, [push])


def updating(lab: Lab, copy: Path, old: bytes, command: list[Word]) -> float:
    """Times a command that must bring `copy` from its `old` bytes to the payload's."""
    copy.write_bytes(old)
    seconds = timed([command])
    if b3sum(copy) != b3sum(lab.payload):
        raise RuntimeError(f"{command} left a copy that differs")
    return seconds


def make_tree(root: Path, files: int, contents: Callable[[int], bytes]) -> Path:
    """A hundred files to a folder."""
    for number in range(files):
        path = root / str(number // 100) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents(number))
    return root


def overwritten(old: bytes) -> bytes:
    """1 GiB with 1% of it replaced, in runs of 1 MiB that are not aligned with pieces."""
    new = bytearray(old)
    for run_at in range(12_345, GIB - MIB, GIB // 11):
        new[run_at : run_at + MIB] = os.urandom(MIB)
    return bytes(new)


def tree(runs: int) -> list[Figure]:
    """The Rust toolchain's HTML docs to 8 hosts, beside rsync"""
    docs = Path(run("rustc", "--print", "sysroot").strip()) / "share/doc/rust/html"
    sizes = [path.stat().st_size for path in docs.rglob("*") if path.is_file()]
    with open_lab(8, 0) as lab:
        fleet, source = Fleet(lab), shutil.copytree(docs, lab.folder / "docs", symlinks=True)
        rsync: list[Word] = ["rsync", "-a", "-e", Ssh(lab).ssh, f"{source}/"]
        rsyncs = [lab.on("source", *rsync, f"{lab.address(h)}:{lab.inbox(h)}") for h in lab.hosts]
        times = medians(
            runs,
            {
                "covey": partial(pushing_tree, fleet, source),
                "rsync": partial(copying_tree, lab, source, rsyncs),
            },
        )
        return [
            Figure("files", len(sizes), at_least=40_000),
            Figure("MB", sum(sizes) / 1e6),
            Figure("covey's speed / rsync's", times["rsync"] / times["covey"], at_least=1.5),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=100),
        ]


def large(runs: int) -> list[Figure]:
    """One 4 GiB file from host to host, beside rsync"""
    with open_lab(2, 4 * GIB) as lab:
        fleet, inbox = Fleet(lab), f"{lab.inbox('h2')}/"
        push = fleet.command("push", "-w", "h2", "--quiet", f"h1:{lab.payload}", inbox)
        rsync = ["rsync", "--whole-file", "-e", Ssh(lab).ssh, str(lab.payload)]

        def copying(command: list[Word]) -> float:
            with lab.copies_to(["h2"]):
                return timed([command])

        times = medians(
            runs,
            {
                "covey": partial(copying, push),
                "rsync": partial(copying, lab.on("h1", *rsync, f"{lab.address('h2')}:{inbox}")),
            },
        )
        probing = float(run(BASELINE, "probe", lab.payload))
    return [
        Figure("trying to compress it, % of the time", 100 * probing / times["covey"], at_most=3),
        Figure("covey's MB/s", 4 * GIB / 1e6 / times["covey"]),
        Figure("covey's speed / rsync's", times["rsync"] / times["covey"], at_least=1.5),
    ]


def delta(_: int) -> list[Figure]:
    """1 GiB over an older version, once each, beside rsync; bytes by the kernel's counters"""
    with open_lab(1, GIB) as lab:
        fleet, copy, old = Fleet(lab), lab.folder / "copy", lab.payload.read_bytes()
        rsync = ["rsync", "-I", "-e", Ssh(lab).ssh, str(lab.payload), f"{lab.address('h1')}:{copy}"]
        commands = {
            "covey": fleet.command("push", "-a", "--quiet", lab.payload, copy),
            "rsync": lab.on("source", *rsync),
        }
        figures = []
        for change, new, limit in (
            ("unchanged", old, 0.1),
            ("1% overwritten", overwritten(old), 3),
            ("100 bytes inserted", old[:5000] + os.urandom(100) + old[5000:], 2),
        ):
            lab.payload.write_bytes(new)
            for name, command in commands.items():
                before, seconds = lab.received_bytes("h1"), updating(lab, copy, old, command)
                share = 100 * (lab.received_bytes("h1") - before) / GIB
                most = limit if name == "covey" else None
                figures += [Figure(f"{change}: {name}, % received", share, at_most=most)]
                figures += [Figure(f"{change}: {name}, s", seconds)]
        return figures


def cloned(_: int) -> list[Figure]:
    """1 GiB with 1% overwritten, beside its --basis on a file system too small for two copies"""
    with open_lab(1, GIB, under=Path("/var/tmp")) as lab:
        fleet, old, figures = Fleet(lab), lab.payload.read_bytes(), []
        lab.payload.write_bytes(overwritten(old))
        for file_system in ("xfs", "btrfs"):
            folder = lab.mount(file_system, 2 * GIB)
            (folder / "old").write_bytes(old)
            os.sync()
            before = shutil.disk_usage(folder).used
            run(*fleet.command("push", "-a", "--quiet", lab.payload, folder, "--basis", "old"))
            os.sync()
            share = 100 * (shutil.disk_usage(folder).used - before) / GIB
            if (
                b3sum(folder / "payload") != b3sum(lab.payload)
                or old != (folder / "old").read_bytes()
            ):
                raise RuntimeError(f"the copy or its basis is wrong on {file_system}")
            figures += [Figure(f"{file_system}: new space, % of the file", share, at_most=3)]
        return figures


def scale(runs: int) -> list[Figure]:
    """Ten times the files, and ten times the bytes, to one host"""
    with open_lab(1, 0) as lab:
        fleet, trees = Fleet(lab), {}
        for name, files, size_bytes in (
            ("20,000 files", 20_000, 2000),
            ("200,000 files", 200_000, 2000),
            ("400 MiB", 1, 400 * MIB),
            ("4,000 MiB", 1, 4000 * MIB),
        ):
            trees[name] = lab.folder / name
            for number in range(files):
                path = trees[name] / str(number // 100) / str(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    step = min(size_bytes, MIB)
                    file.writelines(os.urandom(step) for _ in range(size_bytes // step))
        contenders = {it: partial(pushing_tree, fleet, trees[it]) for it in trees}
        # A virtual machine may pay more for memory that it has not used lately, which this shows.
        for name in ("400 MiB", "4,000 MiB"):
            copy: list[Word] = ["cp", "-aT", trees[name], lab.inbox("h1")]
            contenders[f"cp, {name}"] = partial(copying_tree, lab, trees[name], [copy])
        times = medians(runs, contenders)
    return [
        Figure("10 x the files", times["200,000 files"] / times["20,000 files"], at_most=11),
        Figure("10 x the bytes", times["4,000 MiB"] / times["400 MiB"], at_most=11),
        Figure("10 x the bytes, by cp", times["cp, 4,000 MiB"] / times["cp, 400 MiB"]),
    ]


def sparse(_: int) -> list[Figure]:
    """A sparse 1 TiB file with 16 MiB of data at each end, host to host on disk, once"""
    with open_lab(2, 16 * MIB, under=Path("/var/tmp")) as lab:
        fleet, copy, end = Fleet(lab), lab.folder / "copy", os.urandom(16 * MIB)
        with lab.payload.open("r+b") as file:
            file.seek((1 << 40) - len(end))
            file.write(end)
        result = result_of(fleet.command("push", "-w", "h2", f"h1:{lab.payload}", copy))
        figures = [
            Figure("covey, s", result["seconds"]),
            Figure("MB received", result["received_bytes"] / 1e6, at_most=34),
            Figure("the copy's MB on disk", copy.stat().st_blocks * 512 / 1e6, at_most=34),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=100),
        ]
        if b3sum(copy) != result["blake3"]:
            raise RuntimeError("the copy does not have the hash that was reported")
        return figures


def guest(_: int) -> list[Figure]:
    """Limits on rate, fairness, a ping beside a saturated link, and compression"""
    with open_lab(4, 100_000_000) as lab:
        fleet = Fleet(lab, {"h4": ["--limit-rate", "40MB/s"]})

        def push(hosts: str, name: str, *flags: str, source: Path = lab.payload) -> list[Word]:
            dest = lab.inbox("{host}") / name
            return fleet.command("push", "-w", hosts, "--quiet", source, dest, *flags)

        limited = timed([push("h[1-3]", "limited", "--limit-rate", "20MB/s")])
        pull = ["pull", "-w", "h1", "--quiet", "--limit-rate", "20MB/s", str(lab.payload)]
        pulled = timed([fleet.command(*pull, lab.folder / "pulled")])
        with ThreadPoolExecutor() as pool:
            shared = list(pool.map(timed, [[push("h4", "first")], [push("h4", "second")]]))

        lab.shape("h1", 100)
        ping = [fleet.command("ping", "-w", "h1", "--quiet")]
        with ThreadPoolExecutor() as pool:
            saturating = pool.submit(timed, [push("h1", "saturating")])
            time.sleep(1)
            beside = median(timed(ping) for _ in range(20))
        text = lab.folder / "text"
        text.write_text("".join(f"12:00:{n % 60:02} GET /item/{n} 200\n" for n in range(3_500_000)))
        compressed = timed([push("h1", "text", source=text)]) / text.stat().st_size * 1e8
    return [
        Figure("a push's rate / its limit", 5 / limited, at_least=0.95, at_most=1.05),
        Figure("a pull's rate / its limit", 5 / pulled, at_least=0.95, at_most=1.05),
        Figure("two jobs' rate / their agent's cap", 5 / max(shared), at_least=0.95, at_most=1.05),
        Figure("the slower of them / the faster", max(shared) / min(shared), at_most=1.1),
        Figure("a ping on a saturated link, ms", 1000 * beside, at_most=100),
        Figure("speed of a log / of noise, at 100 Mbit/s", saturating.result() / compressed),
    ]
