"""Nomad in a lab, with all that would dial elsewhere turned off."""

import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lab import Lab, Word, run, wait_for
from processor import processes_of

NOMAD = Path(__file__).parent.parent / "target/tools/nomad/bin/nomad"
FINGERPRINTS = "arch,cpu,host,memory,network,nomad,signal,storage,cgroup"


class Nomad:
    """A server on the machine `master`, and a client with `raw_exec` on each host."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.data = Path(lab.stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        lab.stack.callback(self._clean_up)
        self.server = self._start("master", {"server": {"enabled": True, "bootstrap_expect": 1}})
        client = {
            "enabled": True,
            "servers": [lab.address("master")],
            "network_interface": "eth0",
            "cpu_total_compute": 100_000,
            "memory_total_mb": 100_000,
            "options": {"fingerprint.allowlist": FINGERPRINTS, "driver.allowlist": "raw_exec"},
        }
        plugin = {"raw_exec": {"config": {"enabled": True}}}
        for host in lab.hosts:
            self._start(host, {"client": client, "plugin": plugin})
        wait_for("Nomad's clients", self._is_ready, seconds=180)

    def command(self, *words: Word) -> list[Word]:
        address = f"NOMAD_ADDR=http://{self.lab.address('master')}:4646"
        return self.lab.on(
            "source", "env", "NO_PROXY=*", "NOMAD_CLI_SHOW_HINTS=0", address, NOMAD, *words
        )

    def submit(
        self, name: str, count: int, script: str, artifact_url: str = "", kind: str = "service"
    ) -> None:
        """Its instances are spread over the hosts, as Covey's are."""
        task = {
            "Name": "main",
            "Driver": "raw_exec",
            "Config": {"command": "/bin/sh", "args": ["-c", script]},
            "Resources": {"CPU": 10, "MemoryMB": 256},
            "Artifacts": [{"GetterSource": artifact_url}] if artifact_url else [],
        }
        spread = {"Attribute": "${node.unique.id}", "Weight": 100}
        group = {"Name": "main", "Count": count, "Tasks": [task], "Spreads": [spread]}
        if artifact_url:
            group["Constraints"] = [{"Operand": "distinct_hosts", "RTarget": "true"}]
        file = self.data / "job.json"
        file.write_text(json.dumps({"Job": {"ID": name, "Type": kind, "TaskGroups": [group]}}))
        run(*self.command("job", "run", "-detach", "-json", file))

    def time_batch(self, count: int, script: str) -> float:
        def is_complete() -> bool:
            time.sleep(0.5)
            summary = json.loads(run(*self.command("operator", "api", "/v1/job/batch/summary")))
            return bool(summary["Summary"]["main"]["Complete"] == count)

        began = time.monotonic()
        self.submit("batch", count, script, kind="batch")
        wait_for("Nomad's batch", is_complete, seconds=900)
        return time.monotonic() - began

    def remove(self, name: str) -> None:
        run(*self.command("job", "stop", "-detach", "-purge", name))
        daemons = len(self.lab.hosts) + 1
        wait_for("Nomad's tasks to end", lambda: len(processes_of(NOMAD)) == daemons, seconds=180)

    def _start(self, machine: str, role: dict[str, object]) -> subprocess.Popen[str]:
        consul = dict.fromkeys(("auto_advertise", "server_auto_join", "client_auto_join"), False)
        config = {
            "name": machine,
            "data_dir": str(self.data / machine),
            "bind_addr": self.lab.address(machine),
            "disable_update_check": True,
            "log_level": "off",
            "consul": consul,
        }
        file = self.data / f"{machine}.json"
        file.write_text(json.dumps(config | role))
        agent: list[Word] = ["env", "NO_PROXY=*", NOMAD, "agent", "-config", file]
        return self.lab.start(machine, *agent, stderr=self.lab.log)

    def _is_ready(self) -> bool:
        listing = subprocess.run(self.command("node", "status", "-json"), capture_output=True)
        nodes = json.loads(listing.stdout or "[]") if listing.returncode == 0 else []
        ready = [it for it in nodes if it["Status"] == "ready" and it["Drivers"]]
        return len(ready) == len(self.lab.hosts)

    def _clean_up(self) -> None:
        """Its helpers outlive a client, as do the mounts of its tasks."""
        for pid in processes_of(NOMAD):
            with suppress(OSError):
                if Path(f"/proc/{pid}/ns/net").stat().st_ino in self.lab.namespace_ids():
                    os.kill(pid, signal.SIGKILL)
        for line in Path("/proc/mounts").read_text().splitlines():
            if (point := Path(line.split()[1])).is_relative_to(self.data):
                run("umount", "--lazy", point)
