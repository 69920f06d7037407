"""The cases for `covey exec`."""

import pwd
import subprocess
import time
from contextlib import suppress
from functools import partial
from statistics import median, quantiles

from figures import Figure, medians
from fleet import Fleet, memory_mb
from lab import Word, open_lab, stop
from peers import Ssh, timed

STREAM_BYTES = 1_000_000_000
LOUD_BYTES = 10_000_000_000
STALL_SECONDS = 10


def short(runs: int) -> list[Figure]:
    """`true` on 32 hosts, beside clush and pdsh over open ssh connections"""
    with open_lab(32, 0) as lab:
        fleet, ssh = Fleet(lab), Ssh(lab)
        ssh.open_connections()
        shell = pwd.getpwuid(0).pw_shell
        contenders = {
            "covey": partial(timed, [fleet.exec("-a", "true")]),
            "clush": partial(ssh.clush, "true"),
            "pdsh": partial(ssh.pdsh, "true"),
            "32 local shells": partial(timed, [[shell, "-c", "true"]] * 32),
        }
        first = {name: contender() for name, contender in contenders.items()}
        times = medians(5 * runs, {name: contenders[name] for name in first})
        supervisor_mb = max(memory_mb(pid, "VmRSS") for pid in fleet.supervisors())
    return [
        Figure("covey's speed / clush's", times["clush"] / times["covey"], at_least=9),
        Figure("  with no work but the shells' own", times["clush"] / times["32 local shells"]),
        Figure("covey's speed / pdsh's", times["pdsh"] / times["covey"], at_least=4),
        Figure("covey's first command ever, s", first["covey"]),
        Figure("an idle supervisor's memory, MB", supervisor_mb, at_most=20),
    ]


def latency(_: int) -> list[Figure]:
    """From a line's writing to its arrival, with 32 hosts each writing 20 a second"""
    ticker = "sleep 1; for i in {1..100}; do echo $EPOCHREALTIME; read -t 0.05 <> <(:); done; true"
    with open_lab(32, 0) as lab:
        command = Fleet(lab).exec("-a", "-N", "--argv", "bash", "-c", ticker)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            delays = [1000 * (time.time() - float(line)) for line in client.stdout or []]
    if len(delays) != 3200:
        raise RuntimeError(f"{len(delays)} lines came, of 3200")
    return [
        Figure("median, ms", median(delays)),
        Figure("99th percentile, ms", quantiles(delays, n=100)[-1]),
        Figure("slowest line, ms", max(delays), at_most=50),
    ]


def counted(command: list[Word], size_bytes: int) -> float:
    """Times a command whose output must have this size."""
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        count = int(subprocess.check_output(["wc", "-c"], stdin=client.stdout))
    if client.returncode or count != size_bytes:
        raise RuntimeError(f"{command} printed {count} bytes, and exited with {client.returncode}")
    return time.monotonic() - began


def stream(runs: int) -> list[Figure]:
    """1 GB of output from one host, in lines of 100 bytes, beside ssh"""
    with open_lab(1, 0) as lab:
        with lab.payload.open("wb") as file:
            file.writelines((b"x" * 99 + b"\n") * 10_000 for _ in range(STREAM_BYTES // 10**6))
        fleet, ssh, cat = Fleet(lab), Ssh(lab), f"cat {lab.payload}"
        labelled_bytes = STREAM_BYTES // 100 * len("h1: " + "x" * 100)
        times = medians(
            runs,
            {
                "covey": partial(counted, fleet.exec("-a", cat), labelled_bytes),
                "covey -N": partial(counted, fleet.exec("-a", "-N", cat), STREAM_BYTES),
                "ssh": partial(counted, ssh.one(cat), STREAM_BYTES),
            },
        )
    return [
        Figure("covey's MB/s", STREAM_BYTES / 1e6 / times["covey"], at_least=100),
        Figure("covey's MB/s with -N", STREAM_BYTES / 1e6 / times["covey -N"], at_least=100),
        Figure("covey's speed with -N / ssh's", times["ssh"] / times["covey -N"]),
    ]


def loud(runs: int) -> list[Figure]:
    """A host prints 10 GB, to a client that reads and then to one that has stopped"""
    with open_lab(32, 0) as lab:
        fleet = Fleet(lab)
        printer = fleet.exec("-w", "h1", "-N", f"head -c {LOUD_BYTES} /dev/zero")

        def other_job() -> float:
            return median(timed([fleet.exec("-a", "true")]) for _ in range(3 * runs))

        def master_mb() -> float:
            return memory_mb(fleet.master.pid, "VmHWM")

        alone, before = other_job(), master_mb()
        with subprocess.Popen(printer, stdout=subprocess.PIPE) as client:
            counter = subprocess.Popen(["wc", "-c"], stdin=client.stdout, stdout=subprocess.PIPE)
            time.sleep(2)
            beside_loud, client_mb = other_job(), 0.0
            while client.poll() is None:
                # An ended process has no figure.
                with suppress(IndexError):
                    client_mb = memory_mb(client.pid, "VmHWM")
                time.sleep(0.1)
        if int(counter.communicate()[0]) != LOUD_BYTES:
            raise RuntimeError("some of the output is missing")

        stalled = subprocess.Popen(printer, stdout=subprocess.PIPE)
        lab.stack.callback(stop, stalled)
        time.sleep(2)
        beside_stalled = other_job()
        # The task fills its spool, and then waits for the client.
        time.sleep(STALL_SECONDS)
        client_mb = max(client_mb, memory_mb(stalled.pid, "VmHWM"))
        supervisor_mb = max(memory_mb(pid, "VmHWM") for pid in fleet.supervisors())
        if int(subprocess.check_output(["wc", "-c"], stdin=stalled.stdout)) != LOUD_BYTES:
            raise RuntimeError("some of the output is missing after the stall")
        return [
            Figure("another job alone, s", alone),
            Figure("beside the loud one, s", beside_loud),
            Figure("beside the stalled one / alone", beside_stalled / alone, at_most=1.5),
            Figure("growth of the master's peak memory, MB", master_mb() - before, at_most=50),
            Figure("client's peak memory, MB", client_mb, at_most=50),
            Figure("agent's peak memory, MB", fleet.memory_mb("VmHWM"), at_most=50),
            Figure("supervisor's peak memory, MB", supervisor_mb, at_most=50),
        ]
