"""Figures, their targets, and how they are sampled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median


@dataclass
class Figure:
    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    def is_missed(self) -> bool:
        above = self.at_most is not None and self.value > self.at_most
        return above or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = "".join(f"  ({words} {bound})" for words, bound in bounds if bound is not None)
        return f"  {self.name:<44}{self.value:9.3f}{target}{'  MISSED' * self.is_missed()}"


def medians(
    runs: int, contenders: Mapping[str, Callable[[], float]], unit: str = "s"
) -> dict[str, float]:
    """The contenders take turns, so that a change in the machine's speed touches them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            times[name].append(contender())
    for name, seconds in times.items():
        print(
            f"  {name + ', ' + unit:<44}{median(seconds):9.3f}  of", *(f"{s:.3f}" for s in seconds)
        )
    return {name: median(seconds) for name, seconds in times.items()}
