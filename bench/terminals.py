"""`covey shell` beside `ssh -t`, each on a terminal of its own."""

import os
import pty
import subprocess
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from figures import Figure, medians
from fleet import Fleet
from lab import Word, open_lab
from peers import Ssh

KEYS = 2000
BULK_BYTES = 200_000_000


@contextmanager
def on_terminal(command: list[Word]) -> Iterator[int]:
    """Gives the master side of the command's terminal, once the command has printed `>`."""
    master, slave = pty.openpty()
    tty.setraw(slave)
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=subprocess.DEVNULL) as client:
        os.close(slave)
        while os.read(master, 1) != b">":
            pass
        yield master
        client.terminate()
    os.close(master)


def echo_us(prefix: list[Word]) -> float:
    """The median time from a key to its echo, which a program on the host writes."""
    times = []
    with on_terminal([*prefix, "stty raw -echo; printf '>'; cat"]) as terminal:
        for _ in range(KEYS):
            began = time.perf_counter()
            os.write(terminal, b"x")
            if os.read(terminal, 1) != b"x":
                raise RuntimeError("the echo is wrong")
            times.append(time.perf_counter() - began)
            time.sleep(0.001)
    return 1e6 * median(times)


def bulk_seconds(prefix: list[Word]) -> float:
    lines = f"yes $(printf %079d 0) | head -c {BULK_BYTES}"
    with on_terminal(
        [*prefix, f"stty raw -echo; printf '>'; head -c 1 >/dev/null; {lines}; cat"]
    ) as terminal:
        began, left = time.monotonic(), BULK_BYTES
        os.write(terminal, b"x")
        while left > 0:
            left -= len(os.read(terminal, 1 << 16))
        return time.monotonic() - began


def shell(runs: int) -> list[Figure]:
    """A key's echo, and 200 MB of output, beside ssh -t"""
    with open_lab(1, 0) as lab:
        prefixes = {
            "covey": Fleet(lab).command("shell", "h1", "--"),
            "ssh": lab.on("source", *Ssh(lab).ssh.split(), "-t", lab.address("h1")),
        }
        echo = medians(
            runs,
            {f"{name}'s echo": partial(echo_us, it) for name, it in prefixes.items()},
            unit="µs",
        )
        bulk = medians(runs, {name: partial(bulk_seconds, it) for name, it in prefixes.items()})
    return [
        Figure("covey's echo / ssh's", echo["covey's echo"] / echo["ssh's echo"], at_most=1.2),
        Figure("covey's speed of output / ssh's", bulk["ssh"] / bulk["covey"], at_least=1),
    ]
