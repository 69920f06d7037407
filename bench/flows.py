"""The cases for `covey run`."""

from functools import partial

from figures import Figure, medians
from fleet import Fleet
from lab import open_lab
from peers import timed

STEPS = 100


def flow(runs: int) -> list[Figure]:
    """A flow of 100 steps, each `true` on one host, beside a shell loop of `covey exec`"""
    with open_lab(4, 0) as lab:
        fleet, hosts = Fleet(lab), [lab.hosts[step % 4] for step in range(STEPS)]
        plain, passing = lab.folder / "plain.flow", lab.folder / "passing.flow"
        plain.write_text("".join(f"exec -w {host} true\n" for host in hosts))
        passing.write_text(
            "s0: exec -w h1 echo 0\n"
            + "".join(
                f"s{step}: exec -w {host} 'echo $((s{step - 1}_output + 1))'\n"
                for step, host in enumerate(hosts[1:], start=1)
            )
            + f"if s{STEPS - 1} output !~ '^{STEPS - 1}$' {{ abort }}\n"
        )
        commands = {
            "flow": [fleet.command("run", "--quiet", plain)],
            "flow that passes output on": [fleet.command("run", "--quiet", passing)],
        }
        contenders = {name: partial(timed, command) for name, command in commands.items()}
        times = medians(
            3 * runs,
            {
                **contenders,
                "loop of covey exec": lambda: sum(
                    timed([fleet.exec("-w", host, "true")]) for host in hosts
                ),
            },
        )
    return [
        *(Figure(f"{it}, ms a step", 1000 * times[it] / STEPS, at_most=20) for it in commands),
        Figure("the flow's speed / the loop's", times["loop of covey exec"] / times["flow"]),
    ]
