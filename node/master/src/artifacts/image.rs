//! Checks an artifact that is an OCI image layout, and lists its blobs.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, ensure};
use covey_spec::oci::{self, Descriptor, Manifest};
use covey_transfer::ArtifactReader;
use data_encoding::HEXLOWER;
use ring::digest;

use crate::store::{BlobRecord, ImageRecord};

/// `None` unless the artifact is a layout with exactly one image. An index may lack some of its platforms.
pub(super) fn inspect(reader: &mut ArtifactReader) -> anyhow::Result<Option<ImageRecord>> {
    if reader.find_file(oci::MARKER_FILE).is_none() {
        return Ok(None);
    }
    let Ok([root]) = <[_; 1]>::try_from(read_manifest(reader, oci::INDEX_FILE)?.manifests) else {
        return Ok(None);
    };
    ensure!(
        root.is_manifest(),
        "{} names a {:?}, which is neither an index nor a manifest",
        oci::INDEX_FILE,
        root.media_type
    );
    let mut blobs = BTreeMap::new();
    let mut unchecked = vec![root.clone()];
    while let Some(blob) = unchecked.pop() {
        if blobs.contains_key(&blob.digest) {
            continue;
        }
        ensure!(blobs.len() < oci::MAX_BLOBS, "it has more than {} blobs", oci::MAX_BLOBS);
        check_blob(reader, &blob)?;
        if blob.is_manifest() {
            let manifest = read_manifest(reader, &oci::blob_path(&blob.digest)?)?;
            let is_there = |it: &&Descriptor| {
                oci::blob_path(&it.digest).is_ok_and(|path| reader.find_file(&path).is_some())
            };
            ensure!(
                manifest.manifests.is_empty() || manifest.manifests.iter().any(|it| is_there(&it)),
                "it has none of the images of the index {}",
                blob.digest
            );
            unchecked.extend(manifest.manifests.iter().filter(is_there).cloned());
            unchecked
                .extend(manifest.blobs().filter(|it| it.urls.is_empty() || is_there(it)).cloned());
        }
        blobs.insert(
            blob.digest.clone(),
            BlobRecord {
                size_bytes: blob.size,
                media_type: blob.is_manifest().then_some(blob.media_type),
            },
        );
    }
    Ok(Some(ImageRecord { digest: root.digest, blobs }))
}

fn read_manifest(reader: &mut ArtifactReader, path: &str) -> anyhow::Result<Manifest> {
    let entry = reader.find_file(path).with_context(|| format!("it lacks {path}"))?;
    ensure!(reader.manifest().size(entry) <= oci::MAX_MANIFEST_BYTES, "{path} is over 4 MiB");
    serde_json::from_reader(std::io::BufReader::new(reader.file(entry)))
        .with_context(|| format!("{path} is not a manifest"))
}

fn check_blob(reader: &mut ArtifactReader, blob: &Descriptor) -> anyhow::Result<()> {
    let path = oci::blob_path(&blob.digest)?;
    let entry = reader.find_file(&path).with_context(|| format!("it lacks {path}"))?;
    ensure!(
        reader.manifest().size(entry) == blob.size,
        "{path} does not have the {} bytes that its manifest says",
        blob.size
    );
    let (mut file, mut hasher, mut buffer) =
        (reader.file(entry), digest::Context::new(&digest::SHA256), vec![0; 256 << 10]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    ensure!(
        path.ends_with(&HEXLOWER.encode(hasher.finish().as_ref())),
        "{path} does not match its digest"
    );
    Ok(())
}
