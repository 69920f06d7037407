"""Artifacts, syncs, and the agents' registry."""

import hashlib
import json
import shutil
import subprocess
import time
from itertools import count, cycle
from pathlib import Path
from statistics import median

from crowds import Crowd, cpu_seconds
from figures import Figure, medians
from fleet import Fleet, memory_mb
from lab import Lab, open_lab, run, stop, wait_for
from peers import bare_copy, timed

MIB = 1 << 20
SIZE_BYTES = 64 * MIB
REGISTRY_PORT = 5000
NAMES = (f"app{number}" for number in count(1))


def shape_all(lab: Lab, mbit: float) -> None:
    for machine in lab.machines:
        lab.shape(machine, mbit)


def put(fleet: Fleet, source: Path | str) -> str:
    """Each time under a new name, so that no host has a base for a delta. Returns the name."""
    name = next(NAMES)
    run(*fleet.command("artifact", "put", f"{name}:1", source))
    return name


def push(fleet: Fleet, name: str, hosts: list[str]) -> float:
    words = ["-w", ",".join(hosts), f"artifact://{name}:1", f"{fleet.lab.inbox('{host}')}/"]
    with fleet.lab.copies_to(hosts):
        return timed([fleet.command("push", "--quiet", *words)])


def artifact(runs: int) -> list[Figure]:
    """A 64 MiB artifact to 32 hosts at 50 Mbit/s, beside a push; and then to 8 more"""
    with open_lab(40, SIZE_BYTES) as lab:
        fleet = Fleet(lab)
        first, late = lab.hosts[:32], lab.hosts[32:]
        names = [put(fleet, lab.payload) for _ in range(runs)]
        shape_all(lab, 50)
        keeper_bytes = []

        def push_to_late_hosts() -> float:
            before = lab.sent_bytes("master")
            seconds = push(fleet, names.pop(), late)
            keeper_bytes.append(lab.sent_bytes("master") - before)
            return seconds

        times = medians(
            runs,
            {
                "bare TCP copy": lambda: bare_copy(lab),
                "push": lambda: fleet.push(first, only_those=True),
                "artifact": lambda: push(fleet, names[-1], first),
                "8 late hosts": push_to_late_hosts,
            },
        )
    late_ratio = times["8 late hosts"] / times["bare TCP copy"]
    return [
        Figure("artifact / push", times["artifact"] / times["push"], at_most=1.03),
        Figure("late hosts / bare copy", late_ratio, at_most=1.2),
        Figure("keeper's bytes to them / size", median(keeper_bytes) / SIZE_BYTES, at_most=0.1),
    ]


def roomy_artifact(runs: int) -> list[Figure]:
    """That artifact beside that push, on links so slow (20 Mbit/s) that the cores have room"""
    with open_lab(32, SIZE_BYTES) as lab:
        fleet = Fleet(lab)
        names = [put(fleet, lab.payload) for _ in range(runs)]
        shape_all(lab, 20)
        contenders = {
            "push": lambda: fleet.push(lab.hosts),
            "artifact": lambda: push(fleet, names.pop(), lab.hosts),
        }
        times = medians(runs, contenders)
    return [Figure("artifact / push", times["artifact"] / times["push"], at_most=1.03)]


def switch(runs: int) -> list[Figure]:
    """A small sync on 32 hosts: a switch between versions that they hold, and a host's return"""
    with open_lab(32, 0) as lab:
        fleet = Fleet(lab)
        for version in "12":
            build = lab.folder / version
            build.mkdir()
            (build / "version").write_text(version)
            (build / "program").write_bytes(bytes(100_000))
            run(*fleet.command("artifact", "put", f"app:{version}", build))
        versions = cycle("21")

        def move_tag(awaited: list[str]) -> float:
            version = next(versions)
            commands = (["artifact", "tag", f"app:{version}", "prod"], ["sync", "wait", "app"])
            seconds = sum(timed([fleet.command(*words)]) for words in commands)
            if {(lab.inbox(host) / "version").read_text() for host in awaited} != {version}:
                raise RuntimeError("a host has another version")
            return seconds

        def miss_and_return() -> float:
            stop(fleet.agents[0])
            wait_for("h1 to go", lambda: fleet.has_online(31))
            move_tag(lab.hosts[1:])
            began = time.monotonic()
            fleet.agents[0] = fleet.start_agent("h1")
            listing = fleet.command("sync", "list", "--json")
            wait_for("h1", lambda: json.loads(run(*listing))["current"] == 32)
            return time.monotonic() - began

        run(*fleet.command("artifact", "tag", "app:1", "prod"))
        run(*fleet.command("sync", "add", "app", "-a", "artifact://app:prod", lab.inbox("{host}")))
        run(*fleet.command("sync", "wait", "app"))
        move_tag(lab.hosts)
        contenders = {
            "exec true": lambda: timed([fleet.exec("-a", "true")]),
            "tag and wait": lambda: move_tag(lab.hosts),
        }
        times = medians(7 * runs, contenders)
        back = medians(runs, {"from an agent's start": miss_and_return})
    return [
        Figure("switch / exec true", times["tag and wait"] / times["exec true"], at_most=2),
        Figure("from a host's return to current, s", back["from an agent's start"], at_most=2),
    ]


