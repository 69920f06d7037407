//! What an agent's DNS server and its registry read, and the manifests of images.

use covey_spec::{ArtifactReference, oci};
use covey_types::JobId;
use covey_wire::{Generation, NameChange, NameChanges};

/// The table has too many endpoints for one answer by UDP.
pub fn dns(bytes: &[u8]) -> bool {
    let endpoint = |index: u32| NameChange {
        workload: "web".into(),
        index,
        instance: JobId(index.into()),
        endpoint: Some((format!("10.0.0.{index}"), [("http".into(), 80)].into())),
    };
    let endpoints = NameChanges {
        generation: Generation::default(),
        starts_afresh: true,
        has_more: false,
        changes: (0..40).map(endpoint).collect(),
    };
    covey_agent::fuzzing::dns_query(endpoints, bytes)
}

pub(crate) fn dns_seeds() -> Vec<Vec<u8>> {
    const HEADER: &[u8] = &[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const A: u8 = 1;
    const SRV: u8 = 33;
    let query = |(name, kind): (&str, u8)| {
        let labels = name.split('.').flat_map(|it| [it.len() as u8].into_iter().chain(it.bytes()));
        [HEADER, &Vec::from_iter(labels), &[0, 0, kind, 0, 1]].concat()
    };
    [("web.covey", A), ("0.web.covey", A), ("_http._tcp.web.covey", SRV)].map(query).into()
}

pub fn registry(bytes: &[u8]) -> bool {
    let manifest = serde_json::from_slice::<oci::Manifest>(bytes);
    for blob in manifest.iter().flat_map(oci::Manifest::blobs) {
        _ = (blob.is_manifest(), blob.tag(), blob.platform.as_ref().map(|it| it.is("linux/amd64")));
        assert!(!oci::blob_path(&blob.digest).is_ok_and(|path| path.contains("..")));
    }
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let is_reference = text.parse::<ArtifactReference>().is_ok();
    covey_agent::fuzzing::registry_request(text) || is_reference || manifest.is_ok()
}

pub(crate) fn registry_seeds() -> Vec<Vec<u8>> {
    let blob = format!(r#"{{"mediaType":"a","size":1,"digest":"sha256:{}"}}"#, "0".repeat(64));
    let manifest = format!(r#"{{"config":{blob},"layers":[{blob}],"manifests":[{blob}]}}"#);
    ["/v2/team/app/manifests/1.4", "bytes=10-99", "team/app:prod", &manifest].map(Vec::from).into()
}
