//! Container images, as far as Covey reads them: an OCI image layout, and the blobs that a manifest or an index names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The file that marks a folder as an image layout.
pub const MARKER_FILE: &str = "oci-layout";
pub const INDEX_FILE: &str = "index.json";
/// The limit that the distribution specification asks clients and registries to support.
pub const MAX_MANIFEST_BYTES: u64 = 4 << 20;
/// An index of 30 platforms, each with the 127 layers that runtimes allow, has fewer.
pub const MAX_BLOBS: usize = 4096;
pub const MANIFEST_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    /// A layer that has any need not be in the image.
    #[serde(default, skip_serializing)]
    pub urls: Vec<String>,
    #[serde(default, skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: Option<String>,
}

/// An index has only `manifests`, and an image's manifest only the others.
#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a SHA-256 digest")]
pub struct BadDigest(String);

impl Descriptor {
    pub fn is_manifest(&self) -> bool {
        MANIFEST_TYPES.contains(&&*self.media_type)
    }

    /// The name of an entry in a layout's index.
    pub fn tag(&self) -> Option<&str> {
        self.annotations.get("org.opencontainers.image.ref.name").map(String::as_str)
    }
}

impl Platform {
    /// `wanted` is like `linux/arm64`, or `linux/arm/v7`.
    pub fn is(&self, wanted: &str) -> bool {
        let plain = format!("{}/{}", self.os, self.architecture);
        wanted == plain
            || self.variant.as_ref().is_some_and(|variant| wanted == format!("{plain}/{variant}"))
    }
}

impl Manifest {
    pub fn blobs(&self) -> impl Iterator<Item = &Descriptor> {
        self.config.iter().chain(self.layers())
    }

    /// The lowest first.
    pub fn layers(&self) -> &[Descriptor] {
        self.layers.as_deref().unwrap_or_default()
    }
}

/// Where a layout has a blob. A digest that could lead anywhere else is an error.
pub fn blob_path(digest: &str) -> Result<String, BadDigest> {
    let is_hash = |hex: &&str| {
        hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    digest
        .strip_prefix("sha256:")
        .filter(is_hash)
        .map(|hex| format!("blobs/sha256/{hex}"))
        .ok_or_else(|| BadDigest(digest.into()))
}
