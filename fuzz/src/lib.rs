//! Each target reads bytes as a daemon would, and gives the result to the logic that would get it.
//! It panics on a fault, and otherwise says whether the bytes got past the decoder.

mod agent_ports;
mod control;
mod flows;
mod payload;
mod requests;
mod stream;
mod swarm;
mod terminal;
mod workloads;

pub use agent_ports::{dns, registry};
pub use control::{control_down, control_up, handshake, job, signed};
pub use flows::flow;
pub use payload::{compressed, manifest, recipe};
pub use requests::{api, texts};
pub use stream::stream;
pub use swarm::{to_downloader, to_uploader};
pub use terminal::terminal;
pub use workloads::{encrypted, workload_file};

use covey_base::frame;
use futures_util::FutureExt;
use serde::de::DeserializeOwned;

/// A target's name, its function, and the inputs to start from.
pub type Target = (&'static str, fn(&[u8]) -> bool, Vec<Vec<u8>>);

pub fn targets() -> Vec<Target> {
    let control = pinned(include_str!(
        "../../control/wire/src/snapshots/covey_wire__tests__wire_bytes_are_pinned.snap"
    ));
    let swarm = pinned(include_str!(
        "../../swarm/src/snapshots/covey_swarm__protocol__tests__wire_bytes_are_pinned.snap"
    ));
    vec![
        ("control_up", control_up, framed(&control)),
        ("control_down", control_down, control.clone()),
        ("handshake", handshake, [control::handshake_seeds(), control.clone()].concat()),
        ("signed", signed, control::signed_seeds()),
        ("job", job, control),
        ("api", api, requests::api_seeds()),
        ("texts", texts, requests::text_seeds()),
        ("flow", flow, flows::seeds()),
        ("to_uploader", to_uploader, framed(&swarm)),
        ("to_downloader", to_downloader, framed(&swarm)),
        ("stream", stream, stream::seeds()),
        ("manifest", manifest, [false, true].map(payload::manifest_seed).into()),
        ("compressed", compressed, vec![payload::compressed_seed()]),
        ("recipe", recipe, vec![payload::recipe_seed()]),
        ("workload_file", workload_file, workloads::file_seeds()),
        ("encrypted", encrypted, workloads::message_seeds()),
        ("terminal", terminal, framed(&terminal::seeds())),
        ("dns", dns, agent_ports::dns_seeds()),
        ("registry", registry, agent_ports::registry_seeds()),
    ]
}

/// The messages of a golden file, which has one in hex on each line.
fn pinned(snapshot: &str) -> Vec<Vec<u8>> {
    let lines = snapshot.lines().filter(|line| !line.is_empty());
    lines.flat_map(|line| data_encoding::HEXLOWER.decode(line.as_bytes())).collect()
}

/// Each message as a frame, and then all the frames as one stream.
fn framed(messages: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut all = Vec::from_iter(
        messages.iter().map(|it| [&(it.len() as u32).to_be_bytes()[..], it].concat()),
    );
    all.push(all.concat());
    all
}

/// The frames of a stream that decode, each with its bytes.
fn frames<T: DeserializeOwned>(mut stream: &[u8]) -> Vec<(T, Vec<u8>)> {
    let all =
        std::iter::from_fn(|| frame::read_encoded(&mut stream, 64 << 10).now_or_never()?.ok());
    all.filter_map(|bytes| Some((frame::decode(&bytes).ok()?, bytes))).collect()
}

#[cfg(test)]
mod tests {
    fn mutate(original: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = original.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let from = random.usize(..bytes.len());
            match random.u8(..6) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = [0, 1, b'.', b'/', 0x7f, 0x80, 0xff][random.usize(..7)],
                2 => _ = bytes.splice(at..at, vec![0xff; random.usize(..9)]),
                3 => {
                    _ = bytes.splice(
                        at..at,
                        original.iter().copied().skip(from).take(random.usize(..20)),
                    )
                }
                4 => bytes.truncate(at + 1),
                _ => _ = bytes.drain(at + 1..(at + random.usize(1..6)).min(bytes.len())),
            }
        }
        bytes
    }

    #[test]
    fn every_target_takes_a_seed_and_survives_its_mutants() {
        for (name, target, seeds) in super::targets() {
            let good = Vec::from_iter(seeds.iter().filter(|seed| target(seed)));
            assert!(!good.is_empty(), "{name}");
            for seed in 0..5000 {
                let mut random = fastrand::Rng::with_seed(seed);
                let bytes = mutate(good[random.usize(..good.len())], &mut random);
                assert!(std::panic::catch_unwind(|| target(&bytes)).is_ok(), "{name}, seed {seed}");
            }
        }
    }
}
