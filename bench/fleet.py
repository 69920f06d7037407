"""A Covey fleet in a lab."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from lab import Lab, Process, Word, read_line, run, wait_for
from processor import Load

BINARIES = (
    Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parent.parent / "target")) / "release"
)
COVEY = BINARIES / "covey"


class Fleet:
    def __init__(
        self,
        lab: Lab,
        flags: dict[str, list[str]] | None = None,
        zones: str = "",
        program: Path = COVEY,
    ) -> None:
        """Each host joins at the master, unless its `flags` say otherwise."""
        self.lab, self.program, self.push_load = lab, program, Load()
        # On a disk, so that the store's and the journals' syncs cost what they do in use.
        data = Path(lab.stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.profile = data / "master" / "admin.toml"
        self.data, self.flags = data, flags or {}
        self.master = self.start_master("master")
        wait_for("the master", self.profile.exists)
        self.token = run(*self.command("token", "create", "--uses", "100000")).strip()
        if zones:
            self.apply(zones)
        self.agents = [self.start_agent(host) for host in lab.hosts]
        wait_for("the agents", lambda: self.has_online(len(lab.hosts)))

    def start_master(self, machine: str, *flags: str) -> Process:
        master: list[Word] = ["master", "--data", self.data / machine, "--name", machine, *flags]
        own = self.flags.get(machine, [])
        return self.lab.start(machine, self.program, *master, *own, stderr=self.lab.log)

    def start_agent(self, host: str, machine: str = "") -> Process:
        """It runs on the machine of its own name, unless another is given."""
        defaults = [f"COVEY_JOIN={self.lab.address('master')}", f"COVEY_DATA={self.data / host}"]
        agent = ["agent", "--name", host, "--token", self.token, *self.flags.get(host, [])]
        return self.lab.start(
            machine or host, "env", *defaults, self.program, *agent, stderr=self.lab.log
        )

    def apply(self, zones: str) -> None:
        (self.data / "zones.toml").write_text(zones)
        subprocess.run(
            self.command("topology", "apply", self.data / "zones.toml"),
            check=True,
            capture_output=True,
        )

    def command(self, *words: Word) -> list[Word]:
        return self.lab.on("source", self.program, "--profile", self.profile, *words)

    def status(self, field: str) -> int:
        return int(json.loads(run(*self.command("status", "--json")))[field])

    def has_online(self, count: int) -> bool:
        return self.status("online") == count

    def push(self, awaited: list[str], only_those: bool = False) -> float:
        """Pushes to every host, or `only_those`, and times the whole command.

        Where only some hosts are awaited, it times from the command's start to the last of their
        results, and then cancels the rest.
        """
        lab, waiting, hashes = self.lab, set(awaited), set()
        push = [
            "push",
            "--json",
            "-w",
            ",".join(awaited if only_those else lab.hosts),
            str(lab.payload),
            f"{lab.inbox('{host}')}/",
        ]
        with lab.copies_to(awaited), self.push_load.measured():
            began = time.monotonic()
            process = lab.start(
                "source", self.program, "--profile", self.profile, *push, stderr=lab.log
            )
            while waiting:
                event = json.loads(read_line(process))
                if event["event"] == "result":
                    if event["status"] != "ok":
                        raise RuntimeError(f"the push failed: {event}")
                    waiting.discard(event["host"])
                    hashes.add(event["blake3"])
            if only_those or awaited == lab.hosts:
                process.wait()
            seconds = time.monotonic() - began
            process.send_signal(signal.SIGTERM)
            process.communicate()
        if hashes != set(run("b3sum", "--no-names", lab.payload).split()):
            raise RuntimeError("a reported hash is not b3sum's")
        return seconds

    def exec(self, *words: str) -> list[Word]:
        return self.command("exec", "-n", "--quiet", *words)

    def memory_mb(self, field: str) -> float:
        """The largest VmRSS (now) or VmHWM (ever) among the agents."""
        return max(memory_mb(agent.pid, field) for agent in self.agents)

    def supervisors(self) -> list[int]:
        lists = (Path(f"/proc/{it.pid}/task/{it.pid}/children").read_text() for it in self.agents)
        return [int(pid) for children in lists for pid in children.split()]


def memory_mb(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / 1e6
