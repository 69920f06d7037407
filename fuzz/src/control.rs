//! Control links, and what comes before them.

use std::sync::LazyLock;

use covey_access::Policy;
use covey_agent_core::MasterClock;
use covey_base::frame;
use covey_chunking::{Filter, PayloadDescriptor};
use covey_link::{EnrolReply, EnrolRequest, RouteTicket};
use covey_master_core::mismatch;
use covey_pki::{Identity, Principal, testing};
use covey_report::Tail;
use covey_spec::{JobSecrets, JobSpec, Operation, PathTemplate, binding_of};
use covey_tree::{CloneDetector, Inbound, RelayAggregator, RoutingTable, TrafficClass};
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId, Key};
use covey_wire::tree::{MASTER, RelayAuthorization};
use covey_wire::{
    BridgeTicket, Down, GRANT_PURPOSE, Grant, HostSecret, HostSecrets, JournalPage, MAX_UP_BYTES,
    PayloadHello, Ticket, Up, WRAPPING_BYTES,
};
use serde_json::json;

const KEY: Key = Key::new([1; 32]);
const SECRET: HostSecret = HostSecret(KEY);
const NOW: u64 = 1 << 40;
const WALL: covey_types::Timestamp = covey_types::Timestamp::from_ms(NOW);

static SIGNER: LazyLock<Identity> =
    LazyLock::new(|| testing::identity(&testing::authority(), Principal::Master(1)));

/// A stream from a host, by way of a relay.
pub fn control_up(bytes: &[u8]) -> bool {
    let relay = HostId(1);
    let host = HostId(2);
    let messages = crate::frames::<Up>(bytes);
    let mut aggregator = RelayAggregator::default();
    let mut routing_table = RoutingTable::default();
    let mut clone_detector = CloneDetector::default();
    let mut tail = Tail::default();
    aggregator.handle_attached(true);
    assert!(routing_table.admit(relay, MASTER) && routing_table.admit(host, relay));
    for (message, frame) in &messages {
        aggregator.handle_message(
            covey_types::MonoTime::from_ms(NOW),
            (host, KEY),
            message,
            frame.clone().into(),
        );
        for frame in [TrafficClass::Urgent, TrafficClass::Bulk]
            .into_iter()
            .filter_map(|it| aggregator.poll_frame(it))
        {
            assert!(frame.len() <= MAX_UP_BYTES + WRAPPING_BYTES);
            routing_table.handle_message(relay, KEY, decode(&frame).unwrap());
        }
        while let Some(inbound) = routing_table.poll_inbound() {
            match inbound {
                Inbound::Hello { host, parent, hello, .. } => {
                    _ = (
                        SECRET.verify_hello(parent, &hello),
                        clone_detector.judge(hello.incarnation, || 1),
                    );
                    if host != MASTER {
                        routing_table.admit(host, parent);
                    }
                }
                // A hostile host can put its MAC on anything.
                Inbound::Message { message, .. } => {
                    match HostSecrets::new(SECRET).verify_up(SECRET.authenticate_up(message)) {
                        Some(Up::Output { chunk, .. }) => {
                            tail.absorb(chunk.offset, &chunk.bytes, 64)
                        }
                        Some(Up::Result { outcome, .. }) => {
                            assert!(
                                !outcome
                                    .sanitized()
                                    .error
                                    .unwrap_or_default()
                                    .contains(char::is_control)
                            );
                        }
                        _ => {}
                    }
                }
                Inbound::Offline { .. } => {}
            }
        }
        // A loop in the tree would hang the master.
        assert!(
            routing_table
                .online()
                .all(|(host, _)| routing_table.chain(host).take(10_000).last() == Some(MASTER))
        );
    }
    !messages.is_empty()
}

pub fn control_down(bytes: &[u8]) -> bool {
    let Ok(message) = frame::decode::<Down>(bytes) else { return false };
    assert_eq!(decode(&encode(&message)).as_ref(), Some(&message));
    if let Some(Down::Heartbeat { now_ms } | Down::Welcome { now_ms, .. }) =
        HostSecrets::new(SECRET).verify_down(message)
    {
        let mut clock = MasterClock::default();
        clock.note(covey_types::MonoTime::from_ms(NOW), now_ms);
        clock.at_least(covey_types::MonoTime::from_ms(NOW + 1000));
    }
    true
}

