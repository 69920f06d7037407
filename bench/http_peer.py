"""A service's clients.

`kill PID IP PORT` times its return, `load WATCH...` asks until EOF, and `p99 IP PORT` times it.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from statistics import quantiles

Address = tuple[str, int]
CLIENTS = 4


def is_served(address: Address) -> bool:
    try:
        with socket.create_connection(address, timeout=5) as connection:
            connection.sendall(b"GET /version HTTP/1.0\r\n\r\n")
            return connection.makefile("rb").read().startswith(b"HTTP/1.0 200")
    except OSError:
        return False


def time_return(pid: int, address: Address) -> float:
    began = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    while not is_served(address):
        time.sleep(0.002)
    return time.monotonic() - began


def p99_ms(address: Address) -> float:
    """Each request is timed from when it was due, so a stall counts against all that it delays."""
    began, delays = time.monotonic(), []
    for number in range(1000):
        due = began + number / 100
        time.sleep(max(0, due - time.monotonic()))
        if not is_served(address):
            raise RuntimeError("a request failed")
        delays.append(time.monotonic() - due)
    return quantiles(delays, n=100)[-1] * 1000


def load(watch: list[str]) -> dict[str, int]:
    """Each request goes to one of the endpoints, and is never tried again."""
    endpoints: set[Address] = set()
    answers: list[bool] = []
    is_over = threading.Event()

    def ask() -> None:
        while not is_over.is_set():
            known = list(endpoints)
            answers.append(bool(known) and is_served(random.choice(known)))

    def follow() -> None:
        for line in watcher.stdout or []:
            change = json.loads(line)
            apply = endpoints.add if change["event"] == "up" else endpoints.discard
            apply((change["ip"], change["ports"]["http"]))

    with subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher:
        threading.Thread(target=follow, daemon=True).start()
        while not endpoints:
            time.sleep(0.01)
        clients = [threading.Thread(target=ask) for _ in range(CLIENTS)]
        for client in clients:
            client.start()
        print("asking", flush=True)
        sys.stdin.read()
        is_over.set()
        for client in clients:
            client.join()
        watcher.kill()
    counts = Counter(answers)
    return {"served": counts[True], "failed": counts[False]}


if __name__ == "__main__":
    mode, *words = sys.argv[1:]
    if mode == "kill":
        print(time_return(int(words[0]), (words[1], int(words[2]))))
    elif mode == "p99":
        print(p99_ms((words[0], int(words[1]))))
    else:
        print(json.dumps(load(words)))