def idle(_: int) -> list[Figure]:
    """1,000 idle syncs on 10,000 stand-ins: 10 on all of them, and the others on 200 each"""
    with open_lab(1, 1) as lab:
        crowd = Crowd(lab, 10_000)
        fleet, name = crowd.fleet, put(crowd.fleet, lab.payload)

        def measure_rest() -> tuple[float, float]:
            """The master's processor time in half a minute, and its memory."""
            time.sleep(15)
            before = cpu_seconds(fleet.master.pid)
            time.sleep(30)
            return cpu_seconds(fleet.master.pid) - before, memory_mb(fleet.master.pid, "RssAnon")

        def are_current() -> bool:
            lines = run(*fleet.command("sync", "list", "--json")).splitlines()
            return {json.loads(line)["state"] for line in lines} == {"current"}

        without = measure_rest()
        for number in range(1000):
            first = number % 50 * 200 + 1
            hosts = "s*" if number < 10 else f"s[{first}-{first + 199}]"
            words = [f"s{number}", "-w", hosts, f"artifact://{name}:1", f"/srv/{number}"]
            run(*fleet.command("sync", "add", "-l", "stand-in", *words))
            if number < 10:
                run(*fleet.command("sync", "wait", f"s{number}", "--json"))
        wait_for("the syncs", are_current, seconds=600)
        with_syncs = measure_rest()
    return [
        Figure("master's share of a core without them", without[0] / 30),
        Figure("with them", with_syncs[0] / 30, at_most=without[0] / 30 + 0.005),
        Figure("master's heap without them, MB", without[1]),
        Figure("with them, MB", with_syncs[1]),
    ]


def write_image(lab: Lab) -> Path:
    """A layout whose one layer is the lab's payload."""
    layout = lab.folder / "layout"
    (layout / "blobs/sha256").mkdir(parents=True)

    def add(kind: str, content: bytes) -> dict[str, object]:
        digest = hashlib.sha256(content).hexdigest()
        (layout / "blobs/sha256" / digest).write_bytes(content)
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}

    manifest = {
        "schemaVersion": 2,
        "config": add("config.v1+json", b'{"os":"linux","architecture":"amd64"}'),
        "layers": [add("layer.v1.tar", lab.payload.read_bytes())],
    }
    image = add("manifest.v1+json", json.dumps(manifest).encode())
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [image]}))
    (layout / "oci-layout").write_text('{"imageLayoutVersion":"1.0.0"}')
    return layout


def registry(runs: int) -> list[Figure]:
    """16 `skopeo` pulls of a 32 MiB image at once, at 50 Mbit/s, beside one `docker-registry`"""
    with open_lab(16, 32 * MIB) as lab:
        own = f"127.0.0.1:{REGISTRY_PORT}"
        fleet = Fleet(lab, {host: ["--registry", own] for host in lab.hosts})
        layout, central = write_image(lab), f"{lab.address('master')}:{REGISTRY_PORT}"
        storage = {"filesystem": {"rootdirectory": str(lab.folder / "registry")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": central}}
        (lab.folder / "registry.yml").write_text(json.dumps(config))
        lab.start("master", "docker-registry", "serve", lab.folder / "registry.yml", stderr=lab.log)
        copy = ["env", "NO_PROXY=*", "skopeo", "--insecure-policy", "copy", "--preserve-digests"]
        upload = lab.on(
            "source", *copy, "--dest-tls-verify=false", f"oci:{layout}", f"docker://{central}/app:1"
        )
        wait_for("the upload", lambda: subprocess.run(upload, capture_output=True).returncode == 0)
        names = [put(fleet, f"oci:{layout}") for _ in range(runs)]
        for name in names:
            run(*fleet.command("artifact", "share", name, "--hosts", "h*"))
        shape_all(lab, 50)

        def pull(image: str) -> float:
            """skopeo checks each blob against its digest."""
            pulled = lab.folder / "pulled"
            pulled.mkdir()
            words = [*copy, "--src-tls-verify=false", f"docker://{image}:1"]
            seconds = timed([lab.on(host, *words, f"dir:{pulled / host}") for host in lab.hosts])
            shutil.rmtree(pulled)
            return seconds

        contenders = {
            "docker-registry": lambda: pull(f"{central}/app"),
            "covey": lambda: pull(f"{own}/{names.pop()}"),
        }
        times = medians(runs, contenders)
    ratio = times["docker-registry"] / times["covey"]
    return [Figure("covey's speed / docker-registry's", ratio, at_least=8)]