/// A connection's first messages, and the other messages that are read outside a control link.
pub fn handshake(bytes: &[u8]) -> bool {
    let shape = frame::decode::<Result<PayloadDescriptor, String>>(bytes);
    let journal_page = frame::decode::<JournalPage>(bytes);
    let taken = [
        covey_link::fuzzing::read(bytes),
        covey_transfer::fuzzing::read(bytes),
        frame::decode::<EnrolRequest>(bytes).is_ok(),
        frame::decode::<EnrolReply>(bytes).is_ok_and(|it| {
            it.is_ok_and(|it| Identity::new(SIGNER.key().clone(), it.credentials).is_ok())
        }),
        frame::decode::<PayloadHello>(bytes).is_ok(),
        shape.is_ok_and(|it| it.is_ok_and(|shape| shape.check().is_ok())),
        journal_page.is_ok_and(|it| {
            it.entries.into_iter().all(|entry| mismatch(Some(entry), None).is_some())
        }),
    ];
    taken.contains(&true)
}

pub(crate) fn handshake_seeds() -> Vec<Vec<u8>> {
    let credentials = SIGNER.credentials();
    let key = [7u8; 32];
    [
        json!({"t": "border", "is_parent": true}),
        json!({"t": "tunnel", "permit": [1, 2], "passed": 0}),
        json!({"t": "refused", "reason": "why"}),
        json!({"claim": {"t": "host", "number": 1}, "key": key, "proof": [1]}),
        json!({"Ok": {"name": "a", "credentials": credentials, "secret": null}}),
        json!({"blake3": null, "grew": true, "spoiled": [[1, "Changed"]], "unnamed": 0}),
    ]
    .map(|it| frame::encode(&it))
    .into()
}

/// A master's statement, with its certificate; and a seal, with its body.
pub fn signed(bytes: &[u8]) -> bool {
    let (seal, body) = bytes.split_at(bytes.len().min(covey_pki::Sealer::SEAL_BYTES));
    assert_eq!(SIGNER.key().unseal(seal, b"a job that nothing was sealed for", body), None);
    // Whatever opens is what was signed.
    SIGNER.open::<Grant>(GRANT_PURPOSE, bytes).inspect(|it| assert_eq!(*it, grant())).is_ok()
}

pub(crate) fn signed_seeds() -> Vec<Vec<u8>> {
    vec![SIGNER.sign(GRANT_PURPOSE, &grant())]
}

fn grant() -> Grant {
    Grant::new(WALL, 1, b"spec", &[HostId(1)])
}

/// What a host reads once it has checked a signature or a seal.
pub fn job(bytes: &[u8]) -> bool {
    _ = binding_of(bytes);
    let spec =
        decode::<JobSpec>(bytes).map(|spec| spec.operation).or_else(|| decode::<Operation>(bytes));
    let taken = [
        decode::<Grant>(bytes).is_some_and(|it| it.check(WALL, 1, HostId(1), bytes).is_err()),
        decode::<Ticket>(bytes).is_some_and(|it| it.check(WALL, JobId(1), KEY).is_err()),
        decode::<BridgeTicket>(bytes).is_some(),
        decode::<RouteTicket>(bytes).is_some(),
        decode::<RelayAuthorization>(bytes).is_some(),
        decode::<JobSecrets>(bytes).is_some_and(|it| it.check().is_ok() && it.summary().is_some()),
        match spec {
            Some(Operation::Exec(exec)) => {
                exec.check().is_ok() && Policy::default().check_command(&exec, b"").is_ok()
            }
            Some(Operation::Push(push)) => {
                _ = (
                    push.write_options.check(),
                    push.dest.parse::<PathTemplate>(),
                    Filter::new(&push.filter),
                );
                push.shape.is_some_and(|shape| shape.check().is_ok())
            }
            Some(Operation::Pull(pull)) => Filter::new(&pull.filter).is_ok(),
            _ => false,
        },
    ];
    taken.contains(&true)
}
