"""How busy the whole machine's cores are, with the kernel's work on packets included."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median


def idle_seconds() -> float:
    """Idle time is measured, where the other kinds of time are only sampled at each tick."""
    idle, waiting_for_io = Path("/proc/stat").read_text().split()[4:6]
    return (int(idle) + int(waiting_for_io)) / os.sysconf("SC_CLK_TCK")


class Load:
    """The processor time of each run of one contender."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.shares: list[float] = []

    @contextmanager
    def measured(self) -> Iterator[None]:
        began, idle = time.monotonic(), idle_seconds()
        yield
        available = (time.monotonic() - began) * (os.cpu_count() or 1)
        self.seconds.append(available - (idle_seconds() - idle))
        self.shares.append(self.seconds[-1] / available)

    def median_seconds(self) -> float:
        return median(self.seconds)

    def median_share(self) -> float:
        return median(self.shares)


def processes_of(program: Path) -> list[int]:
    pids = []
    for exe in Path("/proc").glob("[0-9]*/exe"):
        with suppress(OSError):
            if exe.samefile(program):
                pids.append(int(exe.parent.name))
    return pids
