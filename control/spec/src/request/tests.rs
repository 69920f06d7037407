use serde::Deserialize;

use super::*;

/// A request, and what the code before requests had a struct for each kind made of it.
#[derive(Deserialize)]
struct Pinned {
    sent: Value,
    shown: Value,
    idempotency_hash: String,
    supersession_hash: String,
    /// The row in the store, in hex.
    stored: String,
}

fn pinned() -> impl Iterator<Item = Pinned> {
    include_str!("pinned.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

fn read(json: Value) -> Result<JobRequest, String> {
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

fn submitted(json: Value) -> JobRequest {
    let mut request = read(json).unwrap();
    request.take_secrets().unwrap();
    request
}

#[test]
fn a_request_keeps_its_json_and_its_hashes() {
    let mut kinds = std::collections::BTreeSet::new();
    for pin in pinned() {
        let request = submitted(pin.sent);
        assert_eq!(request.to_json(), pin.shown);
        assert_eq!(request.idempotency_hash().to_string(), pin.idempotency_hash, "{request:?}");
        assert_eq!(request.supersession_hash("ada").to_string(), pin.supersession_hash);
        kinds.insert(request.kind());
    }
    // The pins are rows of format 1, which has no shells.
    kinds.insert(JobKind::Shell);
    assert_eq!(Vec::from_iter(kinds), JobKind::ALL);
}

#[test]
fn old_and_new_rows_give_the_request_that_was_stored() {
    for pin in pinned() {
        let request = submitted(pin.sent);
        let old_row = data_encoding::HEXLOWER.decode(pin.stored.as_bytes()).unwrap();
        let new_row = cbor::encode(&StoredRequest::from(&request));
        assert!(new_row.len() < old_row.len());
        for row in [&old_row[..], &new_row] {
            let stored: StoredRequest = cbor::decode(row).unwrap();
            assert_eq!(stored.to_json(), pin.shown);
            assert_eq!(stored.parse().as_ref(), Ok(&request));
            assert_eq!(cbor::decode(row).as_ref(), Some(&request));
        }
    }
}

#[test]
fn a_later_versions_row_is_kept_and_shown_but_not_run_without_its_new_field() {
    let stored = |json: Value| cbor::decode::<StoredRequest>(&cbor::encode(&json)).unwrap();
    let later = json!({"kind": "exec", "command": "true", "isolation": "full"});
    assert_eq!(stored(later.clone()).to_json(), later);
    assert!(stored(later).parse().unwrap_err().to_string().contains("unknown field `isolation`"));
    assert!(stored(json!({"kind": "sync"})).parse().is_err());
    assert!(stored(json!({"kind": "exec", "command": "true", "isolation": null})).parse().is_ok());
}

#[test]
fn a_wrong_field_is_refused_by_name_wherever_the_kind_comes() {
    for (json, expected) in [
        (json!({"kind": "ping", "host": "a"}), "host: unknown field `host`, expected one of"),
        (json!({"kind": "ping", "command": "a"}), "this kind of job takes no command"),
        (json!({"kind": "pull", "delete": true}), "this kind of job takes no delete"),
        (json!({"kind": "exec", "filter": {"match": ["a"]}}), "this kind of job takes no filter"),
        (json!({"kind": "flow", "stdin": true}), "a flow takes no stdin; its steps do"),
        (json!({"kind": "exec", "env": {"A": 1}}), "env.A: invalid type: integer `1`"),
        (json!({"kind": "exec", "script": {"id": "a"}}), "script: missing field `name`"),
        (json!({"kind": "ping", "batch": [1, "x"]}), "batch[1]: `x` is not a number of hosts"),
        (json!({"kind": "ping", "cwd": false}), "cwd: invalid type: boolean `false`"),
        (json!({"kind": "sync"}), "kind: unknown variant `sync`"),
        (json!({"all": true}), "missing field `kind`"),
    ] {
        let error = read(json).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
    let twice = serde_json::from_str::<JobRequest>(r#"{"kind":"ping","all":true,"all":false}"#);
    assert!(twice.unwrap_err().to_string().starts_with("duplicate field `all`"));
}

#[test]
fn another_kinds_field_is_accepted_while_it_is_unset() {
    let json =
        json!({"kind": "ping", "cwd": null, "delete": false, "env": {}, "filter": {"match": []}});
    assert_eq!(read(json), Ok(JobRequest::default()));
}

#[test]
fn a_plain_secret_is_never_serialized() {
    let request = read(json!({"kind": "exec", "password": "hunter2", "secrets": {"A": "hunter2"}}));
    let request = request.unwrap();
    assert_eq!(request.plain_secrets.values().count(), 2);
    let written = format!("{} {request:?} {:?}", json!(request), StoredRequest::from(&request));
    assert!(!written.contains("hunter2"), "{written}");
}

#[test]
fn each_kind_refuses_the_settings_that_it_has_no_use_for() {
    let secret = json!({"secrets": ["A"]});
    for (json, expected) in [
        (json!({"kind": "ping", "sealed": {"password": true}}), "takes no password"),
        (json!({"kind": "pull", "sealed": secret}), "takes no secret"),
        (json!({"kind": "push", "for_upgrade": true, "run_as": "a"}), "takes no run_as"),
        (json!({"kind": "upgrade", "run_as": "a"}), "takes no run_as"),
        (json!({"kind": "flow", "all": true}), "a flow takes no hosts"),
        (json!({"kind": "flow", "include_lost": true}), "takes no include_lost"),
        (json!({"kind": "flow"}), "needs its text"),
        (json!({"kind": "exec", "command": "a", "argv": ["a"]}), "exactly one of"),
        (json!({"kind": "exec", "command": "a", "env": {"A": ""}, "sealed": secret}), "both"),
        (json!({"kind": "exec", "command": "a", "env": {"COVEY_IP": ""}}), "is set by Covey"),
        (json!({"kind": "push", "source": "a"}), "needs a source and a dest"),
        (json!({"kind": "pull", "source": "a", "dest": "b", "on_master": true}), "no dest"),
        (json!({"kind": "pull", "bytes_per_second": 1}), "at least 1000"),
        (json!({"kind": "upgrade", "blake3": "00"}), "needs blake3"),
        (json!({"kind": "ping", "utc_offset_seconds": 999_999}), "out of range"),
    ] {
        let error = submitted(json).check().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_kind_sets_the_defaults_of_pace_and_timeouts() {
    for (json, fanout, waves, lost_after_ms) in [
        (json!({"kind": "exec"}), None, 0, 60_000),
        (json!({"kind": "push", "lost_after_seconds": 2}), None, 0, 2000),
        (json!({"kind": "pull"}), Some(32), 0, 600_000),
        (json!({"kind": "pull", "fanout": 999}), Some(256), 0, 600_000),
        (json!({"kind": "upgrade", "healthy_seconds": 5, "pause": 1}), None, 3, 65_000),
    ] {
        let request = submitted(json);
        let pace = request.pace().unwrap();
        assert_eq!((pace.fanout, pace.batch.len()), (fanout, waves));
        assert_eq!(request.timeouts().unwrap().lost_after_ms, lost_after_ms);
    }
}

#[test]
fn a_retry_is_for_the_hosts_that_failed_and_reuses_the_input() {
    let id = JobId(1);
    let exec = submitted(json!({"kind": "exec", "command": "a", "stdin": true}));
    let retry = exec.into_retry(id, false).to_json();
    assert_eq!((retry.get("stdin"), &retry["stdin_of"]), (None, &json!(id)));
    let hosts = retry["hosts"].to_string();
    assert!(hosts.contains(":failed") && !hosts.contains(":lost") && !hosts.contains(":ok"));

    let flow = submitted(json!({"kind": "flow", "flow": "a", "skip_offline": true}));
    let resumed = flow.into_retry(id, true);
    assert_eq!(resumed.check(), Ok(()));
    assert!(resumed.options.skip_offline);
    assert_eq!(resumed.to_json()["resume"], json!(id));
}
