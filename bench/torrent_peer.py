"""One libtorrent peer, unencrypted, which speaks only to the neighbours that it is given.

    torrent_peer.py make TUNING TORRENT FILE
    torrent_peer.py seed|fetch TUNING TORRENT FOLDER OWN_IP NEIGHBOUR_IP...

A peer prints `ready`, connects when it reads a line, and prints `done` once it has the file.
"""

import sys
from pathlib import Path
from typing import Any

import libtorrent as lt

PORT = 6881
PIECE_BYTES = {"shaped": 32 << 10, "unshaped": 4 << 20}


def settings(tuning: str, ip: str) -> dict[str, Any]:
    off = ["dht", "lsd", "upnp", "natpmp", "incoming_utp", "outgoing_utp"]
    common = {f"enable_{feature}": False for feature in off} | {
        "listen_interfaces": f"{ip}:{PORT}",
        "dht_bootstrap_nodes": "",
        "in_enc_policy": int(lt.enc_policy.disabled),
        "out_enc_policy": int(lt.enc_policy.disabled),
        "unchoke_slots_limit": -1,
        "alert_mask": int(lt.alert_category.status),
    }
    if tuning == "shaped":
        return common | {"max_out_request_queue": 4, "request_queue_time": 1}
    return common


def make(tuning: str, torrent: Path, file: Path) -> None:
    files = lt.list_files(str(file))
    creator = lt.create_torrent(files, PIECE_BYTES[tuning], lt.create_torrent.v1_only)
    lt.set_piece_hashes(creator, str(file.parent))
    torrent.write_bytes(lt.bencode(creator.generate()))


def serve(role: str, tuning: str, torrent: str, folder: str, ips: list[str]) -> None:
    session = lt.session(settings(tuning, ips[0]))
    params = lt.load_torrent_file(torrent)
    params.save_path = folder
    params.flags &= ~(lt.torrent_flags.paused | lt.torrent_flags.auto_managed)
    handle = session.add_torrent(params)

    def wait_for_state(state: object) -> None:
        while handle.status().state != state:
            session.wait_for_alert(100)
            session.pop_alerts()

    wait_for_state(lt.torrent_status.seeding if role == "seed" else lt.torrent_status.downloading)
    print("ready", flush=True)
    input()
    for neighbour in ips[1:]:
        handle.connect_peer((neighbour, PORT))
    wait_for_state(lt.torrent_status.seeding)
    print("done", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    verb, chosen, torrent_path, path, *addresses = sys.argv[1:]
    if verb == "make":
        make(chosen, Path(torrent_path), Path(path))
    else:
        serve(verb, chosen, torrent_path, path, addresses)
