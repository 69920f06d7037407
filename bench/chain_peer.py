"""One link of a bare TLS chain: it writes what it gets to a file, and passes it on to the next.

Usage: chain_peer.py KEY_AND_CERTIFICATE FILE LISTEN NEXT, with `-` where an end has no address.
It prints a line when it is ready, waits for a line, and prints another when it is done.
"""

import socket
import ssl
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

PORT = 9001
BLOCK_BYTES = 64 << 10


def received(listener: socket.socket, pem: str, file: Path) -> Iterator[bytes]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    # A ticket that the sender never reads would make its close reset the connection.
    context.num_tickets = 0
    link = context.wrap_socket(listener.accept()[0], server_side=True)
    with link.makefile("rb") as stream, file.open("wb") as copy:
        for block in iter(partial(stream.read, BLOCK_BYTES), b""):
            copy.write(block)
            yield block


def from_file(file: Path) -> Iterator[bytes]:
    with file.open("rb") as source:
        yield from iter(partial(source.read, BLOCK_BYTES), b"")


def pass_on(blocks: Iterator[bytes], pem: str, address: str) -> None:
    context = ssl.create_default_context(cafile=pem)
    with context.wrap_socket(
        socket.create_connection((address, PORT)), server_hostname="chain"
    ) as link:
        for block in blocks:
            link.sendall(block)


def main() -> None:
    pem, file, listen, following = sys.argv[1:]
    if listen == "-":
        blocks = from_file(Path(file))
    else:
        blocks = received(socket.create_server((listen, PORT)), pem, Path(file))
    print("ready", flush=True)
    sys.stdin.readline()
    if following == "-":
        for _ in blocks:
            pass
    else:
        pass_on(blocks, pem, following)
    print("done", flush=True)


if __name__ == "__main__":
    main()
