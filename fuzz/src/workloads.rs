//! A workload's file, and the encrypted messages about workloads and artifacts.

use std::fmt::Debug;

use covey_types::JobId;
use covey_types::cbor::{decode, encode};
use covey_wire::{FromStore, FromWorkloads, Revision, ToStore, ToWorkloads};
use covey_workload::{Cause, Offer, WorkloadSpec, differences, parse_file, without_output};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

const SERVICE: &str = r#"name = "web"
count = "{n}"
hosts = "web[1-3],@a"
where = ["arch=x86_64"]
spread = ["rack"]
after = ["db"]
exclusive = true
[task.server]
artifact = "web:{version}"
command = "./serve {version} ${PORT}"
cpus = 0.5
memory = "256MB"
resources = { gpu = 1 }
ports = { http = 8080 }
env = { A = "b" }
secrets = ["KEY"]
volumes = ["/srv:/data:ro"]
health = { http = "/healthz", every = "1s" }
[update]
batch = "1,25%"
pause = "confirm"
[params]
n = 2
"#;
const BATCH: &str = "name = 'b'\nkind = 'batch'\nhosts = '*'\nretries = 1\n[task.a]\nargv = ['true']\nroot = 'os:1'";

fn parse(text: &str) -> Option<WorkloadSpec> {
    parse_file(
        text,
        &[("version".into(), "1.4".into())]
            .into_iter()
            .filter(|_| text.contains("{version}"))
            .collect(),
    )
    .ok()
    .map(|file| file.spec)
}

/// Also reads the text as what a host offers.
pub fn workload_file(bytes: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let is_offer = text.parse::<Offer>().is_ok();
    let Some(spec) = parse(text) else { return is_offer };
    // The spec is stored, and must come back as it was.
    assert_eq!(decode(&encode(&spec)).as_ref(), Some(&spec));
    assert!(differences(Some(&spec), &spec).is_empty() && !differences(None, &spec).is_empty());
    true
}

pub(crate) fn file_seeds() -> Vec<Vec<u8>> {
    assert!(parse(SERVICE).is_some() && parse(BATCH).is_some());
    [SERVICE, BATCH, "cpus=4 memory=8000000000 gpu=2"].map(Vec::from).into()
}

/// What the master and a host read once they have decrypted a message. A hostile host can encrypt anything.
pub fn encrypted(bytes: &[u8]) -> bool {
    if let Some(FromWorkloads::Report(report)) = decode(bytes) {
        for cause in report.instances.into_iter().filter_map(|(_, status)| status.cause) {
            without_output(&Cause::new(cause.reason, cause.error).error);
        }
    }
    let taken = [
        survives_encoding::<ToWorkloads>(bytes),
        survives_encoding::<FromWorkloads>(bytes),
        survives_encoding::<ToStore>(bytes),
        survives_encoding::<FromStore>(bytes),
    ];
    taken.contains(&true)
}

fn survives_encoding<T: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> bool {
    let Some(message) = decode::<T>(bytes) else { return false };
    assert_eq!(decode::<T>(&encode(&message)), Some(message));
    true
}

pub(crate) fn message_seeds() -> Vec<Vec<u8>> {
    let revision = Revision {
        id: JobId(1),
        workload: "web".into(),
        spec: parse(SERVICE).expect("the seed is valid").instance,
        artifacts: [].into(),
        secrets: [].into(),
    };
    let status = covey_workload::InstanceStatus {
        cause: Some(
            Cause::new(covey_workload::InstanceReason::Exited, "it exited: last words").into(),
        ),
        ..Default::default()
    };
    let report = covey_wire::Report {
        incarnation: Default::default(),
        number: 1,
        generation: Default::default(),
        instances: vec![(JobId(2), status)],
        usage: vec![(JobId(2), Default::default())],
    };
    [
        encode(&ToWorkloads::Revision(revision)),
        encode(&ToWorkloads::Assign(Default::default())),
        encode(&FromWorkloads::Report(report)),
        encode(&FromWorkloads::Log { id: 1, chunk: Default::default() }),
        encode(&ToStore::Images { request: 1, labels: vec!["prod".into()] }),
        encode(&json!({"t": "holds", "copies": []})),
    ]
    .map(Vec::from)
    .into()
}
