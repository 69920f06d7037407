"""Hosts in network namespaces, on bridges in a namespace of their own, with no route out."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

Word = str | Path
Process = subprocess.Popen[str]
Networks = Mapping[str, list[int]]

# The bucket holds 5 ms at 50 Mbit/s, and the queue 50 ms at any rate.
TBF = ["burst", "32kb", "latency", "50ms"]


def run(*command: Word) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_for(what: str, is_ready: Callable[[], bool], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)


def stop(process: subprocess.Popen[str] | subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class Lab:
    """The machines `master`, `source` and `h1` to `hN`, and a folder for their files.

    Each is on network 0, unless `networks` says otherwise, which can also add machines. Nothing
    routes between networks.
    """

    def __init__(self, stack: ExitStack, host_count: int, under: Path, networks: Networks) -> None:
        self.stack = stack
        self.hosts = [f"h{number}" for number in range(1, host_count + 1)]
        self.machines = list(dict.fromkeys(["master", "source", *self.hosts, *networks]))
        self.folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-bench-", dir=under))
        )
        self.payload = self.folder / "payload"
        self.log = stack.enter_context((self.folder / "log").open("a"))
        self._add_namespace("switch")
        self.networks = {machine: networks.get(machine, [0]) for machine in self.machines}
        for net in {net for nets in self.networks.values() for net in nets}:
            self.ip("switch", f"link add bridge{net} up type bridge")
        for machine, nets in self.networks.items():
            self._add_namespace(machine)
            self.ip(machine, "link set lo up")
            for net in nets:
                peer = f"type veth peer name eth{net} netns {self._namespace(machine)}"
                self.ip("switch", f"link add {machine}-port{net} master bridge{net} up {peer}")
                self.ip(machine, f"address add {self.address(machine, net)}/24 dev eth{net}")
                self.ip(machine, f"link set eth{net} up")

    def address(self, machine: str, net: int = 0) -> str:
        return f"10.77.{net}.{self.machines.index(machine) + 1}"

    def shape(self, machine: str, mbit: float, net: int = 0) -> None:
        """Limits a machine's link in both directions."""
        for end, device in ((machine, f"eth{net}"), ("switch", f"{machine}-port{net}")):
            qdisc = f"qdisc replace dev {device} root tbf rate {mbit}mbit".split()
            run("tc", "-n", self._namespace(end), *qdisc, *TBF)

    def unplug(self, machine: str) -> None:
        """At the switch, so that no one is told."""
        self.ip("switch", f"link set {machine}-port0 nomaster")

    def lengthen(self, machine: str, one_way_ms: int, loss_percent: float) -> None:
        """Puts a delay and a loss, in each direction, between a machine and network 0."""
        hub = self.folder / "hub"
        self.ip("switch", "link add detour up type bridge")
        self.ip("switch", f"link set {machine}-port0 master detour")
        for tap, bridge in (("near", "detour"), ("far", "bridge0")):
            self.ip("switch", f"tuntap add {tap} mode tap")
            self.ip("switch", f"link set {tap} master {bridge} txqueuelen 10000 up")
        self.start("switch", "vde_switch", "--hub", "--tap", "near", "--sock", hub, stderr=self.log)
        wait_for("the hub", (hub / "ctl").exists)
        faults = ["-d", str(one_way_ms), "-l", str(loss_percent)]
        self.start("switch", "wirefilter", "-v", f"{hub}:tap://far", *faults, stderr=self.log)

    def sent_bytes(self, machine: str, device: str = "eth0") -> int:
        """What has left by a shaped link, with the headers of every packet."""
        stats = run(
            "tc", "-n", self._namespace(machine), "-s", "-j", "qdisc", "show", "dev", device
        )
        return int(json.loads(stats)[0]["bytes"])

    def received_bytes(self, machine: str) -> int:
        stats = run("ip", "-n", self._namespace(machine), "-s", "-j", "link", "show", "eth0")
        return int(json.loads(stats)[0]["stats64"]["rx"]["bytes"])

    def ip(self, machine: str, command: str) -> None:
        run("ip", "-n", self._namespace(machine), *command.split())

    def on(self, machine: str, *command: Word) -> list[Word]:
        """The command that runs `command` in a machine's network."""
        return ["nsenter", f"--net=/run/netns/{self._namespace(machine)}", *command]

    def start(self, machine: str, *command: Word, stderr: IO[str] | None = None) -> Process:
        """Starts a process, which ends with the lab at the latest."""
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            self.on(machine, *command), stdin=pipe, stdout=pipe, stderr=stderr, text=True
        )
        self.stack.callback(stop, process)
        return process

    def mount(self, file_system: str, size_bytes: int) -> Path:
        """A new file system, in a sparse file."""
        image, point = self.folder / f"{file_system}.image", self.folder / file_system
        point.mkdir()
        run("truncate", "--size", str(size_bytes), image)
        run(f"mkfs.{file_system}", "-q", image)
        run("mount", "-o", "loop", image, point)
        self.stack.callback(run, "umount", "--lazy", point)
        return point

    def make_payload(self, size_bytes: int) -> None:
        with self.payload.open("wb") as file:
            for done in range(0, size_bytes, 16 << 20):
                file.write(os.urandom(min(16 << 20, size_bytes - done)))

    def inbox(self, host: str) -> Path:
        return self.folder / "copies" / host

    @contextmanager
    def copies_to(self, hosts: list[str]) -> Iterator[None]:
        """Gives every host an empty inbox, and then demands a true copy in those of `hosts`."""
        for host in self.hosts:
            self.inbox(host).mkdir(parents=True)
        yield
        files = [self.payload, *(self.inbox(host) / self.payload.name for host in hosts)]
        if len(set(run("b3sum", "--no-names", *files).split())) != 1:
            raise RuntimeError("a copy differs from the payload")
        shutil.rmtree(self.folder / "copies")

    def namespace_ids(self) -> set[int]:
        return {Path("/run/netns", self._namespace(it)).stat().st_ino for it in self.machines}

    def _namespace(self, machine: str) -> str:
        return f"{self.folder.name}-{machine}"

    def _add_namespace(self, machine: str) -> None:
        run("ip", "netns", "add", self._namespace(machine))
        self.stack.callback(run, "ip", "netns", "delete", self._namespace(machine))


@contextmanager
def open_lab(
    host_count: int,
    size_bytes: int,
    under: Path = Path("/dev/shm"),
    networks: Networks | None = None,
) -> Iterator[Lab]:
    with ExitStack() as stack:
        lab = Lab(stack, host_count, under, networks or {})
        lab.make_payload(size_bytes)
        yield lab


def read_line(process: Process) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise RuntimeError(f"{process.args!r} ended early")
    return str(line)
