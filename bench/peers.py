"""What Covey is compared with. Each does the same work, and gives the seconds taken."""

import random
import subprocess
import sys
import time
from pathlib import Path

from fleet import BINARIES
from lab import Lab, Word, read_line, run, stop, wait_for
from processor import Load

BASELINE = BINARIES / "covey-baseline"
TORRENT_PEER = Path(__file__).with_name("torrent_peer.py")
CHAIN_PEER = Path(__file__).with_name("chain_peer.py")


def timed(commands: list[list[Word]]) -> float:
    """Runs the commands all at once."""
    began = time.monotonic()
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    if any([process.wait() for process in processes]):
        raise RuntimeError(f"one of these failed: {commands}")
    return time.monotonic() - began


def bare_copy(lab: Lab, sender: str = "source", host: str = "", net: int = 0) -> float:
    host = host or lab.hosts[-1]
    address = f"{lab.address(host, net)}:9000"
    with lab.copies_to([host]):
        receiver = lab.start(host, BASELINE, "receive", address, lab.inbox(host) / lab.payload.name)
        read_line(receiver)
        return timed([lab.on(sender, BASELINE, "send", address, lab.payload)])


def bare_loop(lab: Lab) -> float:
    copies = [lab.inbox(host) / lab.payload.name for host in lab.hosts]
    with lab.copies_to(lab.hosts):
        return timed([lab.on("source", BASELINE, "loop", lab.payload, *copies)])


def tls_chain(lab: Lab, load: Load) -> float:
    """Each host passes the bytes on to the next. Starting the processes is not timed."""
    pem, machines = lab.folder / "chain.pem", ["source", *lab.hosts]
    key = ["-newkey", "ed25519", "-nodes", "-keyout", "-", "-addext", "subjectAltName=DNS:chain"]
    request = ["openssl", "req", "-x509", "-subj", "/CN=chain", *key]
    pem.write_bytes(subprocess.run(request, check=True, capture_output=True).stdout)
    addresses = ["-", *map(lab.address, lab.hosts), "-"]
    files = [lab.payload, *(lab.inbox(host) / lab.payload.name for host in lab.hosts)]
    with lab.copies_to(lab.hosts):
        peers = [
            lab.start(machine, sys.executable, CHAIN_PEER, pem, files[at], *addresses[at : at + 2])
            for at, machine in enumerate(machines)
        ]
        for peer in peers:
            read_line(peer)
        began = time.monotonic()
        with load.measured():
            for peer in peers:
                print("go", file=peer.stdin, flush=True)
            for peer in peers:
                read_line(peer)
        return time.monotonic() - began


def libtorrent(lab: Lab, tuning: str, awaited: list[str]) -> float:
    """Making the torrent and starting the sessions are not timed."""
    torrent, machines = lab.folder / "torrent", ["source", *lab.hosts]
    run(sys.executable, TORRENT_PEER, "make", tuning, torrent, lab.payload)
    # Each dials the five after it in a random ring, and so has ten neighbours.
    ring = [lab.address(machine) for machine in random.sample(machines, len(machines))] * 2
    with lab.copies_to(awaited):
        peers = {}
        for machine in machines:
            role, folder = (
                ("seed", lab.folder) if machine == "source" else ("fetch", lab.inbox(machine))
            )
            at = ring.index(lab.address(machine))
            peers[machine] = lab.start(
                machine,
                sys.executable,
                TORRENT_PEER,
                role,
                tuning,
                torrent,
                folder,
                *ring[at : at + 6],
            )
        for peer in peers.values():
            read_line(peer)
        began = time.monotonic()
        for peer in peers.values():
            print("go", file=peer.stdin, flush=True)
        for host in awaited:
            read_line(peers[host])
        seconds = time.monotonic() - began
        # It may still be writing, which a clean exit waits for and its time leaves out.
        for host in awaited:
            peers[host].communicate()
        for peer in peers.values():
            stop(peer)
    return seconds


class Ssh:
    """An sshd on every host, and the tools that go through it."""

    def __init__(self, lab: Lab, hosts: list[str] | None = None) -> None:
        self.lab, self.config, self.hosts = lab, lab.folder / "ssh-config", hosts or lab.hosts
        self.config.touch()
        key = lab.folder / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        Path("/run/sshd").mkdir(exist_ok=True)
        options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none", "UsePAM=no"]
        # A login shell's start-up files are no part of a peer's cost.
        options += [f"SetEnv=HOME={lab.folder}"]
        sshd = [
            "/usr/sbin/sshd",
            "-D",
            "-f",
            "/dev/null",
            "-h",
            str(key),
            *(f"-o{o}" for o in options),
        ]
        for host in self.hosts:
            lab.start(host, *sshd)
        # The fastest cipher that OpenSSH has on these processors, and the one that Covey uses.
        self.ssh = f"ssh -F {self.config} -i {key} -c aes128-gcm@openssh.com -oLogLevel=quiet"
        self.ssh += " -oKexAlgorithms=curve25519-sha256"
        self.ssh += " -oBatchMode=yes -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
        wait_for("the ssh servers", lambda: all(map(self._answers, self.hosts)))

    def rsync(self) -> float:
        """One to each host at once."""
        lab = self.lab
        rsync = ["rsync", "--whole-file", "-e", self.ssh, str(lab.payload)]
        with lab.copies_to(self.hosts):
            return timed(
                [lab.on("source", *rsync, f"{lab.address(h)}:{lab.inbox(h)}/") for h in self.hosts]
            )

    def open_connections(self) -> None:
        """From here on, each ssh uses a connection that is already open."""
        # In a file, since clush and pdsh each have a meaning of their own for a `%`.
        self.config.write_text(f"ControlPath {self.lab.folder}/ssh-%h\n")
        for address in map(self.lab.address, self.lab.hosts):
            self.lab.start("source", *self.ssh.split(), "-M", "-N", address)
            wait_for("an ssh connection", (self.lab.folder / f"ssh-{address}").exists)

    def clush(self, command: str) -> float:
        options = self.ssh.removeprefix("ssh ")
        return timed([self.lab.on("source", "clush", "-Sn", "-o", options, *self._all(), command)])

    def pdsh(self, command: str) -> float:
        options = f"PDSH_SSH_ARGS_APPEND={self.ssh.removeprefix('ssh ')}"
        pdsh = ["env", options, "pdsh", "-S", "-R", "ssh", *self._all(), command]
        return timed([self.lab.on("source", *pdsh)])

    def one(self, command: str) -> list[Word]:
        """The command that runs `command` on the first host."""
        return self.lab.on("source", *self.ssh.split(), "-n", self.lab.address("h1"), command)

    def _all(self) -> list[str]:
        return ["-f", "64", "-w", ",".join(map(self.lab.address, self.lab.hosts))]

    def _answers(self, host: str) -> bool:
        command = self.lab.on("source", *self.ssh.split(), self.lab.address(host), "true")
        return subprocess.run(command, check=False).returncode == 0
