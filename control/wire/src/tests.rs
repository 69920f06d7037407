use std::collections::BTreeMap;

use covey_chunking::{Builder, FilterRules, Item, Meta, Payload};
use covey_report::{Outcome, OutputChunk, Stream};
use covey_spec::{
    Endpoint, Exec, JobSecrets, JobSpec, Limits, Operation, OutputBudget, Program, Pull, Push,
    Rule, RuleAction, Runner, Script, SecretString, SecretsSummary, WriteOptions,
};
use covey_types::{HostId, JobId, Key, Timestamp};
use serde_bytes::ByteBuf;

use crate::tree::{
    BorderRules, Child, RelayAuthorization, RelayConfig, RelayOffer, UplinkConfig, Upstream,
};
use crate::{BridgeTicket, Grant, HostSecret, JournalEntry, JournalPage, OutcomeDigest, Ticket};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;

/// The value's bytes in hex, once they have been shown to read back the same.
fn pinned<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(value: T) -> String {
    let mut bytes = Vec::new();
    ciborium::into_writer(&value, &mut bytes).unwrap();
    assert_eq!(ciborium::from_reader::<T, _>(&bytes[..]).unwrap(), value);
    data_encoding::HEXLOWER.encode(&bytes)
}

#[test]
fn wire_bytes_are_pinned() {
    let job = JobId(1);
    let key = Key::new([9; 32]);
    let bytes = || ByteBuf::from([1, 2]);
    let now = Timestamp::from_ms(1);
    let mut builder = Builder::default();
    builder.push(0, b"a", Meta::default(), Item::File { size_bytes: 5, extents: None }).unwrap();
    let shape = Payload::of(builder.finish().unwrap()).unwrap().0.descriptor().clone();
    let filter = FilterRules { matches: vec!["a".into()], exclude: vec!["b".into()] };
    let end = Endpoint { key, host: Some(HostId(1)), user: None };
    let spec = JobSpec {
        id: job,
        flow: None,
        created_at: Timestamp::from_ms(2),
        utc_offset_seconds: -3,
        run_as: Some("u".into()),
        limit_ms: None,
        lost_after_ms: 4,
        sealed: Some(SecretsSummary { password: true, secrets: ["A".into()].into() }),
        requires: Default::default(),
        operation: Operation::Push(Push {
            producer: None,
            from: end.clone(),
            source: "a".into(),
            filter: filter.clone(),
            shape: Some(shape.clone()),
            dest: "/srv/".into(),
            write_options: WriteOptions::default(),
            bytes_per_second: Some(1000),
            rehash: false,
            read_options: Default::default(),
            more_sources: Vec::new(),
            for_upgrade: false,
            payload_key: None,
            artifact: None,
        }),
    };
    let peer = Peer { id: HostId(2), name: "h".into(), address: "h:1".into(), route: None };
    let runner = Runner::Interpreter { programs: vec!["sh".into()], argument: None };
    let script = Script { name: "a".into(), size_bytes: 1, blake3: key, runner };
    let exec = Operation::Exec(Exec {
        program: Program::Script(script, vec!["b".into()]),
        cwd: Some("c".into()),
        env: [("K".into(), "V".into())].into(),
        ok_codes: vec![0],
        stdin: true,
        limits: Limits { millicpus: Some(500), ..Limits::default() },
        output_budget: OutputBudget::for_hosts(1),
        rules: vec![Rule { name: "a".into(), pattern: Some("b".into()), action: RuleAction::Warn }],
        allow_dangerous: true,
        terminal: None,
        stored_secrets: Default::default(),
        beside: None,
    });
    let stream = Stream::Stderr;
    let some = || Bytes::from_static(&[1, 2]);
    let want = InputRequest { source: InputSource::Stdin, offset: 1 };
    let input = InputChunk { request: want, bytes: some(), end: Some(InputEnd::Cut("why".into())) };
    let host = HostId(2);
    let addresses = || vec!["r:1".to_owned()];
    let child = Child {
        name: "r".into(),
        host: Some(host),
        addresses: addresses(),
        border: BorderRules::default(),
    };
    let lines = [
        pinned(Grant::new(now, 2, &spec.encode(), &[HostId(3)])),
        pinned(spec),
        pinned(Ticket::new(now, job, key)),
        pinned(Down::Welcome { now_ms: 1 }),
        pinned(Down::Start { job, spec: bytes(), grant: bytes(), by_ms: Some(1) }),
        pinned(Down::Uploaders { job, ticket: bytes(), uploaders: vec![peer.clone()] }),
        pinned(Down::Cancel { job, discard: true }),
        pinned(Down::Recorded { job }),
        pinned(Down::Release { job }),
        pinned(Up::Hello(Box::default())),
        pinned(Up::Progress { job, done_bytes: 1, total_bytes: 2 }),
        pinned(Up::ReplaceUploader { job, uploader: HostId(2) }),
        pinned(Up::Starved { job, done_bytes: 1 }),
        pinned(Up::Result { job, outcome: Outcome::ok().into() }),
        pinned((Down::Renew { within_ms: 1 }, Up::Renewed { generation: 2 })),
        pinned(PayloadHello::Download { job, ticket: bytes() }),
        pinned(PayloadHello::Upload { job, ticket: None }),
        pinned(exec),
        pinned(Operation::Pull(Pull {
            to_stdout: false,
            source: "a".into(),
            filter,
            to: end,
            dest: "b".into(),
            bytes_per_second: None,
            rehash: false,
            read_options: Default::default(),
            more_sources: Vec::new(),
        })),
        pinned(Down::StartEndpoint { job, spec: bytes(), grant: bytes() }),
        pinned(Down::Endpoint {
            job,
            message: ToEndpoint::Collect { peer: peer.clone(), ip: "::1".into(), zone: "z".into() },
        }),
        pinned(Up::Endpoint { job, message: FromEndpoint::Ready { shape } }),
        pinned(Up::Endpoint {
            job,
            message: FromEndpoint::Collected { host: HostId(2), outcome: Outcome::ok().into() },
        }),
        pinned(PayloadHello::Collect { job }),
        pinned(Down::Read {
            id: 1,
            job,
            request: ReadRequest { reader: Some(2), stream, offset: 3, length: 4 },
        }),
        pinned(Down::Input { job, chunk: input }),
        pinned(Up::Facts { contact: Contact::default(), facts: BTreeMap::new(), mac: key }),
        pinned(Up::Output { job, chunk: OutputChunk { stream, offset: 1, bytes: some() } }),
        pinned(Up::ReadReply {
            id: 1,
            reply: ReadReply::Bytes(some()),
            mac: key,
            is_encrypted: false,
        }),
        pinned(Up::ReadReply {
            id: 1,
            reply: ReadReply::Gone { until: 2, reason: "why".into() },
            mac: key,
            is_encrypted: false,
        }),
        pinned(Up::InputRequest { job, request: want }),
        pinned((Up::Stalled { job }, Down::Delivered { job, offsets: Some([1, 2]) })),
        pinned(Grant::new(now, 2, &[], &[host]).with_first_granted_at(Some(Timestamp::from_ms(3)))),
        pinned(HostSecret(key).authenticate_hello(host, Hello::default())),
        pinned(HostSecret(key).authenticate_up(Up::Result { job, outcome: Outcome::ok().into() })),
        pinned(
            HostSecret(key).authenticate_down(&Down::Fence { incarnation: Incarnation::default() }),
        ),
        pinned([Down::BanPeer { job, host }, Down::Challenge { nonce: 1 }]),
        pinned([Down::Seal { job, seal: bytes() }, Down::Sealed { job, body: bytes() }]),
        pinned(JobSecrets {
            password: Some(SecretString("p".into())),
            secrets: [("A".into(), SecretString("s".into()))].into(),
        }),
        pinned((
            Down::Journal { id: 1, after: job },
            Up::Journal { id: 1, page: bytes(), signature: bytes() },
        )),
        pinned(JournalPage {
            id: 1,
            host,
            horizon: job,
            entries: vec![JournalEntry {
                job,
                has_begun: true,
                outcome: Some(OutcomeDigest::of(&Outcome::ok())),
            }],
        }),
        pinned(Up::Alarm { job, reason: "why".into() }),
        pinned(Down::Offer(RelayOffer {
            authorization: Some(bytes()),
            is_attached: true,
            load: 1,
            epoch: Some(1),
        })),
        pinned(Down::Redirect { address: "m:1".into() }),
        pinned(Down::UplinkConfig(UplinkConfig {
            upstreams: vec![Upstream { host, name: "r".into(), addresses: addresses(), weight: 1 }],
            border: Some(BorderRules::default()),
            ..UplinkConfig::default()
        })),
        pinned(Down::RelayConfig(RelayConfig {
            authorization: bytes(),
            has_siblings: true,
            children: vec![child],
            rates: vec![(host, 1000)],
        })),
        pinned(RelayAuthorization { relay: host, version: (1, 2).into() }),
        pinned([Down::UpstreamLost, Down::Resync, Down::Disconnect { host }, Down::Echo { id: 1 }]),
        pinned(Down::For { hosts: vec![host], frame: some() }),
        pinned(Up::From { hosts: vec![host], key: Some(key), frame: some(), is_bulk: false }),
        pinned([Up::Left, Up::Echo { id: 1, has_quic: true }]),
        pinned(BridgeTicket {
            is_stream: false,
            ticket: Ticket::new(now, job, key),
            source: key,
            piece_count: 3,
            listing_pieces: 1,
            piece_bytes: 1024,
        }),
        pinned(Down::Bridge {
            job,
            ticket: bytes(),
            message: ToEndpoint::Open { crosses_border: true },
        }),
        pinned((ToEndpoint::UploadToBridge(peer), FromEndpoint::Alive)),
        pinned(Up::Bridge { job, message: FromEndpoint::BridgeLost { host, error: "why".into() } }),
        pinned(PayloadHello::UploadToBridge { job, ticket: Some(bytes()) }),
    ];
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn an_endpoint_survives_the_tagged_enums_around_it() {
    let endpoint = Some(("fd00::1".into(), [("http".into(), 80)].into()));
    let change = NameChange { workload: "web".into(), index: 0, instance: JobId(1), endpoint };
    let changes = NameChanges {
        generation: Generation::default(),
        starts_afresh: true,
        has_more: false,
        changes: vec![change],
    };
    pinned(Down::from(ToWorkloads::Names(changes)));
}
